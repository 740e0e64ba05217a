"""A computed run is the oracle: without values, each rank allocates and reserves the same to the byte."""

import importlib.util
import json
from pathlib import Path

import pytest

PROGRAM = str(Path(__file__).with_name("programs") / "scenarios.py")
SCENARIOS = ["plain", "recomputation", "generation", "data_parallel", "fsdp2", "tensor_parallel", "pipeline"]


def both_ways(run_size, scenarios):
    sized = run_size([PROGRAM, *scenarios], "--ranks", "2", "--keep", "2K")
    computed = run_size([PROGRAM, *scenarios], "--nproc", "2", tool="check")
    assert sized.status == computed.status == 0, sized.errors + computed.errors
    return sized, computed


def peaks(done, scenario):
    return [json.loads((done.folder / f"peaks{rank}.json").read_text())[scenario] for rank in range(2)]


@pytest.fixture(scope="module")
def runs(run_size):
    return both_ways(run_size, SCENARIOS)


def test_each_way_to_train_or_generate_peaks_as_a_computed_run_does(runs):
    sized, computed = ({scenario: peaks(done, scenario) for scenario in SCENARIOS} for done in runs)
    assert sized == computed
    assert sized["recomputation"] != sized["plain"] and sized["pipeline"][0] != sized["pipeline"][1]

    sized, computed = runs
    assert sized.run["reads"], "the run had its values after all"
    for ours, theirs in zip(sized.run["memory"], computed.run["memory"], strict=True):
        assert (ours["peak_allocated"], ours["peak_reserved"]) == (theirs["peak_allocated"], theirs["peak_reserved"])
    assert sized.findings == computed.findings


@pytest.mark.slow
@pytest.mark.skipif(not importlib.util.find_spec("deepspeed"), reason="needs DeepSpeed")
def test_zero_3_peaks_as_a_computed_run_does(run_size):
    sized, computed = both_ways(run_size, ["zero3"])
    assert peaks(sized, "zero3") == peaks(computed, "zero3")
