"""A computed run is the oracle: without values, each rank allocates and reserves the same to the byte."""

import importlib.util
import json
from pathlib import Path

import pytest

PROGRAM = str(Path(__file__).with_name("programs") / "scenarios.py")
NEEDS_DEEPSPEED = pytest.mark.skipif(not importlib.util.find_spec("deepspeed"), reason="needs DeepSpeed")


def peaks(done):
    by_scenario = [json.loads(path.read_text()) for path in sorted(done.folder.glob("peaks*.json"))]
    return by_scenario, [(use["rank"], use["peak_allocated"], use["peak_reserved"]) for use in done.run["memory"]]


@pytest.mark.parametrize(
    ("scenarios", "ranks"),
    [
        ("plain recomputation generation", 1),
        pytest.param("data_parallel fsdp2 tensor_parallel pipeline", 2, marks=pytest.mark.slow),
        pytest.param("zero3", 2, marks=[pytest.mark.slow, NEEDS_DEEPSPEED]),
    ],
)
def test_the_peaks_are_those_of_a_computed_run(run_size, scenarios, ranks):
    program = [PROGRAM, *scenarios.split()]
    sized = run_size(program, "--keep=2K", *[f"--ranks={ranks}"] * (ranks > 1))
    computed = run_size(program, *[f"--nproc={ranks}"] * (ranks > 1), tool="check")
    assert sized.status == computed.status == 0, sized.errors + computed.errors
    assert [len(found) for found in peaks(sized)] == [ranks, ranks]
    assert peaks(sized) == peaks(computed)
    assert sized.run["reads"], "the run had its values after all"


@pytest.mark.slow
def test_a_rank_among_stand_ins_peaks_as_it_does_among_real_ones(run_size):
    program = [PROGRAM, "data_parallel", "fsdp2", "tensor_parallel"]
    sized = run_size(program, "--keep=2K", "--ranks=2", "--play=0")
    computed = run_size(program, "--nproc=2", tool="check")
    assert peaks(sized) == tuple(found[:1] for found in peaks(computed)), sized.errors
