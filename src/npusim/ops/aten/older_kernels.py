"""Which calls upstream gives to CANN's older (aclop) kernels, and the internal formats that their results keep."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from npusim.device import formats, options
from npusim.device.calls import Arguments, tensors
from npusim.device.formats import Format
from npusim.device.plans import Plan
from npusim.ops.aten import support
from npusim.rules import switches
from npusim.rules.rule import muted
from npusim.target import machine
from npusim.target.chips import A2_A3, BEFORE_950, FROM_A2, Family
from npusim.target.releases import before


def _names(namespace: str, names: str) -> frozenset[str]:
    return frozenset(f"{namespace}::{name}" for name in names.split())


# Each product's operands: those that must be in a base format, and then the one that may be in FRACTAL_NZ.
PRODUCTS = {
    "aten::mm": ("self", "mat2"),
    "aten::bmm": ("self", "mat2"),
    "aten::matmul": ("self", "other"),
    "aten::addmm": ("self", "mat1", "mat2"),
}
# Their wrappers choose by the chip.
_ON_FIRST_CHIPS = _names("aten", "avg_pool3d avg_pool3d_backward im2col") | _names(
    "npu", "npu_rotary_mul npu_rotary_mul_backward"
)
_BEFORE_950 = _names(
    "npu",
    """_npu_ciou npu_ciou_backward npu_confusion_transpose npu_deformable_conv2d npu_deformable_conv2dbk npu_indexing
    npu_iou npu_one_hot npu_quant_conv2d npu_scaled_masked_softmax npu_scaled_masked_softmax_backward""",
)
_CONVOLUTIONS = _names("aten", "convolution _convolution convolution_backward")
_ORDERS = {"aten::linalg_vector_norm": "ord", "aten::norm": "p"}
# Their older wrappers give the result the format of `self`.
_KEEPING = _names(
    "aten",
    """_log_softmax _softmax acos acosh add asin asinh atan atanh ceil clamp clamp_max clamp_min cos div elu erf erfc
    exp floor hardsigmoid hardswish hardtanh leaky_relu log log10 log1p log2 mish mul neg relu round rsqrt sigmoid sign
    silu sin sinh softplus sqrt sub tan tanh threshold trunc""",
)


def is_internal(tensor: Tensor) -> bool:
    return not tensor.is_cpu and formats.is_internal(formats.format_of(tensor))


def takes_tiled_weight(packet: str, operands: Sequence[Tensor]) -> bool:
    """Whether a product goes to the kernel for a FRACTAL_NZ weight, such as aclnnMatmulWeightNz."""
    *others, left, weight = operands
    family = machine.chip().family
    if formats.format_of(weight) != Format.FRACTAL_NZ or any(map(is_internal, (*others, left))):
        return False
    if family == Family.A5:
        return left.dim() == weight.dim() in (2, 3)
    if packet == "aten::addmm":
        return family in FROM_A2
    return family in (Family.P310, *A2_A3) and left.dim() == weight.dim() == 2 and weight.dtype != torch.float32


def _copy_converts(target: Tensor, source: Tensor) -> bool:
    if target.is_cpu or not is_internal(target):
        return is_internal(source) and not formats.casts_by_aclnn()
    return source.is_cpu or formats.format_of(source) != formats.format_of(target)


def _convolves_by_aclop(weight: Tensor) -> bool:
    is_asked_for = options.allows_internal_formats() or options.compiles_just_in_time()
    return is_asked_for and weight.dim() != 5 and not options.uses_compatible_impl()


def serve(name: str, arguments: Arguments) -> bool:
    """Whether an older kernel runs this call. Those of a chip that has none are refused by other rules."""
    packet, traits, family = name.partition(".")[0], support.traits(name), machine.chip().family
    if family not in BEFORE_950 or "aclnn-only" in traits:
        return False
    if name == "aten::copy_":
        return _copy_converts(arguments["self"], arguments["src"])
    if name == "npusim::copy_bytes":  # a cast between formats
        return not formats.casts_by_aclnn()
    if packet in _CONVOLUTIONS and _convolves_by_aclop(arguments["weight"]):
        return True
    order = arguments.get(_ORDERS[packet]) if packet in _ORDERS else None
    if order not in (None, 0, 1, 2, 3, torch.inf, -torch.inf) and machine.cann() in before("9.0.0"):
        return True
    if "aclop-only" in traits or packet in _BEFORE_950:
        return True
    if packet in _ON_FIRST_CHIPS and family in (Family.GEN1, Family.P310):
        return True
    if "internal-by-aclop" not in traits and packet not in PRODUCTS:
        return False
    if options.compiles_just_in_time():
        return True
    is_tiled = packet in PRODUCTS and takes_tiled_weight(packet, [arguments[key] for key in PRODUCTS[packet]])
    return not is_tiled and any(map(is_internal, tensors(arguments)))


def _format_kept(name: str, arguments: Arguments, result: Tensor) -> Format | None:
    if name == "aten::convolution":
        is_half_image = result.dim() == 4 and result.dtype == torch.float16
        return Format.NC1HWC0 if is_half_image and _convolves_by_aclop(arguments["weight"]) else None
    if name == "aten::convolution_backward":
        weight = arguments["weight"]
        follows = is_internal(weight) and arguments["groups"] == 1 and not arguments["transposed"]
        return formats.format_of(weight) if follows and weight.dim() == 4 and _convolves_by_aclop(weight) else None
    source = arguments["self"]
    is_like = is_internal(source) and source.shape == result.shape and source.is_contiguous()
    return formats.format_of(source) if is_like and result.dtype != torch.float64 else None


def edit_plan(name: str, plan: Plan) -> None:
    """It follows the meter of costs, which it keeps."""
    is_backward = name == "aten::convolution_backward"
    follows_operand = formats.internal_in_use and (is_backward or name.partition(".")[0] in _KEEPING)
    if name != "aten::convolution" and not follows_operand:
        return
    if name.endswith("out") or not options.allows_internal_formats() or switches.all_off():
        return
    meter = plan.meter

    def keep_format(arguments: Arguments, results: Sequence[Any]) -> None:
        if meter:
            meter(arguments, results)
        result = results[1 if is_backward else 0]  # of the gradients, the weight's
        if result is not None and (format := _format_kept(name, arguments, result)):
            with muted():
                formats.cast_in_place(result, format)

    plan.meter = keep_format
