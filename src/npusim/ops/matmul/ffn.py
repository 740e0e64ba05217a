"""`npu_ffn`: two matrix products around an activation, for one expert or many."""

import itertools
import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from npusim.numerics.dtypes import HALVES, short_name
from npusim.numerics.preconditions import has_values, require_choice, require_shape
from npusim.numerics.quant.number_formats import INT8, encode
from npusim.numerics.shapes import require_shapes
from npusim.ops.activations.gated import halves
from npusim.ops.activations.pointwise import fast_gelu
from npusim.ops.limits import limit, warn_unread
from npusim.ops.matmul.experts import expert_of, expert_product, require_fit
from npusim.ops.matmul.groups import consecutive, occupied
from npusim.ops.quant.operands import Factor
from npusim.ops.registry import operator
from npusim.target.errors import require

_Activations = dict[str, Callable[[Tensor], Tensor]]
_PLAIN: _Activations = {"relu": F.relu, "gelu": F.gelu, "silu": F.silu, "fastgelu": fast_gelu}
_GATED: _Activations = {"reglu": F.relu, "geglu": F.gelu, "swiglu": F.silu}
_GATED_MODE = limit(
    "npu_ffn.gated",
    "has geglu, swiglu and reglu only for one unquantised float16 expert with `inner_precise` 1",
    "Pass inner_precise=1 and float16 tensors, or use two matrix products.",
    proof="sample(npu_ffn, inner_precise=<<0|1>>)",
)
_SIZES = limit(
    "npu_ffn.sizes",
    "needs a result as wide as `x`, inner sizes below 65536, and at most 256 experts",
    "Use two matrix products, or npu_grouped_matmul.",
    proof='torch_npu.npu_ffn(f16(3, 8), f16(8, 16), f16(16, <<4|8>>), "relu")',
)
_RANK = limit(
    "npu_ffn.rank",
    "takes an `x` of at most 8 dimensions",
    "Flatten the batch dimensions.",
    proof='torch_npu.npu_ffn(f16(<<1, |>>1, 1, 1, 1, 1, 1, 3, 8), f16(8, 16), f16(16, 8), "relu")',
)
_BFLOAT16_PRECISE = limit(
    "npu_ffn.inner_precise",
    "needs `inner_precise` 0 for unquantised bfloat16",
    "Leave inner_precise at its default.",
    proof='torch_npu.npu_ffn(bf16(3, 8), bf16(8, 16), bf16(16, 8), "relu", inner_precise=<<1|0>>)',
)
_BIAS_DTYPE = limit(
    "npu_ffn.bias_dtype",
    "needs biases in float16 for float16 `x`, float32 for bfloat16, and int32 for int8",
    "Cast the biases.",
    proof="sample(npu_ffn, bias1=<<f32|f16>>(8))",
)
_BIAS_DTYPES = {torch.float16: torch.float16, torch.bfloat16: torch.float32, torch.int8: torch.int32}


def _activate(hidden: Tensor, activation: str) -> Tensor:
    if activation in _PLAIN:
        return _PLAIN[activation](hidden.float())
    linear, gate = halves(hidden)  # the reverse of npu_swiglu's order
    return _GATED[activation](gate.float()) * linear


def _check_mode(x: Tensor, layers: tuple[Factor, Factor], scale: Tensor | None, offset: Tensor | None) -> None:
    """The dtypes of `x` and the weights pick the mode, and each mode has its own scales."""
    quantised = x.dtype == torch.int8
    for layer in layers:
        antiquantised = not quantised and layer.kind is INT8
        require(layer.stored.dtype in (x.dtype, torch.int8), f"{layer.name} is {layer.stored.dtype}, but x {x.dtype}")
        given = [tensor is not None for tensor in (layer.scale, scale, offset)]
        require(given == [quantised] * 3, "scale, offset, deq_scale1 and deq_scale2 go with an int8 x, all or none")
        given = [tensor is not None for tensor in (layer.antiquant_scale, layer.antiquant_offset)]
        require(given == [antiquantised] * 2, "antiquant scales and offsets go with int8 weights and a floating x")
        if layer.bias is not None:
            found = f"{short_name(layer.bias.dtype)} for {short_name(x.dtype)}"
            _BIAS_DTYPE.check(layer.bias.dtype == _BIAS_DTYPES.get(x.dtype), found)


@operator(
    """npu::npu_ffn(Tensor x, Tensor weight1, Tensor weight2, str activation, *, int[]? expert_tokens=None,
    int[]? expert_tokens_index=None, Tensor? bias1=None, Tensor? bias2=None, Tensor? scale=None, Tensor? offset=None,
    Tensor? deq_scale1=None, Tensor? deq_scale2=None, Tensor? antiquant_scale1=None, Tensor? antiquant_scale2=None,
    Tensor? antiquant_offset1=None, Tensor? antiquant_offset2=None, int? inner_precise=None,
    ScalarType? output_dtype=None) -> Tensor""",
    shapes="x[...,_,K] weight1[*E,K,_] weight2[*E,_,_]",
    dtypes=dict.fromkeys(("x", "weight1", "weight2"), (*HALVES, torch.int8)),
    limits="`output_dtype` is read only for an int8 `x`, and otherwise warns.",
)
def npu_ffn(
    x: Tensor,
    weight1: Tensor,
    weight2: Tensor,
    activation: str,
    expert_tokens: list[int] | None,
    expert_tokens_index: list[int] | None,
    bias1: Tensor | None,
    bias2: Tensor | None,
    scale: Tensor | None,
    offset: Tensor | None,
    deq_scale1: Tensor | None,
    deq_scale2: Tensor | None,
    antiquant_scale1: Tensor | None,
    antiquant_scale2: Tensor | None,
    antiquant_offset1: Tensor | None,
    antiquant_offset2: Tensor | None,
    inner_precise: int | None,
    output_dtype: torch.dtype | None,
) -> Tensor:
    """`activation(x @ weight1 + bias1) @ weight2 + bias2`. A gate is the second half of the columns."""
    activation = activation.lower()
    require_choice("activation", activation, *_PLAIN, *_GATED)
    require_choice("inner_precise", inner_precise, None, 0, 1)
    require_choice("output_dtype", output_dtype, None, *HALVES)
    _RANK.check(x.dim() <= 8, x.shape)
    require(expert_tokens is None or expert_tokens_index is None, "pass expert_tokens or expert_tokens_index, not both")
    listed = expert_tokens or expert_tokens_index or []
    stack = (len(listed),) if listed else ()
    width = weight2.shape[-2]
    require_shape("weight1", weight1, *stack, None, width * (2 if activation in _GATED else 1))
    fits = weight2.shape[-1] == x.shape[-1] and max(x.shape[-1], width) < 65536 and len(listed) <= 256
    _SIZES.check(fits, f"weight1 {list(weight1.shape)} and weight2 {list(weight2.shape)}")
    up = Factor("weight1", weight1, deq_scale1, scale_name="deq_scale1", bias=bias1)
    down = Factor("weight2", weight2, deq_scale2, scale_name="deq_scale2", bias=bias2)
    up.antiquant_scale, up.antiquant_offset = antiquant_scale1, antiquant_offset1
    down.antiquant_scale, down.antiquant_offset = antiquant_scale2, antiquant_offset2
    _check_mode(x, (up, down), scale, offset)
    for digit, layer in (("1", up), ("2", down)):
        names = {field: field + digit for field in ("bias", "antiquant_scale", "antiquant_offset")}
        require_fit(layer, layer.stored.shape[-2], **names)
    shapes = "scale[e]|[e,1|n] offset[e]" if listed else "scale[]|[1|n] offset[]|[1]"
    require_shapes(shapes, scale=scale, offset=offset, e=len(listed), n=width)
    found = f"{short_name(weight1.dtype)} weights of shape {list(weight1.shape)} and inner_precise {inner_precise}"
    _GATED_MODE.check(activation in _PLAIN or (not listed and weight1.dtype == torch.float16 and inner_precise), found)
    _BFLOAT16_PRECISE.check(weight1.dtype != torch.bfloat16 or not inner_precise, inner_precise)

    count, name = math.prod(x.shape[:-1]), "expert_tokens" if expert_tokens else "expert_tokens_index"
    sizes = expert_tokens or [end - start for start, end in itertools.pairwise([0, *listed])]
    if listed and (min(sizes) < 0 or sum(sizes) != count):
        require(False, f"{name} must add up to the {count} rows of x, with no negative count, but is {listed}")
    dtype = (output_dtype or torch.float16) if x.dtype == torch.int8 else x.dtype
    warn_unread("unless x is int8", output_dtype=output_dtype not in (None, dtype))
    result = x.new_empty(*x.shape[:-1], weight2.shape[-1], dtype=dtype)
    if not has_values(x):
        return result
    tokens, outputs = x.reshape(count, x.shape[-1]), result.view(count, result.shape[-1])
    precise = x.dtype != torch.int8 and not inner_precise  # otherwise the first product is rounded
    for number, rows in occupied(consecutive(sizes or [count])):
        hidden = expert_product(Factor("x", tokens[rows]), expert_of([up], number))
        hidden = _activate(hidden if precise else hidden.to(dtype), activation).to(dtype)
        if scale is not None and offset is not None:
            factor, shift = (scale[number], offset[number]) if listed else (scale, offset)
            hidden = encode(hidden * factor.to(dtype) + shift.to(dtype), INT8)
        outputs[rows] = expert_product(Factor("x", hidden), expert_of([down], number))
    return result
