"""A launch is an operator like any other, and fails where the chip fails."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import triton
import triton.language as tl

import torch_npu

EXAMPLE = Path(__file__).parents[2] / "examples" / "triton_softmax.py"


@triton.jit
def scale(x, y, factor, count, BLOCK: tl.constexpr):
    lanes = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y + lanes, tl.load(x + lanes, mask=lanes < count) * factor, mask=lanes < count)


def doubled(x, kernel=scale, **constants):
    y = torch.empty_like(x)
    kernel[lambda meta: (triton.cdiv(x.numel(), meta["BLOCK"]),)](x, y, 2.0, x.numel(), **constants)
    return y


@triton.autotune([triton.Config({"HALF": size}) for size in (1 << 16, 4, 8)], key=["count"])
@triton.heuristics({"BLOCK": lambda meta: 2 * meta["HALF"]})
@triton.jit
def tuned(x, y, factor, count, HALF: tl.constexpr, BLOCK: tl.constexpr):
    scale(x, y, factor, count, BLOCK)


def test_autotune_takes_the_first_configuration_that_fits():
    x = torch.randn(10, device="npu")
    assert torch.equal(doubled(x, tuned), 2 * x) and tuned.best_config.kwargs == {"HALF": 4}


def test_a_graph_replays_it():
    x, graph = torch.zeros(10, device="npu"), torch.npu.NPUGraph()
    with torch.npu.graph(graph):
        y = doubled(doubled(x + 1, BLOCK=4), tuned)
    assert y.isnan().all()
    x.fill_(2)
    graph.replay()
    assert y.tolist() == [12] * 10


def test_a_capture_meets_its_refusals():
    x = torch.zeros(10, device="npu")
    with pytest.raises(RuntimeError, match="ub overflow"), torch.npu.graph(torch.npu.NPUGraph()):
        doubled(x, BLOCK=1 << 16)


@pytest.mark.parametrize("backend", ["inductor", "aot_eager"])
@pytest.mark.parametrize("dynamic", [False, True])
def test_dynamo_traces_it(backend, dynamic):
    torch._dynamo.reset()
    compiled = torch.compile(
        lambda x: doubled(doubled(x + 1, BLOCK=4), tuned) + 1, fullgraph=True, backend=backend, dynamic=dynamic
    )
    for size in (10, 23):
        x = torch.randn(size, device="npu")
        assert torch.equal(compiled(x), 4 * (x + 1) + 1)


def test_autograd_does_not_see_it():
    x = torch.ones(4, device="npu", requires_grad=True)
    squared = x * x
    assert not doubled(x, BLOCK=4).requires_grad
    squared.sum().backward()
    assert x.grad.tolist() == [2] * 4


def test_the_profiler_sees_it():
    with torch.profiler.profile() as profile:
        doubled(torch.ones(4, device="npu"), BLOCK=4)
    assert {"npusim::triton_launch", "scale"} <= {event.name for event in profile.events()}


def test_one_backend_is_active():
    """vLLM turns its kernels off otherwise."""
    assert [name for name, backend in triton.backends.backends.items() if backend.driver.is_active()] == ["ascend"]


def test_the_driver_counts_cores():
    properties = triton.runtime.driver.active.utils.get_device_properties(0)
    assert (properties["num_aicore"], properties["num_vectorcore"]) == (20, 40)
    assert triton.runtime.driver.active.get_current_target().backend == "npu"


def test_host_tensors():
    with pytest.raises(ValueError, match=r"\(at 0\) cannot be accessed from Triton \(cpu tensor\?\)"):
        doubled(torch.ones(4), BLOCK=4)


def test_float64():
    with pytest.raises(RuntimeError, match=r"(?s)test_launch.py:\d+ .*triton.float64"):
        doubled(torch.ones(4, dtype=torch.float64, device="npu"), BLOCK=4)


def test_the_unified_buffer(use_chip):
    x = torch.ones(4, device="npu")
    doubled(x, BLOCK=49_152)
    with pytest.raises(RuntimeError, match="ub overflow, requires 1572896 bits while 1572864 bits available"):
        doubled(x, BLOCK=49_153)
    use_chip("950")
    doubled(x, BLOCK=49_153)


@triton.jit
def nothing():
    pass


def test_the_grid(monkeypatch):
    nothing[(65_535,)]()
    with pytest.raises(RuntimeError, match="grid should be less than 65536"):
        nothing[(256, 256)]()
    monkeypatch.setenv("TRITON_ALL_BLOCKS_PARALLEL", "1")
    nothing[(256, 256)]()
    with pytest.warns(UserWarning, match="coreDim is invalid"):
        nothing[(0,)]()


def test_an_internal_format_is_not_simulated(internal_formats):
    with pytest.raises(NotImplementedError, match="internal format"):
        doubled(torch_npu.npu_format_cast(torch.ones(4, 4, device="npu"), 29), BLOCK=4)


def test_an_access_out_of_bounds_warns_and_touches_nothing():
    x, y = torch.ones(6, device="npu"), torch.zeros(7, device="npu")
    with pytest.warns(UserWarning) as caught:
        scale[(2,)](x, y, 2.0, 8, BLOCK=4)
    read, written = (str(each.message) for each in caught)
    assert "Kernel scale, program (1, 0, 0): it reads element 6 of x" in read and "test_launch.py:" in read
    assert "writes element 7 of y" in written and y.tolist() == [2] * 6 + [0]


PROGRAM = """
import torch, triton, triton.language as tl

@triton.jit
def fill(out, start, SAME: tl.constexpr):
    tl.store(out + start + 2 * tl.arange(0, 4), 1 if SAME else tl.program_id(0))

@triton.jit
def copy(source, out):
    lanes = tl.arange(0, 16)
    tl.store(out + lanes, tl.load(source + lanes, mask=lanes < 8), mask=lanes < 8)

x, y, side = torch.zeros(8, device="npu"), torch.zeros(8, device="npu"), torch.npu.Stream()
fill[(2,)](x, 0, True)
fill[(2,)](x, 0, False)
torch.npu.synchronize()
with torch.npu.stream(side):
    fill[(1,)](x, 0, True)
fill[(1,)](x, 1, True)
copy[(1,)](x, y)
"""


def findings(tmp_path, *program):
    command = [sys.executable, "-m", "npusim", "check", "--triton", "--json", tmp_path / "report.json", *program]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode in (0, 1), done.stderr
    return json.loads((tmp_path / "report.json").read_text())["findings"], done.stdout


def test_check_finds_conflicting_programs_and_races_to_the_element(tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    conflict, race = findings(tmp_path, tmp_path / "program.py")[0]
    assert (conflict["rule"], conflict["line"]) == ("triton.write_conflict", 6)
    assert "writes 1.0 to element 0 of out, where program (0, 0, 0) wrote 0.0" in conflict["message"]
    assert (race["rule"], race["line"], race["other"]["line"]) == ("stream-race", 20, 18)


def test_the_example(tmp_path):
    (finding,), _ = findings(tmp_path, EXAMPLE)
    assert finding["rule"] == "triton.undefined_padding" and "mask=inside)" in finding["message"]
    found, printed = findings(tmp_path, EXAMPLE, "--fixed")
    assert found == [] and float(printed.split("torch: ")[1].split()[0]) < 1e-6
