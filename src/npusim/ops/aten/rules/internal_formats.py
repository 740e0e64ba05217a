"""Operators that refuse a tensor in an internal format, such as FRACTAL_NZ."""

import functools
from collections.abc import Iterator

from npusim.device import formats, options
from npusim.device.calls import Arguments
from npusim.device.plans import Check
from npusim.ops import cann
from npusim.ops.aten import older_kernels, support
from npusim.rules.rule import Rule
from npusim.target.chips import FROM_A2, ONLY_950, Family
from npusim.target.errors import Code

_CURE = "Convert it first: torch_npu.npu_format_cast(x, torch_npu.Format.ND)."
_GENERATOR = "op-plugin:torchnpugen/gen.py"

REFUSED = Rule(
    "private-format",
    "an operator that has only an aclnn kernel refuses a tensor in an internal format",
    _CURE,
    _GENERATOR,
    code=(Code.NOT_SUPPORT, "PTA"),
    proof="""
        x = <<nz(f16(16, 16))|f16(16, 16)>>
        torch.nansum(x)
    """,
)
NO_OLDER_KERNEL = Rule(
    "private-format-950",
    "only matrix products take a tensor in an internal format, as the chip lacks the older kernels that serve the rest",
    _CURE,
    _GENERATOR,
    ONLY_950,
    code=(Code.NOT_SUPPORT, "PTA"),
    proof="""
        x = torch_npu.npu_format_cast(f16(16, 16), <<29|2>>)
        x + x
    """,
)
PRODUCT_FORMATS = Rule(
    "private-format-product",
    "on the 950 a product takes an internal format only as a FRACTAL_NZ right operand of the left one's rank",
    "Flatten the batch dimensions of the input, and keep only the weight in FRACTAL_NZ.",
    "op-plugin:op_plugin/utils/op_api_common.h",
    ONLY_950,
    proof="torch.matmul(f16(<<2, 4|8>>, 16), torch_npu.npu_format_cast(f16(16, 16), 29))",
)
NARROW_WEIGHT = Rule(
    "matmul.nz_narrow",
    "a FRACTAL_NZ weight cannot have one row or one column",
    "Leave such a weight, as that of a gate with one output, in ND format.",
    "vllm-project/vllm-ascend#10014",
    (Family.P310, *FROM_A2),
    code=cann.CALL_FAILED,
    proof="F.linear(f16(4, 32), nz(f16(<<1|2>>, 32)))",
)
COPY_INTO = Rule(
    "private-format-copy",
    "the 950 cannot copy into a tensor in an internal format",
    "Copy into an ND tensor, and cast that with torch_npu.npu_format_cast.",
    "pytorch:torch_npu/csrc/aten/ops/op_api/CopyKernelOpApi.cpp",
    ONLY_950,
    code=(Code.NOT_SUPPORT, "OPS"),
    proof="torch_npu.npu_format_cast(f16(16, 16), <<29|2>>).copy_(f16(16, 16))",
)


def _check_product(packet: str, arguments: Arguments) -> None:
    operands = [arguments[key] for key in older_kernels.PRODUCTS[packet]]
    if not any(map(older_kernels.is_internal, operands)):
        return
    if not older_kernels.takes_tiled_weight(packet, operands):
        found = ", ".join(str(int(formats.format_of(operand))) for operand in operands)
        PRODUCT_FORMATS.broken(f"matmul got not support format in current device: ({found})")
    elif packet != "aten::addmm" and 1 in operands[-1].shape[-2:] and not options.compiles_just_in_time():
        detail = "Not support mat2 n = 1 or k = 1 when format is FRACTAL_NZ."
        NARROW_WEIGHT.broken(cann.refusal("aclnnMatmulWeightNz", detail))


def _check_copy(arguments: Arguments) -> None:
    target = arguments["self"]
    if not target.is_cpu and formats.is_internal(formats.format_of(target)):
        COPY_INTO.broken("The copy_ operator with internal format tensors is not supported on Ascend950.")


def _refuse(rule: Rule, message: str, name: str, arguments: Arguments) -> None:
    operator = name.removeprefix("aten::").partition(".")[0]
    rule.broken(f"{message} operator {operator} do not support internal format.", operator)


def checks(name: str) -> Iterator[Check]:
    traits, packet = support.traits(name), name.partition(".")[0]
    if packet in older_kernels.PRODUCTS:
        is_unsurveyed = "whole" in traits and formats.internal_in_use  # the core reads no format of a composite's
        yield Check(functools.partial(_check_product, packet), always=is_unsurveyed, internal_formats=True)
    if name == "aten::copy_" and COPY_INTO.active:
        yield Check(_check_copy, internal_formats=True)
    if "refuses-internal" in traits:
        rule, opening = REFUSED, "Current"
    elif "internal-by-aclop" in traits:
        rule, opening = NO_OLDER_KERNEL, "Current device only support aclnn operator, and current"
    else:
        return
    if rule.active:
        yield Check(functools.partial(_refuse, rule, opening, name), internal_formats=True)
