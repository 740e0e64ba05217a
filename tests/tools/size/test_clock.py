"""The time estimate, against sums worked out from the published rates."""

import contextlib
import json
import os

import pytest
import torch
import torch.distributed as dist
from ranks import on_ranks

from npusim.device.dry_runs import DryRun
from npusim.target.chips import find_chip
from npusim.target.rates import rates_of
from npusim.tools.size.clock import estimate, page, schedule, trace
from npusim.tools.size.clock.recorder import Recorder

RATES = rates_of(find_chip("910B3"))
SIDE = 4096
PRODUCT = 5e-6 + 2 * SIDE**3 / (294.9e12 * 0.7)
ADDITION = 2e-6 + 3 * 2 * SIDE**2 / (1.6 * 2**40 * 0.6)


@contextlib.contextmanager
def recording(folder):
    with contextlib.ExitStack() as stack:
        recorder = Recorder(lambda suffix: stack.enter_context(open(f"{folder}/{os.getpid()}{suffix}", "wb")).fileno())
        recorder.listen()
        try:
            yield recorder
        finally:
            recorder.listen(False)


def square():
    return torch.empty(SIDE, SIDE, dtype=torch.bfloat16, device="npu")


def timing_of(folder, rates=RATES):
    return estimate.summarise(schedule.play(str(folder), rates), rates)


def test_the_last_step_is_timed_and_its_bound_named(tmp_path):
    x = square()
    with recording(tmp_path) as recorder, DryRun():
        for additions in (0, 20):
            x @ x
            for _ in range(additions):
                x + x
            recorder.end_step()
        x @ x
    timing = timing_of(tmp_path)
    assert (timing.step, timing.bound, timing.seconds) == (2, "memory", pytest.approx(PRODUCT + 20 * ADDITION))
    assert timing.ranks[0].states["compute"] == pytest.approx(PRODUCT)
    assert "Estimate" in timing.headline and "msmodeling" in timing.notes[0]

    counts = timing_of(tmp_path, rates_of(find_chip("310P")))
    (card,) = counts.ranks
    assert (counts.seconds, card.kernels, card.operations) == (None, 21, 2 * SIDE**3)
    assert card.memory_bytes == 21 * 3 * x.nbytes and "no published rates" in page.render(counts)


@pytest.mark.parametrize(
    ("between", "products"),
    [
        (lambda side: None, 1),
        (lambda side: side.wait_stream(torch.npu.current_stream()), 2),
        (lambda side: torch.npu.synchronize(), 2),
    ],
)
def test_streams_overlap_unless_something_waits(tmp_path, between, products):
    x, side = square(), torch.npu.Stream()
    with recording(tmp_path), DryRun():
        x @ x
        between(side)
        with torch.npu.stream(side), DryRun():
            x @ x
    assert timing_of(tmp_path).seconds == pytest.approx(products * PRODUCT)
    events = json.loads(trace.render({"910B3": schedule.play(str(tmp_path), RATES)}))["traceEvents"]
    first, second = (event for event in events if event["ph"] == "X")
    assert first["tid"] != second["tid"] and second["ts"] == pytest.approx((products - 1) * PRODUCT * 1e6, abs=1e-3)


def test_a_collective_is_slower_on_fewer_wires_and_between_machines():
    size = 1e9
    whole, pair = (RATES.transfer("all_gather", ranks, size) for ranks in (range(8), (0, 1)))
    assert (whole, pair) == pytest.approx((size / 196e9 / 0.7, 7 * size / 196e9 / 0.7), rel=0.01)
    assert RATES.transfer("all_gather", (0, 8), size) == pytest.approx(size / 25e9 / 0.7, rel=0.01)
    assert RATES.transfer("all_gather", (3,), size) == 0


@on_ranks(2)
def test_ranks_wait_for_each_other_and_hide_what_they_can(rank, size):
    x, small = square(), torch.ones(1000, device="npu")
    with recording(".") as recorder:
        with DryRun():
            for _ in range(3 * rank):
                x @ x
        dist.all_reduce(small)
        work = dist.all_reduce(small, async_op=True)
        with DryRun():
            x @ x
        work.wait()
        recorder.end_step()
    dist.barrier()
    timing, transfer = timing_of("."), RATES.transfer("all_reduce", (0, 1), 4000)
    assert timing.seconds == pytest.approx(4 * PRODUCT + transfer)
    early, late = timing.ranks
    assert (early.states["waiting"], late.states["waiting"]) == pytest.approx((3 * PRODUCT, 0))
    assert (late.states["communication"], late.hidden_communication) == pytest.approx((transfer, transfer))
    assert late.traffic == 8000 and timing.busiest is late


def test_logs_that_end_early_or_cross_do_not_hang(tmp_path):
    for rank in (0, 1):
        pairs = [["group", [1 - rank, rank]], ["group", [rank, 1 - rank]]]
        crossed = [["transfer", 0, "receive", rank, 0, 8], ["await", 0, 0], ["transfer", 0, "send", rank, 1, 8]]
        (tmp_path / f"{rank}.clock").write_text("\n".join(map(json.dumps, pairs + crossed)) + '\n["kern')
    assert [rank.traffic for rank in timing_of(tmp_path).ranks] == [16, 16]


def test_the_command_reports_the_estimate_and_writes_a_trace(run_size):
    program = f"""
        import torch, torch_npu
        layer = torch.nn.Linear({SIDE}, {SIDE}, bias=False, dtype=torch.bfloat16, device="npu")
        optimiser = torch.optim.SGD(layer.parameters())
        while True:
            layer(layer.weight.detach()).sum().backward()
            optimiser.step()
    """
    done = run_size(program, "--steps", "2", "--trace", "step.json")
    time, events = done.run["time"], json.loads((done.folder / "step.json").read_text())["traceEvents"]
    assert (time["step"], time["bound"], time["ranks"][0]["operations"]) == (2, "compute", 4 * SIDE**3)
    assert sum(event.get("dur", 0) for event in events) == pytest.approx(time["seconds"] * 1e6, abs=0.1)
    assert "Estimate for step 2" in done.text and 'class="is-compute"' in done.page
    assert 'class="is-parameters"' in done.page
