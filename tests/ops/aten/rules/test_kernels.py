"""The calls that a row of the kernel table must let through. What it refuses is shown by its proof."""

import pytest
import torch
from support import to_cpu

import torch_npu
from npusim.device import plans
from npusim.ops.aten import support
from npusim.ops.aten.rules.kernels import KERNELS, parse_dtypes
from npusim.target.chips import Family
from npusim.tools.proofs.kernel_calls import make_call

pytestmark = pytest.mark.filterwarnings("ignore:.*(deprecated|ComplexHalf)")
each_kernel = pytest.mark.parametrize("kernel", KERNELS, ids=lambda kernel: kernel.rule.id)


def label_of(kernel):
    return kernel.rule.id.removesuffix(".dtype")


def sample(dtype):
    steps = torch.arange(1, 17).view(4, 4)
    return (steps / 17 if dtype.is_floating_point else steps).to(dtype)


def on_cpu(kernel, dtype):
    """The CPU's answer, or None if it refuses the dtype too."""
    try:
        return make_call(label_of(kernel), sample(dtype))
    except RuntimeError:
        return None


@each_kernel
def test_listed_dtypes_give_the_cpu_s_answer(kernel, monkeypatch, request):
    monkeypatch.setenv("NPUSIM_DISABLE", "float64-bilinear max_pool2d.indices")  # the wrappers' doing
    plans.replan()
    request.addfinalizer(plans.replan)
    answers = {dtype: on_cpu(kernel, dtype) for dtype in kernel.accepted(Family.A2)}
    answers = {dtype: answer for dtype, answer in answers.items() if answer is not None}
    assert answers
    for dtype, answer in answers.items():
        found = make_call(label_of(kernel), sample(dtype).npu())
        torch.testing.assert_close(to_cpu(found), to_cpu(answer), equal_nan=True)


def test_rows_name_real_kernels_and_arguments():
    for kernel in KERNELS:
        for name in kernel.operators:
            assert "kernel" in support.traits(name), name
            assert {argument.name for argument in plans.find_schema(name).arguments} & set(kernel.arguments), name


def test_dtype_words_add_and_take_away():
    assert parse_dtypes("floats bool -bf16 +c64") == (torch.float32, torch.float16, torch.bool, torch.complex64)


def test_in_place_and_out_forms_are_judged_too():
    values = torch.ones(2, dtype=torch.float64).npu()
    for call in (values.trunc_, lambda: torch.trunc(values, out=torch.empty_like(values))):
        with pytest.raises(RuntimeError, match=r"\[trunc.dtype\]"):
            call()


def test_operands_that_promote_to_a_listed_dtype_pass():
    narrow = torch.tensor([5, 7], dtype=torch.int16).npu()
    with pytest.raises(RuntimeError, match=r"\[fmod.dtype\]"):
        narrow.fmod(2)
    assert narrow.fmod(2.0).tolist() == narrow.fmod(torch.tensor([2, 2]).npu()).tolist() == [1, 1]
    assert torch.ones(2).npu().xlogy(torch.tensor(1.0, dtype=torch.float64).npu()).tolist() == [0, 0]


def test_a_dtype_argument_casts_before_the_kernel():
    assert torch.tensor([True, False]).npu().mean(dtype=torch.float32).item() == 0.5


def test_calls_that_take_another_route_pass():
    values = torch.randn(1, 2, 3, 3, dtype=torch.float64)
    for call in (lambda x: x.var(correction=0.5), lambda x: torch.nn.functional.adaptive_avg_pool2d(x, 1)):
        torch.testing.assert_close(call(values.npu()).cpu(), call(values))


@pytest.mark.parametrize("name", ["round", "ceil", "trunc"])
@pytest.mark.parametrize("dtype", [torch.int8, torch.uint16, torch.uint32, torch.uint64])
def test_rounding_an_integer_never_reaches_the_kernel(name, dtype):
    assert getattr(torch, name)(torch.tensor([3], dtype=dtype).npu()).tolist() == [3]


def test_empty_operands_pass():
    assert torch.empty(0, 3, dtype=torch.float64).npu().trunc().shape == (0, 3)


def test_the_older_kernels_are_not_held_to_these_lists(internal_formats):
    values = torch.full((2, 2), 1.5, dtype=torch.float64).npu()
    expected = torch.full((2, 2), 1.5, dtype=torch.float64).trunc()
    assert torch.equal(torch_npu.npu_format_cast(values, 29).trunc().cpu(), expected)
    torch.npu.set_compile_mode(jit_compile=True)
    assert torch.equal(values.trunc().cpu(), expected)


@pytest.mark.parametrize(("variable", "value"), [("NPUSIM_DISABLE", "trunc.dtype"), ("NPUSIM_RULES", "off")])
def test_a_rule_that_is_off_gives_the_cpu_s_answer(use_chip, monkeypatch, variable, value):
    monkeypatch.setenv(variable, value)
    use_chip("910B")
    values = torch.full((2,), 1.5, dtype=torch.float64)
    assert torch.equal(values.npu().trunc().cpu(), values.trunc())


def test_kernels_refuse_nine_dimensions_and_take_eight():
    values = torch.ones([1] * 8 + [2]).npu()
    with pytest.raises(RuntimeError, match=r"(?s)aclnnAdd.*larger than 8 dimensions.*\[rank-limit\]"):
        values + values
    assert (values[0] + values[0]).flatten().tolist() == [2, 2]


def test_a_sound_training_step_never_asks_python_to_judge(monkeypatch):
    layers = torch.nn.Embedding(8, 4), torch.nn.LayerNorm(4), torch.nn.Linear(4, 8), torch.nn.GELU()
    model = torch.nn.Sequential(*layers).npu()
    optimiser, tokens = torch.optim.AdamW(model.parameters()), torch.arange(8).npu()

    def step():
        logits = model(tokens).masked_fill(tokens == 3, 0).t().contiguous()
        torch.nn.functional.cross_entropy(logits[tokens], tokens).backward()
        optimiser.step()

    judged, decoders = [], plans._decoders
    monkeypatch.setattr(plans, "_decoders", lambda name: judged.append(name) or decoders(name))
    step()
    assert judged == []
    with pytest.raises(RuntimeError):
        torch.ones(1, dtype=torch.float64).npu().trunc()
    assert judged == ["aten::trunc"]
