"""One step of the played job, summed up. The fields are those of the JSON report, which docs/size.md describes."""

import collections
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from npusim.target.rates import SOURCE, Rates
from npusim.tools.size.clock.schedule import COMMUNICATION, Process, Span

WAITING = "waiting"
# What a card is doing. Of several things at once, the first counts.
STATES = ("compute", "memory", "host copies", COMMUNICATION, WAITING)
MEASURED_ERROR = "On three published runs its error was -30% to 0%, and on a fourth, with tiny steps, -82%."

_SLOTS = 400
_COSTLIEST = 8

Stretch = tuple[float, float, str]  # from, to, state


@dataclass
class Share:
    """Of one operator, or one kind of collective."""

    name: str
    calls: int
    operations: int
    bytes: int
    seconds: float | None


@dataclass
class RankTime:
    rank: int | None
    kernels: int
    operations: int
    memory_bytes: int
    host_bytes: int
    operators: list[Share]
    collectives: list[Share]
    seconds: float | None
    states: dict[str, float]  # seconds, which add up to the step's
    hidden_communication: float | None  # seconds of it during kernels
    timeline: list[Stretch]
    transfers: list[Stretch]

    @property
    def label(self) -> str:
        return "the card" if self.rank is None else f"rank {self.rank}"

    @property
    def traffic(self) -> int:
        return sum(share.bytes for share in self.collectives)


@dataclass
class Timing:
    step: int | None  # from 1. None if the program ended none, and the whole run is meant
    seconds: float | None  # an estimate. None for a chip with no published rates
    bound: str | None
    card: str | None
    source: str | None
    ranks: list[RankTime]
    uncounted: list[str]
    cut_short: bool

    @property
    def subject(self) -> str:
        if self.step is None:
            return "the start of the run" if self.cut_short else "the whole run"
        return "step 1, with the program's set-up" if self.step == 1 else f"step {self.step}"

    @property
    def headline(self) -> str:
        if self.seconds is None:
            return f"Counts for {self.subject}. No time is estimated: this chip has no published rates."
        cause = "spent mostly waiting for other ranks" if self.bound == WAITING else f"bound by {self.bound}"
        return f"Estimate for {self.subject}: about {time_text(self.seconds)}, {cause}"

    @property
    def busiest(self) -> RankTime:
        return max(self.ranks, key=lambda rank: ((rank.seconds or 0) - rank.states.get(WAITING, 0), rank.operations))

    @property
    def notes(self) -> list[str]:
        notes = []
        if self.seconds is not None:
            pace = time_text(self.seconds / max(max(rank.kernels for rank in self.ranks), 1))
            notes.append(f'From Huawei\'s planning rates for the card "{self.card}" ({self.source}). {MEASURED_ERROR}')
            notes.append(f"The host's time is left out: to keep up, it must issue a kernel every {pace}.")
        if self.uncounted:
            notes.append(f"Counted by their bytes alone, without any matrix products: {', '.join(self.uncounted)}.")
        return notes


def time_text(seconds: float) -> str:
    scale, unit = (1, "s") if seconds >= 0.9995 else (1e3, "ms") if seconds >= 0.9995e-3 else (1e6, "us")
    return f"{float(f'{seconds * scale:.3g}'):,g} {unit}"


def count_text(operations: float) -> str:
    power = min((len(f"{operations:.0f}") - 1) // 3, 6)
    return f"{operations / 1000**power:.4g} {' kMGTPE'[power]}".strip()


def timed_step(processes: Sequence[Process]) -> int | None:
    """The last that all ended, of those that end any."""
    return min((len(process.step_ends) for process in processes if process.step_ends), default=None)


def window(process: Process, step: int | None) -> tuple[float, float]:
    if step is None:
        return 0, max(span.end for span in process.spans)
    return [0, *process.step_ends][step - 1], process.step_ends[step - 1]


def taking_part(processes: Sequence[Process]) -> list[Process]:
    return [process for process in processes if process.step_ends] or list(processes)


def _stretches(spans: Sequence[Span], start: float, end: float) -> Iterator[Stretch]:
    """Cover the time from `start` to `end`."""
    inside = [span for span in spans if span.end > start and span.start < end]
    edges = sorted(edge for span in inside for edge in ((span.start, 1, span.limit), (span.end, -1, span.limit)))
    running, now = collections.Counter({WAITING: 1}), start
    for time, change, state in (*edges, (end, 0, WAITING)):
        if (time := min(time, end)) > now:
            yield now, time, next(each for each in STATES if running[each])
            now = time
        running[state] += change


def _coarse(stretches: Sequence[Stretch], origin: float, width: float) -> list[Stretch]:
    """For a picture: each slot of that width takes the state that fills most of it. Times count from `origin`."""
    slots: dict[int, collections.Counter[str]] = collections.defaultdict(collections.Counter)
    for start, end, state in stretches:
        first, last = (start - origin) / width, (end - origin) / width
        for slot in range(int(first), min(int(last) + 1, _SLOTS)):
            slots[slot][state] += min(last, slot + 1) - max(first, slot)  # type: ignore[assignment]
    coarse: list[Stretch] = []
    for slot, shares in slots.items():
        state = shares.most_common(1)[0][0]
        since = coarse.pop()[0] if coarse and coarse[-1][2] == state else round(slot * width, 9)
        coarse.append((since, round((slot + 1) * width, 9), state))
    return coarse


def _shares(spans: Sequence[Span], is_timed: bool) -> list[Share]:
    """The costliest first."""
    by_name = collections.defaultdict(list)
    for span in spans:
        by_name[span.name.partition(".")[0]].append(span)
    shares = [
        Share(
            name,
            len(calls),
            sum(call.operations for call in calls),
            sum(call.size for call in calls),
            sum(call.end - call.start for call in calls) if is_timed else None,
        )
        for name, calls in by_name.items()
    ]
    return sorted(shares, key=lambda share: (share.seconds or 0, share.operations, share.bytes), reverse=True)


def _rank_time(process: Process, step: int | None, whole: tuple[float, float], is_timed: bool) -> RankTime:
    issued = [span for span in process.spans if step is None or span.step == step - 1]
    kernels = [span for span in issued if span.limit != COMMUNICATION]
    start, end = window(process, step)
    stretches = list(_stretches(process.spans, start, end))
    moving = _stretches([span for span in process.spans if span.limit == COMMUNICATION], start, end)
    transfers, states = list(moving), dict.fromkeys(STATES if is_timed else (), 0.0)
    for since, until, state in stretches:
        states[state] += until - since
    in_flight = sum(until - since for since, until, state in transfers if state == COMMUNICATION)
    origin, width = whole[0], (whole[1] - whole[0]) / _SLOTS
    return RankTime(
        process.rank,
        kernels=len(kernels),
        operations=sum(span.operations for span in kernels),
        memory_bytes=sum(span.size for span in kernels),
        host_bytes=sum(span.host_bytes for span in kernels),
        operators=_shares(kernels, is_timed)[:_COSTLIEST],
        collectives=_shares([span for span in issued if span.limit == COMMUNICATION], is_timed),
        seconds=end - start if is_timed else None,
        states=states,
        hidden_communication=max(in_flight - states[COMMUNICATION], 0) if is_timed else None,
        timeline=_coarse(stretches, origin, width),
        transfers=[stretch for stretch in _coarse(transfers, origin, width) if stretch[2] == COMMUNICATION],
    )


def whole_window(processes: Sequence[Process], step: int | None) -> tuple[float, float]:
    starts, ends = zip(*(window(process, step) for process in processes))
    return min(starts), max(ends)


def summarise(played: Sequence[Process], rates: Rates | None, is_complete: bool = True) -> Timing | None:
    """None if nothing ran on a card."""
    if not (processes := taking_part(played)):
        return None
    step = timed_step(processes)
    whole = whole_window(processes, step)
    ranks = [_rank_time(process, step, whole, bool(rates)) for process in processes]
    return Timing(
        step,
        seconds=max(rank.seconds or 0 for rank in ranks) if rates else None,
        bound=max(STATES, key=lambda state: sum(rank.states[state] for rank in ranks)) if rates else None,
        card=rates.card if rates else None,
        source=SOURCE if rates else None,
        ranks=ranks,
        uncounted=sorted({name.partition(".")[0] for process in processes for name in process.uncounted}),
        cut_short=not is_complete or any(process.is_cut_short for process in processes),
    )
