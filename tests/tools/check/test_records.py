"""The journal, the timeline and the race detector on their own."""

import itertools
import os
import random
import tracemalloc

import pytest
import torch

from npusim.rules.running import HOST_SYNC, STREAM_RACE
from npusim.tools.check import races, timeline
from npusim.tools.check.journals import Journal, read_findings


def test_repeats_cost_no_memory_and_no_disk(tmp_path):
    journal = Journal(str(tmp_path))

    def repeat(times):
        for step in range(times):
            journal.record(HOST_SYNC, f"step {step}")
        return tracemalloc.get_traced_memory()[0], sum(map(os.path.getsize, tmp_path.iterdir()))

    repeat(1)
    tracemalloc.start()
    try:
        before, after = repeat(1000), repeat(20_000)
    finally:
        tracemalloc.stop()
    assert after[0] - before[0] < 1000 and after[1] == before[1]
    (finding,) = read_findings(str(tmp_path))
    assert (finding.count, finding.message, finding.site.file) == (21_001, "step 0", __file__)


def test_subjects_stay_apart_and_a_torn_last_line_is_left_out(tmp_path):
    journal = Journal(str(tmp_path))
    for subject in "abac":
        journal.record(STREAM_RACE, "line one\nline two", subject)
    (path,) = tmp_path.iterdir()
    os.truncate(path, path.stat().st_size - 9)
    assert [(finding.subject, finding.count) for finding in read_findings(str(tmp_path))] == [("a", 2), ("b", 1)]


def test_a_long_timeline_keeps_its_size_and_its_spikes(tmp_path):
    path = tmp_path / f"one{timeline.SUFFIX}"
    second = 10**9
    with path.open("wb") as file:
        line = timeline.Timeline(file.fileno(), 3, 1000)
        line.add(0, 10, 10, 20)
        size = path.stat().st_size
        for time in [*range(1, 500), *range(900, 1000)]:
            line.add(time * second, 700 if time == 250 else 10, 10, 800 if time >= 250 else 20)
    (use,) = timeline.read_memory(str(tmp_path))
    width = use.timeline[1][0]
    assert path.stat().st_size == size and timeline.SLOTS // 2 <= len(use.timeline) <= timeline.SLOTS
    assert [time <= 250 < time + width for time, allocated, _ in use.timeline if allocated != 10] == [True]
    assert {reserved for time, _, reserved in use.timeline if time > 250} == {use.peak_reserved} == {800}


def test_overlap_agrees_with_listing_the_bytes():
    chance = random.Random(0)

    def view():
        dtype = chance.choice([torch.uint8, torch.int32])
        whole = torch.empty(96, dtype=torch.uint8).view(dtype).view(2, 3, -1)
        part = whole[tuple(slice(chance.randrange(size), None, chance.randint(1, 3)) for size in whole.shape)]
        part = part.permute(chance.sample(range(3), 3))
        geometry = part.shape, part.stride(), part.storage_offset()
        starts = torch.arange(0, 96, dtype.itemsize).as_strided(*geometry).flatten().tolist()
        touch = (1, True, dtype.itemsize, part.storage_offset(), *part.shape, *part.stride())
        return touch, {start + byte for start in starts for byte in range(dtype.itemsize)}

    answers = set()
    for (one, its_bytes), (other, other_bytes) in itertools.combinations([view() for _ in range(40)], 2):
        answers.add(races.overlap(one, other))
        assert races.overlap(one, other) == bool(its_bytes & other_bytes)
    assert answers == {True, False}


@pytest.mark.parametrize("seed", range(5))
def test_clocks_agree_with_reachability(seed):
    """The model keeps, for each stream, event and the host, the set of all accesses that come before it."""
    chance, detector = random.Random(seed), races.Detector()
    before = {name: set() for name in (0, 1, 2, "host", 10, 11)}
    accesses, verdicts = [], set()
    for step in range(400):
        lane, event = chance.randrange(3), chance.choice([10, 11])
        edges = {
            "record_event": (lane, event),
            "wait_event": (event, lane),
            "synchronize_event": (event, "host"),
            "synchronize_stream": (lane, "host"),
        }
        action = chance.choice([*edges, "kernel", "kernel", "kernel"])
        if action != "kernel":
            detector.act(action, lane, event)
            source, target = edges[action]
            before[target] = before[source] | (set() if action == "record_event" else before[target])
            continue
        storage, writes = chance.randrange(2), chance.random() < 0.4
        unordered = [access for access in accesses if access not in before[lane] | before["host"]]
        rivals = {by for _, by, touched, wrote in unordered if touched == storage and (wrote or writes)}
        assert {race.earlier.lane for race in detector.kernel("op", lane, step, (), [(storage, writes)])} == rivals
        verdicts.add(bool(rivals))
        accesses.append((step, lane, storage, writes))
        before[lane].add(accesses[-1])
    assert verdicts == {True, False}


def test_the_detector_forgets_freed_tensors_and_old_views():
    detector = races.Detector()
    for number in range(2, 2000):
        touches = [(number, True), (1, True, 4, number, 1, 1)]
        detector.kernel("op", 1, None, [(number, number, 0, number, 1)], touches)
        detector.release([number])
    assert list(detector._storages) == [1]
    assert len(detector._storages[1].accesses[1]) == races._VIEWS_KEPT and len(detector._freed) == races._FREED_KEPT
