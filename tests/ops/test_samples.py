"""What holds for every custom operator, shown on the registry's samples."""

import ast
import contextlib
from pathlib import Path

import pytest
import torch
from ranks import hcom, on_ranks
from sample_calls import PUBLIC, disagreement, on_chip, outcome, valid_cases, wrong_cases
from support import to_cpu
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv

import npusim
from npusim.device.calls import mapped, tensors
from npusim.numerics.dtypes import FLOATS
from npusim.ops import samples
from npusim.ops.gradients import call_operator
from npusim.rules.rule import muted

WRONG_CALLS = 10  # of each source; `make sweep` makes them all
SOURCES = samples.load()
ALONE = [name for name, sources in SOURCES.items() if any(not source.ranks for source in sources)]

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def without_values_as_with(source, group=()):
    valid = valid_cases(source, group)
    for case in valid:
        assert (computed := outcome(case)).kind == "results", f"{case}: {computed.detail}"
    for case in valid + [case for case in wrong_cases(source, group, WRONG_CALLS) if case.kind != "huge"]:
        assert not (difference := disagreement(case, outcome(case))), difference
    for chip in () if group else ("310P", "910B", "950"):
        with on_chip(chip):
            assert not (difference := disagreement(valid[0], outcome(valid[0]))), f"on the {chip}: {difference}"


def fake_as_real(source, group=()):
    for case in valid_cases(source, group):
        real = tensors(call_operator(source.operator, case.arguments()))
        arguments = case.arguments()
        with enable_python_dispatcher(), FakeTensorMode(shape_env=ShapeEnv()) as mode:  # as under Dynamo
            fake = tensors(call_operator(source.operator, mapped(mode.from_tensor, torch.Tensor, arguments)))
        assert [(each.dtype, each.device) for each in fake] == [(each.dtype, each.device) for each in real], str(case)
        if not source.operator.dynamic_shape:
            assert [list(map(int, each.shape)) for each in fake] == [list(each.shape) for each in real], str(case)


def replayed_as_eager(source, group=()):
    def touched(arguments, returned):
        return tensors((returned, [arguments[name] for name in source.operator.written]))

    def as_bytes(found):
        return [each.flatten().contiguous().view(torch.uint8) for each in to_cpu(found)]

    for case in () if source.operator.dynamic_shape else valid_cases(source, group):
        graph, first, second = torch.npu.NPUGraph(), case.arguments(), case.arguments()
        with muted():
            torch.npu.manual_seed(0)
            expected = as_bytes(touched(first, call_operator(source.operator, first)))
            torch.npu.manual_seed(0)
            with torch.npu.graph(graph):
                found = touched(second, call_operator(source.operator, second))
            graph.replay()
            if source.has_defined_values:
                assert list(map(torch.equal, as_bytes(found), expected)) == [True] * len(expected), str(case)


PROPERTIES = [without_values_as_with, fake_as_real, replayed_as_eager]


def is_differentiable(name):
    has_formula = PUBLIC[name].gradient not in (None, "error")
    return has_formula and any(each.dtype in FLOATS for each in tensors(SOURCES[name][0].make()[0]))


@pytest.mark.parametrize("name", list(filter(is_differentiable, ALONE)))
def test_a_graph_replays_the_gradients(name):
    (source, *_), graph = SOURCES[name], torch.npu.NPUGraph()

    def gradients(arguments):
        inputs = [each.requires_grad_() for each in tensors(arguments) if each.dtype in FLOATS]
        outputs = [each for each in tensors(call_operator(source.operator, arguments)) if each.requires_grad]
        return tensors(torch.autograd.grad(outputs, inputs, list(map(torch.ones_like, outputs)), allow_unused=True))

    with on_chip(source.chip), muted():
        first, second = (valid_cases(source)[0].arguments() for _ in range(2))
        for name in source.operator.written:  # a leaf cannot be written
            first[name], second[name] = ((each[name].requires_grad_() + 0) for each in (first, second))
        torch.npu.manual_seed(0)
        expected = gradients(first)
        torch.npu.manual_seed(0)
        with torch.npu.graph(graph):
            found = gradients(second)
        graph.replay()
        torch.testing.assert_close(*([each.cpu() for each in side] for side in (found, expected)), equal_nan=True)


@pytest.mark.parametrize("holds", PROPERTIES)
@pytest.mark.parametrize("name", ALONE)
def test_operator(name, holds):
    for source in (source for source in SOURCES[name] if not source.ranks):
        with on_chip(source.chip):
            holds(source)


@on_ranks(*sorted({source.ranks for sources in SOURCES.values() for source in sources} - {0}), timeout=30)
def test_operators_that_communicate(rank, size):
    for source in (source for sources in SOURCES.values() for source in sources if source.ranks == size):
        with on_chip(source.chip), contextlib.redirect_stderr(None):
            for holds in PROPERTIES:
                holds(source, (hcom(), rank))


def test_every_overload_has_samples():
    never_valid = ["npu::npu_apply_adam", "npu::npu_apply_adam_w", "npu::npu_bert_apply_adam"]  # only `.out` works
    assert [name for name in PUBLIC if name not in SOURCES] == never_valid


def test_every_schema_is_one_literal_at_its_declaration():
    trees = (ast.parse(path.read_text()) for path in Path(npusim.__file__).parent.rglob("*.py"))
    calls = (node for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Call))
    literals = {
        " ".join(str(each.value).split()) for node in calls for each in node.args if isinstance(each, ast.Constant)
    }
    assert [name for name, declared in PUBLIC.items() if declared.schema not in literals] == []


def test_only_host_code_has_its_shapes_apart_from_its_body():
    assert [name for name, declared in PUBLIC.items() if declared.shape and not declared.on_device] == []
