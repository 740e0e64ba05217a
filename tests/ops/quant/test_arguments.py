"""Arguments that only some modes read are refused, or warned of, in the others."""

import warnings

import pytest
import torch
from formulas import ones
from quant_formulas import E4M3, int8, normal, positive, same
from support import run_op

import torch_npu
from npusim.rules import notices

i8, i32 = ones(torch.int8), ones(torch.int32)
f16, f32 = ones(torch.float16), ones(torch.float32)
X, HIFLOAT8, FLOAT4 = f16(1, 64), torch_npu.hifloat8, torch_npu.float4_e2m1fn_x2
KRONECKER = f16(1, 8, 8), f16(8, 8), f16(8, 8)
SCATTER = i8(1, 4, 16), i32(1), f16(1, 1, 16), f32(1)
ONE = f32(1)


def call(name, *args, **kwargs):
    return run_op(name, *args, opcheck=(), **kwargs)


# operator, positional arguments, the argument in question, a mode that reads it, a mode that does not
REFUSED = [
    ("npu_kronecker_quant", KRONECKER, {"clip_ratio": 0.5}, {}, {"dst_dtype": FLOAT4}),
    ("npu_dynamic_quant", [X], {"dst_type_max": 15.0}, {"dst_type": HIFLOAT8}, {}),
    ("npu_dynamic_mx_quant", [X], {"dst_type_max": 7.0}, {"scale_alg": 2}, {}),
    ("npu_dynamic_mx_quant", [X], {"max_low_bound": 1.0}, {"scale_alg": 1, "dst_type": E4M3}, {}),
    ("npu_swiglu_mx_quant", [X], {"max_dtype_value": 7.0}, {"scale_alg": 2}, {}),
    ("npu_swiglu_group_quant", [X], {"dst_type_max": 56.0}, {"quant_mode": 3}, {"quant_mode": 2, "scale": ONE}),
    ("npu_add_rms_norm_quant", [X, X, f16(64), ONE, None], {"zero_points2": i32(1)}, {"scales2": ONE}, {}),
]
IGNORED = [
    ("npu_swiglu_group_quant_backward", [f16(1, 32), X], {"y_origin": f16(1, 32)}, {"weight": ONE}, {}),
    ("npu_kronecker_quant", KRONECKER, {"dst_type_max": 7.0}, {"dst_dtype": FLOAT4}, {}),
    ("npu_dynamic_quant", [X], {"group_index": i32(1)}, {"smooth_scales": X}, {}),
    ("npu_gelu_quant", [X], {"input_offset": ONE}, {"quant_mode": "static", "input_scale": ONE}, {}),
    ("npu_swiglu_quant", [X], {"offsets": ONE}, {"smooth_scales": ONE}, {"quant_mode": 1}),
    ("npu_dequant_swiglu_quant", [X], {"quant_offset": ONE}, {}, {"quant_mode": 1}),
    ("npu_dequant_swiglu_quant", [X], {"glu_alpha": 2.0}, {"swiglu_mode": 1}, {}),
    ("npu_dequant_swiglu_quant", [X], {"activate_left": True}, {}, {"swiglu_mode": 1}),
    ("npu_swiglu_group_quant", [X], {"scale": ONE}, {"quant_mode": 2}, {"quant_mode": 3}),
]


@pytest.mark.parametrize(("name", "args", "argument", "reads", "does_not"), REFUSED)
def test_refused_where_it_has_no_use(on_950, name, args, argument, reads, does_not):
    call(name, *args, **argument, **reads)
    call(name, *args, **does_not)
    with pytest.raises(RuntimeError, match=f"{next(iter(argument))} has no use"):
        call(name, *args, **argument, **does_not)


def warnings_of(name, *args, **kwargs):
    notices._warned.clear()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        call(name, *args, **kwargs)
    return [str(each.message).partition(" has no effect")[0] for each in caught if "no effect" in str(each.message)]


@pytest.mark.parametrize(("name", "args", "argument", "reads", "does_not"), IGNORED)
def test_warned_of_where_the_chip_ignores_it(on_950, name, args, argument, reads, does_not):
    assert warnings_of(name, *args, **argument, **reads) == warnings_of(name, *args, **does_not) == []
    assert warnings_of(name, *args, **argument, **does_not) == [*argument]


def test_what_the_dtype_or_the_chip_leaves_unread(use_chip):
    assert warnings_of("npu_dequant_swiglu_quant", i32(1, 64), weight_scale=ONE) == []
    assert warnings_of("npu_dequant_swiglu_quant", X, weight_scale=ONE) == ["weight_scale"]
    assert warnings_of("npu_quant_scatter", *SCATTER, round_mode="floor") == ["round_mode"]
    use_chip("950")
    assert warnings_of("npu_quant_scatter", *SCATTER, round_mode="floor") == []
    assert warnings_of("npu_swiglu_group_quant", X, quant_mode=3, dst_type=HIFLOAT8) == []
    assert warnings_of("npu_swiglu_group_quant", X, quant_mode=3, dst_type=E4M3) == ["dst_type"]


def test_the_block_options_of_swiglu_group_quant_are_not_simulated(on_950):
    for name, value in {"block_size": 128, "round_scale": True}.items():
        with pytest.raises(NotImplementedError, match=name):
            call("npu_swiglu_group_quant", X, quant_mode=3, **{name: value})


def test_a_plain_input_dtype_says_what_the_bytes_hold():
    octets = torch.tensor([1, 255], dtype=torch.uint8)
    assert call("npu_dtype_cast", octets, torch.float32, torch.int8).tolist() == [1, -1]
    with pytest.raises(RuntimeError, match=r"input_dtype must be as wide as torch\.uint8"):
        call("npu_dtype_cast", octets, torch.float32, torch.float16)


def test_ifmr_refuses_a_search_that_would_not_end():
    histogram = normal(8), -ONE, ONE, i32(4)
    assert call("npu_ifmr", *histogram, 1.0, 1.0, 0.5, 1.5, 0.25, False)[0].shape == (1,)
    with pytest.raises(NotImplementedError, match="search_end"):
        call("npu_ifmr", *histogram, 1.0, 1.0, 0.5, 1e12, 0.25, False)
    with pytest.raises(RuntimeError, match="max_percentile must be from 0 to 1, but is 99"):
        call("npu_ifmr", *histogram, 1.0, 99.0, 0.5, 1.5, 0.25, False)


def test_other_axes_and_blocks_are_computed_when_the_rules_are_off(on_950, monkeypatch):
    monkeypatch.setenv("NPUSIM_RULES", "off")
    x, scales = normal(2, 3, 16, dtype=torch.float16) * 9, positive(3)
    same(call("npu_quant_scatter", i8(2, 3, 16), i32(2) * 0, x, scales, quant_axis=1), int8(x / scales[:, None]))
    same(call("npu_quantize", x, scales[:2], None, torch.qint8, -3, False), int8(x * scales[:2, None, None]))
    x = normal(128, 4, dtype=torch.float16)
    codes, exponents = call("npu_grouped_dynamic_mx_quant", x, i32(1) * 128, dst_type=E4M3, blocksize=64)
    expected = call("npu_dynamic_mx_quant", x, axis=0, dst_type=E4M3, block_size=64)
    same(codes.float(), expected[0].float())
    same(exponents[:1], expected[1])


def test_swiglu_backward_to_mx_needs_whole_blocks(on_950, monkeypatch):
    name = "_npu_swiglu_backward_mx_quant_with_dual_axis"
    call(name, X, f16(1, 32))
    with pytest.raises(RuntimeError, match=rf"\[{name}\.width\]"):
        call(name, f16(1, 32), f16(1, 16))
    monkeypatch.setenv("NPUSIM_RULES", "off")
    assert call(name, f16(1, 32), f16(1, 16))[0].shape == (1, 32)


def test_one_weight_for_all_tokens_gets_the_sum_of_their_gradients(on_950):
    grad, origin = normal(3, 4), normal(3, 4, seed=1)
    found = call("npu_swiglu_group_quant_backward", grad, normal(3, 8), weight=ONE, y_origin=origin)
    torch.testing.assert_close(found[1], (grad * origin).sum()[None])
