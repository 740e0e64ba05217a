"""The CPU time of one call under `npusim check`, and again with ten times the views, streams or findings."""

import argparse
import contextlib
import io
import os
import tempfile
import time
from collections.abc import Callable

import torch

import torch_npu  # noqa: F401
from npusim.tools import check
from npusim.tools.check import page, terminal
from npusim.tools.check.journals import read_findings
from npusim.tools.check.report import Report, Run

Case = Callable[[int, list[torch.Stream]], None]
CASES: list[Case] = []


def on_each(streams: list[torch.Stream], views: list[torch.Tensor]) -> None:
    for index, view in enumerate(views):
        torch.npu.set_stream(streams[index % len(streams)])
        view.fill_(1)


@CASES.append
def rows(calls: int, streams: list[torch.Stream]) -> None:
    on_each(streams, list(torch.empty(calls, 8, device="npu")))


@CASES.append
def columns(calls: int, streams: list[torch.Stream]) -> None:
    on_each(streams, list(torch.empty(8, calls, device="npu").t()))


@CASES.append
def tiles(calls: int, streams: list[torch.Stream]) -> None:
    bands = torch.empty(calls // 20 * 4, 80, device="npu").split(4)
    on_each(streams, [tile for band in bands for tile in band.split(4, 1)])


@CASES.append
def growing_cache(calls: int, streams: list[torch.Stream]) -> None:
    """One stream appends, and the others wait for it and read all so far."""
    cache = torch.empty(2, calls, device="npu")
    for index in range(calls):
        torch.npu.set_stream(streams[0])
        cache[:, index].fill_(1)
        reader = streams[1 + index % (len(streams) - 1)]
        reader.wait_stream(streams[0])
        torch.npu.set_stream(reader)
        cache[:, : index + 1].sum()


@CASES.append
def freed_in_use(calls: int, streams: list[torch.Stream]) -> None:
    tensors = [torch.empty(8, device="npu") for _ in range(calls)]
    on_each(streams, tensors)
    del tensors
    on_each([torch.npu.default_stream()], [torch.empty(8, device="npu") for _ in range(calls)])


@CASES.append
def findings_and_reports(calls: int, streams: list[torch.Stream]) -> None:
    """A finding on a new line for each call, and then all three forms of the report."""
    x = torch.ones(1, device="npu")
    with tempfile.TemporaryDirectory() as folder:
        check.journal.move_to(folder)
        for index in range(calls):
            exec(compile("x.double()", f"line-{index}.py", "exec"), {"x": x})
        report = Report([], [])
        report.add(Run("", 0, False, 0, []), read_findings(folder))
    check.journal.move_to(os.environ[check.DIRECTORY])
    assert len(report.findings) == calls
    report.to_json(), page.render(report)
    with contextlib.redirect_stdout(io.StringIO()):
        terminal.show(report)


def microseconds(case: Case, calls: int, streams: list[torch.Stream]) -> float:
    torch.npu.set_stream(torch.npu.default_stream())
    torch.npu.synchronize()
    start = time.process_time()
    case(calls, streams)
    return (time.process_time() - start) / calls * 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=int, default=300)
    calls = parser.parse_args().calls
    streams = [torch.npu.Stream() for _ in range(30)]
    sizes = [(calls, 3), (10 * calls, 3), (calls, 30), (10 * calls, 30)]
    print("| case |", *(f"{count:,} calls, {width} streams |" for count, width in sizes))
    print("|---" + "|---:" * len(sizes) + "|")
    for case in CASES:
        costs = [min(microseconds(case, count, streams[:width]) for _ in range(2)) for count, width in sizes]
        print(f"| {case.__name__.replace('_', ' ')} |", *(f"{cost:,.0f} |" for cost in costs))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as os.environ[check.DIRECTORY]:
        check.start_if_asked()
        main()
