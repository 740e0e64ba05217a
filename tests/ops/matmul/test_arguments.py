"""What the products refuse or warn of, each beside a near twin that they take."""

import contextlib
import warnings

import pytest
import torch
from formulas import call, ones, refused
from support import to_npu
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._pytree import tree_leaves, tree_map_only

import torch_npu
from npusim.device.dry_runs import DryRun
from npusim.rules import notices

pytestmark = pytest.mark.filterwarnings("ignore:.*is deprecated")

i8, i32, i64, u8 = map(ones, (torch.int8, torch.int32, torch.int64, torch.uint8))
f8, f16, f32 = map(ones, (torch.float8_e4m3fn, torch.float16, torch.float32))
E8M0, HALF = torch_npu.float8_e8m0fnu, {"output_dtype": torch.float16}
ENDS = torch.tensor([1, 5])
ROWS = {"group_list": ENDS, "split_item": 2, "group_type": 0}
GROUPED = {"x": [f16(5, 4)], "weight": [f16(2, 4, 8)], **ROWS}
GROUPED_INT8 = {"x": [i8(5, 4)], "weight": [i8(2, 4, 8)], "output_dtype": torch.int32, **ROWS}
GRADIENT = GROUPED | {"x": [f16(5, 4).T], "weight": [f16(5, 8)], "group_type": 2}
MATMUL = {"x1": i8(5, 64), "x2": i8(64, 8), "scale": f32(8), **HALF}
WEIGHTS = {"x": f16(5, 64), "weight": i8(64, 8), "antiquant_scale": f16(8)}
FFN = {"x": f16(5, 2), "weight1": f16(2, 4), "weight2": f16(4, 2), "activation": "relu"}
GELU = {"x1": i8(5, 8), "x2": i8(8, 8), "x1_scale": f32(5), "x2_scale": f32(8)}
CONV = {"input": i8(1, 1, 2, 2), "weight": i8(1, 1, 1, 1), "scale": i64(1), **HALF}


def run(name, arguments):
    arguments = dict(arguments)
    first = [arguments.pop("self")] if "self" in arguments else []
    return call(f"aten::{name}" if name.startswith("_") else name, *first, **arguments)


@pytest.mark.parametrize("name", ["npu_quant_matmul", "npu_grouped_matmul"])
def test_bytes_are_mx_scales_only_when_named_so(use_chip, monkeypatch, name):
    def total(dtype, code):
        left, right = ((u8(*shape) * byte).view(dtype) for shape, byte in (((5, 1, 2), 128), ((2, 1, 8, 2), 125)))
        if name == "npu_quant_matmul":
            arguments = {"x1": f8(5, 64), "x2": f8(64, 8), "scale": right[0], "pertoken_scale": left}
            return run(name, arguments | HALF | {"scale_dtype": code, "pertoken_scale_dtype": code}).unique().item()
        arguments = {"x": [f8(5, 64)], "weight": [f8(2, 64, 8)], "scale": [right], "per_token_scale": [left], **ROWS}
        return run(name, arguments | HALF | {"scale_dtype": code, "per_token_scale_dtype": code})[0].unique().item()

    use_chip("950")
    assert total(torch.uint8, E8M0) == total(torch.int8, E8M0) == total(torch.float8_e8m0fnu, None) == 64 * 2 / 4
    with refused("[quant_matmul.mx_scale_dtype]"):
        total(torch.uint8, None)
    monkeypatch.setenv("NPUSIM_RULES", "off")
    assert total(torch.uint8, None) == 64 * 2 / 4


def test_an_antiquant_scale_of_bytes_needs_no_code(use_chip):
    use_chip("950")
    arguments = {"x": [f16(5, 64)], "weight": [f8(2, 64, 8)], "antiquant_scale": [u8(2, 2, 8) * 126], **ROWS}
    assert run("npu_grouped_matmul", arguments)[0].unique().item() == 64 / 2


@pytest.mark.parametrize("without_values", [False, True])
@pytest.mark.parametrize(
    ("name", "accepted", "change", "phrase"),
    [
        ("npu_quant_matmul", MATMUL | {"scale_dtype": torch.float32}, {"scale_dtype": torch.float16}, "code of scale"),
        (
            "npu_quant_matmul",
            MATMUL | {"group_sizes": [0, 0, 64]},
            {"group_sizes": [0, 0, 32]},
            "group_sizes has no use",
        ),
        ("npu_quant_matmul", MATMUL | {"output_dtype": torch.int32}, {"y_scale": i64(8)}, "y_scale has no use"),
        ("npu_quant_matmul", MATMUL | {"x2": i32(64, 1)}, {"y_scale": i64(8)}, "y_scale has no use"),
        ("npu_quant_matmul", MATMUL | {"x2": i32(8, 8).t()}, {"x2": i32(8, 8)}, "[quant_matmul.packed_layout]"),
        ("npu_quant_matmul", MATMUL | {"x1": i8(2, 5, 64)}, {"x2": i8(3, 64, 8)}, "do not broadcast"),
        ("npu_grouped_matmul", GROUPED | {"group_list": ENDS * 0}, {"bias": [f16(2, 7)]}, "bias must have shape"),
        ("npu_grouped_matmul", GROUPED_INT8, {"per_token_scale": [f32(3)]}, "per_token_scale must have shape"),
        ("npu_grouped_matmul", GRADIENT, {"weight": [i8(5, 8)], "antiquant_scale": [f16(8)]}, "antiquant_scale has no"),
        ("npu_ffn", FFN, {"bias2": f16(3)}, "bias2 must have shape"),
        ("npu_quant_conv2d", CONV, {"groups": 2}, "with groups=2"),
    ],
)
def test_meaningless_calls(name, accepted, change, phrase, without_values):
    good, bad = to_npu(accepted), to_npu(accepted | change)
    with DryRun() if without_values else contextlib.nullcontext():
        getattr(torch_npu, name)(**good)
        with refused(phrase):
            getattr(torch_npu, name)(**bad)


@pytest.mark.parametrize(
    ("name", "accepted", "change"),
    [
        ("npu_ffn", FFN | HALF, {"output_dtype": torch.bfloat16}),
        ("npu_grouped_matmul", GROUPED_INT8, {"scale": [f32(2, 8) * 3]}),
        ("npu_grouped_matmul.List", GROUPED | {"group_list": [1, 5]}, {"group_type": 2}),
        ("npu_weight_quant_batchmatmul", WEIGHTS, {"antiquant_group_size": 32}),
        ("npu_weight_quant_batchmatmul", WEIGHTS | {"quant_scale": i64(8)}, {"quant_offset": f32(8)}),
        ("npu_quant_conv2d", CONV, {"round_mode": "floor"}),
    ],
)
def test_arguments_that_the_chip_ignores(name, accepted, change):
    notices._warned.clear()
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*has no effect")
        expected = run(name, accepted)
    with pytest.warns(UserWarning, match=f"{next(iter(change))} has no effect"):
        torch.testing.assert_close(run(name, accepted | change), expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("arguments", "shapes"),
    [(GROUPED, [(5, 8)]), (GRADIENT, [(2, 4, 8)]), (GROUPED | {"split_item": 0}, [(2, 8), (3, 8)])],
)
def test_grouped_shapes_without_values(arguments, shapes):
    arguments = to_npu(arguments)
    with DryRun():
        assert [result.shape for result in torch_npu.npu_grouped_matmul(**arguments)] == shapes


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("npu_grouped_matmul", GROUPED_INT8 | HALF | {"scale": [f32(2, 8)], "per_token_scale": [f32(5)]}),
        ("npu_quant_matmul", MATMUL | {"pertoken_scale": f32(5), "bias": i32(8)}),
        ("npu_weight_quant_batchmatmul", WEIGHTS),
        ("npu_quant_matmul_gelu", GELU),
        ("npu_ffn", FFN),
    ],
)
def test_the_number_of_tokens_stays_symbolic(name, arguments):
    arguments = to_npu(arguments)
    with FakeTensorMode(shape_env=ShapeEnv()) as mode:
        (result,) = tree_leaves(getattr(torch_npu, name)(**tree_map_only(torch.Tensor, mode.from_tensor, arguments)))
    assert result.shape[0].node.expr.is_symbol
