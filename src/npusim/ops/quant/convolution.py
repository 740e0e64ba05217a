"""The convolution whose input and weight are both quantised."""

import torch
from torch import Tensor
from torch.nn import functional

from npusim.numerics.dtypes import FLOATS
from npusim.numerics.preconditions import require_range
from npusim.numerics.quant.number_formats import BYTE_FORMATS, HIFLOAT8, INT8, encode
from npusim.numerics.quant.packing import unpack_scale
from npusim.numerics.quant.products import dequantize
from npusim.ops.limits import limit, warn_unread
from npusim.ops.quant.arguments import along, plain_dtype
from npusim.ops.quant.chip_formats import decode, find_format, number_format
from npusim.ops.registry import operator
from npusim.target.chips import BEFORE_950
from npusim.target.errors import require

_CONV_RESULT = limit(
    "npu_quant_conv2d.output_dtype",
    "gives only float16 before the 950",
    "Set output_dtype=torch.float16.",
    BEFORE_950,
    "op-plugin:docs/zh/custom_APIs/torch_npu-contrib/torch_npu-contrib-module-QuantConv2d.md",
    proof="sample(npu_quant_conv2d, output_dtype=torch.<<float32|float16>>)",
)


@operator(
    """npu::npu_quant_conv2d(Tensor input, Tensor weight, Tensor scale, int[2] strides=1, int[2] pads=0,
    int[2] dilations=1, int groups=1, int offset_x=0, str round_mode='rint', int? output_dtype=None, Tensor? bias=None,
    Tensor? offset=None, int? input_dtype=None, int? weight_dtype=None) -> Tensor""",
    shapes="input[_,_+,_,_] weight[_+,_,_+,_+] strides[2] pads[2] dilations[2]",
    limits="`round_mode` is read only for a HiFloat8 result, and otherwise warns.",
)
def npu_quant_conv2d(
    input: Tensor,
    weight: Tensor,
    scale: Tensor,
    strides: list[int],
    pads: list[int],
    dilations: list[int],
    groups: int,
    offset_x: int,
    round_mode: str,
    output_dtype: int | None,
    bias: Tensor | None,
    offset: Tensor | None,
    input_dtype: int | None,
    weight_dtype: int | None,
) -> Tensor:
    """A convolution of int8 or eight-bit floats, scaled for each channel. `offset_x` fills the padding."""
    require(offset is None, "offset must be None")
    require(output_dtype is not None, "output_dtype can not be None")
    assert output_dtype is not None
    for name, numbers, least in (("strides", strides, 1), ("pads", pads, 0), ("dilations", dilations, 1)):
        require_range(name, numbers, least, 2**31 - 1)
    require_range("offset_x", offset_x, -128, 127)
    if groups < 1 or weight.shape[0] % groups or weight.shape[1] * groups != input.shape[1]:
        require(False, f"weight {list(weight.shape)} does not fit input {list(input.shape)} with groups={groups}")
    for size, pad, side, dilation in zip(input.shape[2:], pads, weight.shape[2:], dilations):
        if size + 2 * pad <= (side - 1) * dilation:
            require(False, f"input {list(input.shape)} is smaller than weight {list(weight.shape)} with its dilations")
    kind = number_format(input.dtype if input_dtype is None else input_dtype, BYTE_FORMATS, "the dtype of input")
    number_format(weight.dtype if weight_dtype is None else weight_dtype, [kind], "the dtype of weight")
    working = torch.float64 if kind is INT8 else torch.float32  # float64 holds every integer sum exactly
    padded = functional.pad(decode(input, kind).to(working), (pads[1], pads[1], pads[0], pads[0]), value=offset_x)
    sums = functional.conv2d(padded, decode(weight, kind).to(working), None, strides, 0, dilations, groups)
    values = dequantize(sums, along("scale", unpack_scale(scale), sums, 1), None, along("bias", bias, sums, 1))
    if find_format(output_dtype) is HIFLOAT8:
        return encode(values, HIFLOAT8, round_mode)
    warn_unread("unless the result is HiFloat8", round_mode=round_mode != "rint")
    dtype = plain_dtype("output_dtype", output_dtype, FLOATS)
    _CONV_RESULT.check(dtype == torch.float16, f"output_dtype {dtype}")
    return values.to(dtype)
