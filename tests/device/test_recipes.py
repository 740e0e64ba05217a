"""A repeated call skips Python, and nothing else about it changes."""

import itertools
import threading

import pytest
import torch

import torch_npu
from npusim.device import plans
from npusim.device.calls import library
from npusim.device.core import native
from npusim.device.random import kernel_generator
from npusim.device.recipes import Repeatable
from npusim.ops.registry import Operator
from npusim.rules import notices, rule

TIMES = 6
_numbers = itertools.count()


@pytest.fixture(autouse=True)
def no_recipes():
    native.forget_recipes()


@pytest.fixture
def repeatable(monkeypatch):
    """Makes an operator of a function. Its `entries` count the calls that reach Python."""

    def declare(function, signature="(Tensor x) -> Tensor"):
        name = f"repeated_{next(_numbers)}"

        def counted(*args):
            operator.entries += 1
            return function(*args)

        def edit_plan(planned, plan):
            if planned == f"recipe_tests::{name}":
                plan.stand_in, plan.fresh_results, plan.checks = Repeatable(counted), True, []

        library("recipe_tests").define(name + signature)
        monkeypatch.setattr(plans, "planners", [*plans.planners, edit_plan])
        operator = getattr(torch.ops.recipe_tests, name)
        operator.entries = 0
        return operator

    return declare


def warmed(operator, *arguments):
    for _ in range(TIMES):
        operator(*arguments)
    return operator


def on_npu(*values):
    return torch.tensor(values).npu()


def test_python_sees_only_the_first_two_calls(repeatable):
    table = torch.arange(3.0)
    operator = repeatable(lambda x: torch.tensor([1.0, 2.0, 3.0]).mul_(x) + table + 0.5)
    for value in range(TIMES):
        assert operator(on_npu(value, 0.0, 1.0)).tolist() == [value + 0.5, 1.5, 5.5]
    assert operator.entries == 2


def test_any_other_metadata_is_another_call(repeatable):
    operator = repeatable(
        lambda *_: torch.ones(1), "(Tensor x, Tensor? y, Tensor[] z, int[] n, float f, str s) -> Tensor"
    )
    square = torch.ones(3, 2, 2).npu()
    x, y = square[0], torch.ones(2, 2).npu()
    usual = [x, y, [], [1], 0.0, "a"]
    warmed(operator, *usual)
    changes = [(0, other) for other in (x[:1], x.t(), square[1], x.int(), y, x._neg_view().clone())]
    changes += [(1, None), (1, x), (2, [y]), (3, [2]), (3, [1, 1]), (4, -0.0), (5, "b")]
    for entries, (position, value) in enumerate(changes, 3):
        operator(*usual[:position], value, *usual[position + 1 :])
        assert operator.entries == entries, (position, value)


def test_a_format_is_metadata(repeatable, internal_formats):
    plain = torch.ones(16, 16).half().npu()
    operator = warmed(repeatable(lambda x: x + 1), plain)
    operator(torch_npu.npu_format_cast(plain, torch_npu.Format.FRACTAL_NZ))
    assert operator.entries == 3


READINGS = {
    "int": lambda x: int(x.sum()),
    "item": lambda x: x.float().sum().item(),
    "bool": lambda x: 7 if x.sum() > 4 else 3,
    "equal": lambda x: 3 if torch.equal(x, x.clamp(max=2)) else 7,
    "tolist": lambda x: sum(x.tolist()),
    "numpy": lambda x: int(x.numpy().sum()),
    "shape": lambda x: len(torch.repeat_interleave(x)),
    "index": lambda x: torch.arange(9)[x.sum()],
    "split": lambda x: len(torch.zeros(9).tensor_split(x.sum()[None])[0]),
    "literal": lambda x: torch.tensor(list(x)).sum(),
    "from numpy": lambda x: torch.from_numpy(x.numpy() * 1).sum(),
    "data": lambda x: x.data.sum(),
}


@pytest.mark.parametrize("read", READINGS.values(), ids=READINGS)
def test_values_are_read_again(repeatable, read):
    operator = repeatable(lambda x: torch.zeros(1) + read(x))
    for values in [(1, 2)] * TIMES + [(3, 4)] * TIMES + [(1, 2), (3, 4)] * TIMES:
        assert operator(on_npu(*values)).item() == sum(values)


def test_a_write_by_numpy_is_not_missed(repeatable):
    def doubled(x):
        result = x.clone()
        result.numpy()[:] *= 2
        return result

    assert warmed(repeatable(doubled), on_npu(1, 2))(on_npu(1, 2)).tolist() == [2, 4]


def test_an_argument_is_changed_once(repeatable):
    def step(x):
        x.add_(1)
        return x * (10 if x.sum() > 4 else 1)

    operator, x = repeatable(step, "(Tensor(a!) x) -> Tensor"), on_npu(0)
    assert [operator(x).item() for _ in range(TIMES)] == [1, 2, 3, 4, 50, 60]
    operator, x = repeatable(lambda x: x.add_(1 if x.sum() < 4 else 10) * 1, "(Tensor(a!) x) -> Tensor"), on_npu(0)
    assert [operator(x).item() for _ in range(TIMES)] == [1, 2, 3, 4, 14, 24]
    assert x._version == TIMES and operator.entries < TIMES


def test_state_that_python_keeps_is_still_changed(repeatable):
    total = torch.zeros(1)
    warmed(repeatable(lambda x: total.add_(x) * 1), on_npu(1.0))
    assert total.item() == TIMES


def test_each_call_draws_anew(repeatable):
    operator = repeatable(lambda x: torch.rand(1, generator=kernel_generator()))
    assert len({operator(on_npu(1)).item() for _ in range(TIMES)}) == TIMES


def test_an_error_comes_from_python(repeatable):
    def look_up(x):
        try:
            return torch.arange(3)[x]
        except IndexError:
            raise ValueError("explained") from None

    operator = warmed(repeatable(look_up), on_npu(1))
    with pytest.raises(ValueError, match="explained"):
        operator(on_npu(3))


def test_threads_keep_their_own(repeatable):
    operator, found = repeatable(lambda x: x * 2), {}

    def work(value):
        found[value] = {operator(on_npu(value)).item() for _ in range(50)}

    threads = [threading.Thread(target=work, args=[value]) for value in range(3)]
    for act in (threading.Thread.start, threading.Thread.join):
        list(map(act, threads))
    assert found == {value: {2 * value} for value in range(3)}


def wide_rotation():
    """A call that breaks a rule before the 950."""
    x = torch.ones(1, 1, 1, 1024).half().npu()
    return torch_npu.npu_rotary_mul(x, x, x)


REFUSED = pytest.raises(RuntimeError, match=r"npu_rotary_mul\.head_size")


@pytest.mark.filterwarnings("ignore")
class TestRules:
    @pytest.mark.parametrize("switch", [("NPUSIM_RULES", "off"), ("NPUSIM_DISABLE", "npu_rotary_mul.head_size")])
    def test_one_that_is_turned_on_again_refuses(self, monkeypatch, switch):
        monkeypatch.setenv(*switch)
        warmed(wide_rotation)
        monkeypatch.undo()
        with REFUSED:
            wide_rotation()

    def test_muted_calls_excuse_no_other(self):
        with rule.muted():
            warmed(wide_rotation)
        with REFUSED:
            wide_rotation()

    def test_another_chip_is_asked_again(self, use_chip):
        use_chip("950")
        warmed(wide_rotation)
        use_chip("910B")
        with REFUSED:
            wide_rotation()

    def test_another_release_is_asked_again(self, repeatable, use_cann):
        operator = warmed(repeatable(lambda x: x + 1), on_npu(1))
        use_cann("8.5.0")
        operator(on_npu(1))
        assert operator.entries == 3

    def test_the_sink_gets_every_finding(self, monkeypatch):
        found = []
        monkeypatch.setattr(rule, "sink", lambda broken, *_: found.append(broken.id))
        warmed(wide_rotation)
        assert found.count("npu_rotary_mul.head_size") == TIMES


def test_a_warning_that_was_silenced_is_still_due(monkeypatch):
    x, groups = torch.ones(2, 8).half().npu(), on_npu(2).int()
    monkeypatch.setenv("TORCH_NPU_WARNING_DISABLE", "1")
    warmed(lambda: torch_npu.npu_dynamic_quant(x, group_index=groups))
    monkeypatch.undo()
    assert not notices._warned
    with pytest.warns(UserWarning, match="group_index has no effect"):
        torch_npu.npu_dynamic_quant(x, group_index=groups)


def test_a_decoding_step_skips_python_and_still_checks_its_slots(monkeypatch):
    x, cache, table = (
        torch.ones(1, 2, 16).half().npu(),
        torch.zeros(2, 16, 2, 16).half().npu(),
        torch.ones(2, 16).half().npu(),
    )
    entered, usual = [], Operator._check
    monkeypatch.setattr(Operator, "_check", lambda self, *rest: entered.append(self.name) or usual(self, *rest))

    def step(slot):
        torch_npu._npu_rotary_embedding(on_npu(slot % 2), x, x.clone(), 16, table, True)
        torch_npu._npu_reshape_and_cache(x, x, cache, cache.clone(), on_npu(slot).int())
        blocks, lengths = on_npu([slot % 2]).int(), torch.tensor([3], dtype=torch.int32)
        torch_npu._npu_paged_attention(x, cache, cache, 2, 2, 1.0, blocks, lengths, torch.empty_like(x))

    for slot in range(TIMES):
        step(slot)
    assert len(entered) == 2 * len(set(entered)) == 6
    with pytest.raises(RuntimeError, match=r"must lie in \[0, 32\), but spans 32 to 32"):
        step(32)


def test_autograd_records_a_call_that_it_once_skipped():
    x = torch.ones(2, 4).npu()
    warmed(torch_npu.npu_swiglu, x)
    torch_npu.npu_swiglu(x.requires_grad_()).sum().backward()
    assert x.grad.count_nonzero() == 8
