"""`npu_quant_fusion_attention`: training attention on eight-bit floats, with a scale for each block of tokens."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from npusim.numerics.attention.core import Attended, Rounding, Scoring, attend, differentiate
from npusim.numerics.attention.layouts import from_bnsd, to_bnsd
from npusim.numerics.preconditions import given, has_values, require_choice, require_shape, require_values
from npusim.numerics.quant.number_formats import FLOAT8, HIFLOAT8, NumberFormat, encode
from npusim.numerics.sizes import ceil_div
from npusim.ops.attention.arguments import is_traced
from npusim.ops.bodies import takes
from npusim.ops.limits import limit
from npusim.ops.quant.chip_formats import decode, number_format
from npusim.ops.registry import operator
from npusim.target.chips import ONLY_950
from npusim.target.errors import require

_BLOCKS = {"query": 128, "key": 256, "value": 512}
_BACKWARD_BLOCK = 512
_OPTIONS: dict[str, Any] = {"limits": "Any shape is taken; CANN documents two, in layout BSND."}
_HIFLOAT8_ONLY = limit(
    "npu_quant_fusion_attention.hifloat8",
    "needs `query_dtype`, and takes only hifloat8",
    "Quantise to HiFloat8 and pass query_dtype=torch_npu.hifloat8.",
    ONLY_950,
    "op-plugin:op_plugin/ops/opapi/FlashAttentionV2KernelNpuOpApi.cpp",
    proof="sample(npu_quant_fusion_attention, query_dtype=<<torch.float8_e4m3fn|torch_npu.hifloat8>>)",
)


@dataclass
class _Quantised:
    query: Tensor
    key: Tensor
    value: Tensor
    head_num: int
    input_layout: str
    d_scale_q: Tensor
    d_scale_k: Tensor
    d_scale_v: Tensor
    p_scale: Tensor | None
    scale: float
    query_dtype: int | None

    def __post_init__(self) -> None:
        self.layout = self.input_layout.upper()
        require_choice("input_layout", self.layout, "BSND", "BNSD")

    @property
    def kind(self) -> NumberFormat:
        code = self.query.dtype if self.query_dtype is None else self.query_dtype
        return number_format(code, (HIFLOAT8, *FLOAT8), "query_dtype, or else the dtype of query,")

    def view(self, name: str, tensor: Tensor) -> Tensor:
        return to_bnsd(tensor, self.layout, self.head_num, name)

    def dequantised(self, name: str, tensor: Tensor, scale: Tensor, block: int) -> Tensor:
        stored = self.view(name, tensor)
        batch, heads, tokens, _ = stored.shape
        require_shape(f"d_scale_{name if name == 'dy' else name[0]}", scale, batch, heads, ceil_div(tokens, block), 1)
        return decode(stored, self.kind) * scale.repeat_interleave(block, 2)[:, :, :tokens]

    def operands(self, block: int | None = None) -> tuple[Tensor, Tensor, Tensor]:
        query, key, value = (
            self.dequantised(name, getattr(self, name), getattr(self, f"d_scale_{name[0]}"), block or usual)
            for name, usual in _BLOCKS.items()
        )
        require(query.shape[1] == self.head_num, f"head_num is {self.head_num}, but query has {query.shape[1]} heads")
        return query, key, value

    def rounding(self, name: str, scale: Tensor | None) -> Rounding:
        """To the operands' format, after scaling."""
        if scale is not None:
            require(scale.numel() == 1, f"{name} must have one element, but is {list(scale.shape)}")
        factor, kind = float(scale) if scale is not None and has_values(scale) else 1.0, self.kind
        require_values(factor != 0, f"{name} must not be 0")
        return lambda values: decode(encode(values * factor, kind), kind).div_(factor)


@operator(
    """npu::npu_quant_fusion_attention(Tensor query, Tensor key, Tensor value, int head_num, str input_layout, *,
    Tensor d_scale_q, Tensor d_scale_k, Tensor d_scale_v, Tensor? p_scale=None, float scale=1.,
    int? query_dtype=None) -> (Tensor, Tensor, Tensor, Tensor, int, int, int)""",
    **_OPTIONS,
)
@takes(_Quantised)
def npu_quant_fusion_attention(call: _Quantised) -> tuple[Any, ...]:
    """Attention in bfloat16 from float8, with scales for 128 queries, 256 keys and 512 values."""
    _HIFLOAT8_ONLY.check(call.query_dtype is not None and call.kind is HIFLOAT8, f"query_dtype {call.query_dtype}")
    query, key, value = call.operands()
    found = attend(query, key, value, Scoring(call.scale, round_weights=call.rounding("p_scale", call.p_scale)))
    weights = 0 if is_traced(query) else query.shape[:3].numel() * key.shape[2]
    out = from_bnsd(found.out, call.layout, torch.bfloat16)
    return out, found.maximum, found.total, out.new_empty(0), 0, 0, weights


@operator(
    """npu::npu_quant_fusion_attention_backward(Tensor query, Tensor key, Tensor value, Tensor dy, int head_num,
    str input_layout, Tensor d_scale_q, Tensor d_scale_k, Tensor d_scale_v, Tensor d_scale_dy, *,
    Tensor? p_scale=None, Tensor? ds_scale=None, Tensor? softmax_max=None, Tensor? softmax_sum=None,
    Tensor? attention_in=None, float scale_value=1., int? query_dtype=None)
    -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)""",
    **_OPTIONS,
)
@takes(_Quantised, scale_value="scale")
def npu_quant_fusion_attention_backward(
    call: _Quantised,
    dy: Tensor,
    d_scale_dy: Tensor,
    ds_scale: Tensor | None,
    softmax_max: Tensor | None,
    softmax_sum: Tensor | None,
    attention_in: Tensor | None,
) -> tuple[Tensor | None, ...]:
    """The gradients of query, key and value, with every scale for 512 tokens."""
    query, key, value = call.operands(_BACKWARD_BLOCK)
    grad = call.dequantised("dy", dy, d_scale_dy, _BACKWARD_BLOCK)
    out = call.view("attention_in", given("attention_in", attention_in))
    saved = Attended(out, given("softmax_max", softmax_max), given("softmax_sum", softmax_sum))
    sizes = value.shape[3], value.shape[3], 1, 1
    for name, tensor, size in zip(("dy", "attention_in", "softmax_max", "softmax_sum"), (grad, *saved), sizes):
        require_shape(f"{name}, as BNSD,", tensor, *query.shape[:3], size)
    scoring = Scoring(call.scale, round_weights=call.rounding("p_scale", call.p_scale))
    found = differentiate(query, key, value, scoring, saved, grad, round_slopes=call.rounding("ds_scale", ds_scale))
    return *(from_bnsd(part, call.layout, torch.bfloat16) for part in found[:3]), None, None, None, grad.new_empty(0)
