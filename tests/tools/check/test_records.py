"""The journal and the timeline on their own."""

import os
import threading
import tracemalloc

from npusim.rules.running import HOST_SYNC, STREAM_RACE
from npusim.tools.check import timeline
from npusim.tools.check.journals import Journal, read_findings, take_findings


def test_repeats_cost_no_memory_and_no_disk(tmp_path):
    journal = Journal(str(tmp_path))

    def repeat(times):
        for step in range(times):
            journal.record(HOST_SYNC, f"step {step}")
        return tracemalloc.get_traced_memory()[0], sum(map(os.path.getsize, tmp_path.iterdir()))

    repeat(1)
    tracemalloc.start()
    try:
        before, after = repeat(2000), repeat(20_000)  # Python 3.10 gives a function a cache after 1,024 calls
    finally:
        tracemalloc.stop()
    assert after[0] - before[0] < 1000 and after[1] == before[1]
    (finding,) = read_findings(str(tmp_path))
    assert (finding.count, finding.message, finding.site.file) == (22_001, "step 0", __file__)


def test_subjects_stay_apart_and_a_torn_last_line_is_left_out(tmp_path):
    journal = Journal(str(tmp_path))
    for subject in "abac":
        journal.record(STREAM_RACE, "line one\nline two", subject)
    (path,) = tmp_path.iterdir()
    os.truncate(path, path.stat().st_size - 9)
    assert [(finding.subject, finding.count) for finding in read_findings(str(tmp_path))] == [("a", 2), ("b", 1)]


def test_each_occurrence_is_taken_once_while_its_journal_is_being_written(tmp_path):
    journal = Journal(str(tmp_path))
    writer = threading.Thread(target=lambda: [journal.record(HOST_SYNC, "again") for _ in range(5000)])
    writer.start()
    taken = []
    while writer.is_alive():
        taken += take_findings(str(tmp_path))
    taken += take_findings(str(tmp_path), nested=True)
    assert sum(finding.count for finding in taken) == read_findings(str(tmp_path))[0].count == 5000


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
