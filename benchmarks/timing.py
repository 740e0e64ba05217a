"""Times callables against each other, taking turns, so that a busy machine slows them all alike."""

import statistics
import time
from collections.abc import Callable, Sequence

import torch

Work = Callable[[], object]


def _seconds_each(work: Work, calls: int) -> float:
    """With one thread it is CPU time, which a busy machine changes little."""
    clock = time.process_time if torch.get_num_threads() == 1 else time.perf_counter
    start = clock()
    for _ in range(calls):
        work()
    return (clock() - start) / calls


def compare(baseline: Work, others: Sequence[Work], budget: float) -> tuple[float, list[float]]:
    """The baseline's seconds, and the median ratio of each other to it, from about `budget` seconds of turns."""
    works = [baseline, *others]
    for work in works:
        work()
    calls = [max(1, int(0.005 / _seconds_each(work, 1))) for work in works]
    rounds: list[list[float]] = []
    deadline = time.perf_counter() + budget
    while len(rounds) < 3 or time.perf_counter() < deadline:
        rounds.append([_seconds_each(work, count) for work, count in zip(works, calls)])
    ratios = [statistics.median(times[index] / times[0] for times in rounds) for index in range(1, len(works))]
    return statistics.median(times[0] for times in rounds), ratios
