"""`scaled_dot_product_attention`, which upstream sends to its fused kernel or to torch's plain formula."""

import math
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake

from npusim.device import options
from npusim.numerics.dtypes import FLOATS
from npusim.ops import cann
from npusim.ops.aten.wrappers.declaration import Kernel, gives, wrapper
from npusim.ops.aten.wrappers.names import cpp_type
from npusim.ops.attention import masks
from npusim.ops.attention.training_masks import DOC
from npusim.rules.rule import Rule
from npusim.target import machine
from npusim.target.chips import Family
from npusim.target.errors import Code, require

aten = torch.ops.aten

_SOURCE = wrapper("ScaledDotProductAttention")
_FUSED_CHIPS = (Family.A2, Family.B310, Family.A3, Family.A5)
_MOST_HEADS, _WIDEST_HEAD, _WIDEST_COMPATIBLE_HEAD = 2048, 512, 256
_FAILED = "call aclnnFlashAttentionScore failed, error code is 561103\n"
_CALL = "F.scaled_dot_product_attention(f16(2, 2, 4, 16), {})"
_KEYS = "f16(2, 2, 4, 16), f16(2, 2, 4, 16)"

MASK_DTYPE = Rule(
    "sdpa.mask_dtype",
    "`scaled_dot_product_attention` takes a mask of bools or of the query's dtype, and no float32 mask otherwise",
    "Pass a mask of bools, which also keeps the fused kernel, or cast it to the query's dtype.",
    _SOURCE,
    code=(Code.NOT_SUPPORT, "OPS"),
    proof=_CALL.format(f"{_KEYS}, <<f32|f16>>(4, 4)"),
)
CAUSAL_MASK = Rule(
    "sdpa.causal_mask",
    "the fused kernel of `scaled_dot_product_attention` takes `is_causal` or a mask, but not both",
    "Fold the causal triangle into the mask, and pass is_causal=False.",
    _SOURCE,
    _FUSED_CHIPS,
    proof=_CALL.format(f"{_KEYS}, bools(4, 4), is_causal=<<True|False>>"),
)
MASK_RANK = Rule(
    "sdpa.mask_rank",
    "the fused kernel of `scaled_dot_product_attention` takes a mask of two to four dimensions",
    "Reshape the mask so that it broadcasts to [batch, heads, queries, keys].",
    _SOURCE,
    _FUSED_CHIPS,
    code=cann.CALL_FAILED,
    proof=_CALL.format(f"{_KEYS}, bools(<<|1, >>4)"),
)
VALUE_SIZE = Rule(
    "sdpa.value_size",
    "the fused kernel of `scaled_dot_product_attention` takes no values that are wider than the keys",
    "Pad query and key with zeros to the values' width and pass the old scale, or use matmul and softmax.",
    "opendatalab/MinerU#2791",
    _FUSED_CHIPS,
    code=cann.CALL_FAILED,
    proof=_CALL.format("f16(2, 2, 4, 16), f16(2, 2, 4, <<32|16>>)"),
)
BROADCAST = Rule(
    "sdpa.broadcast",
    "the fused kernel of `scaled_dot_product_attention` does not broadcast batches, nor heads between key and value",
    "Expand query, key and value to one batch size.",
    DOC,
    _FUSED_CHIPS,
    code=cann.CALL_FAILED,
    proof=_CALL.format("f16(<<1|2>>, 2, 4, 16), f16(<<1|2>>, 2, 4, 16)"),
)
DROPOUT = Rule(
    "sdpa.dropout",
    "the fused kernel of `scaled_dot_product_attention` takes a `dropout_p` of at least 0 and below 1",
    "Use zeros for the result if everything is to be dropped.",
    wrapper("FlashAttention"),
    _FUSED_CHIPS,
    code=(Code.VALUE, "OPS"),
    proof=_CALL.format(f"{_KEYS}, dropout_p=<<1.0|0.5>>"),
)
BACKEND_IGNORED = Rule(
    "sdpa.backend",
    "`sdpa_kernel(SDPBackend.MATH)` has no effect: the fused kernel still runs, and has no second derivative",
    "Call torch_npu.npu.use_compatible_impl(True), or set TORCH_NPU_USE_COMPATIBLE_IMPL=1.",
    _SOURCE,
    _FUSED_CHIPS,
    severity="warning",
    report_only=True,
    proof=f"""
        torch_npu.npu.use_compatible_impl(<<False|True>>)
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
            {_CALL.format(_KEYS)}
    """,
)


def _is_fused(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> bool:
    """Upstream's second fused route, for inference, asks for more than this one, and so is never taken."""
    if not query.dim() == key.dim() == value.dim() == 4 or (mask is not None and mask.dtype != torch.bool):
        return False
    heads, key_heads, sizes = query.shape[1], key.shape[1], (query.shape[3], key.shape[3], value.shape[3])
    if query.dtype not in FLOATS or (query.dtype == torch.float32 and any(size % 4 for size in sizes)):
        return False
    if not (0 < key_heads <= heads <= _MOST_HEADS and heads % key_heads == 0 and sizes[0] <= _WIDEST_HEAD):
        return False
    wants_formula = not torch._C._get_flash_sdp_enabled() and torch._C._get_math_sdp_enabled()
    if options.uses_compatible_impl():
        return machine.chip().family in _FUSED_CHIPS and not wants_formula and max(sizes) <= _WIDEST_COMPATIBLE_HEAD
    if wants_formula:
        BACKEND_IGNORED.broken("Only the math backend is enabled, but the chip runs its fused kernel.")
    return machine.chip().family in _FUSED_CHIPS


def _refusal(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, p: float, is_causal: bool) -> Any:
    """The rule that the fused kernel would break, and its message."""
    if mask is not None and is_causal:
        return CAUSAL_MASK, "The attn_mask should be none when is_causal is true, but got 1-value"
    if not 0 <= p < 1:
        return DROPOUT, f"The keep_prob value must be in range of (0, 1], but got {1 - p:g}"
    if mask is not None and not 2 <= mask.dim() <= 4:
        return MASK_RANK, f"{_FAILED}get unsupported atten_mask shape {list(mask.shape)}"
    if value.shape[3] > key.shape[3]:
        return VALUE_SIZE, f"{_FAILED}the head size of value, {value.shape[3]}, exceeds the key's, {key.shape[3]}"
    if query.shape[0] != key.shape[0] or key.shape[:2] != value.shape[:2]:
        shapes = ", ".join(str(list(tensor.shape)) for tensor in (query, key, value))
        return BROADCAST, f"{_FAILED}query, key and value must have one batch size, but are {shapes}"
    return None


def _additive(mask: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    if mask is None or mask.dtype != torch.bool:
        return mask
    return torch.zeros_like(mask, dtype=dtype).masked_fill_(mask.logical_not(), -math.inf)


def _fused(query: Tensor, key: Tensor, value: Tensor, mask: Any, p: float, is_causal: bool, scale: Any) -> Tensor:
    """The CPU's own fused kernel is quicker than our `npu_fusion_attention`, but takes fewer calls, and a compiler
    would expect the CPU's strides of it."""
    scores = (*query.shape[:3], key.shape[2])
    if mask is not None:
        mask.expand(scores)  # which raises if it does not fit
    if not p and value.shape[3] == key.shape[3] and (type(query) is Tensor or not is_fake(query)):
        dense = (tensor if tensor.stride(3) == 1 else tensor.contiguous() for tensor in (query, key, value))
        mask = _additive(mask[None] if mask is not None and mask.dim() == 3 else mask, query.dtype)
        return aten._scaled_dot_product_flash_attention_for_cpu(*dense, 0.0, is_causal, attn_mask=mask, scale=scale)[0]
    if is_causal:
        mask = torch.ones(masks.TRIANGLE, dtype=torch.bool, device=query.device).triu(1)
    elif mask is not None:
        is_taken = mask.shape in (scores, scores[2:], (scores[0], 1, *scores[2:]), (1, 1, *scores[2:]))
        mask = (mask if is_taken else mask.expand(scores)).logical_not()
    name = "npu_fusion_attention" if machine.chip().family in (Family.A5, Family.B310) else "npu_fusion_attention_v3"
    with torch.accelerator.device_index(query.device.index):  # whose generator the dropout draws from
        return getattr(torch.ops.npu, name).default(
            *(query, key, value, query.shape[1], "BNSD"),
            atten_mask=mask,
            scale=query.shape[3] ** -0.5 if scale is None else scale,
            keep_prob=1 - p,
            next_tockens=0 if is_causal else masks.ALL_TOKENS,
            inner_precise=2 * (mask is not None and not is_causal),
            sparse_mode=masks.LEFT_UP if is_causal else masks.DEFAULT,
        )[0]


@gives(None, "scaled_dot_product_attention", routes=True)
def _attention(
    usual: Kernel,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Four dimensions with no mask, or one of bools, go to the fused kernel: its result is contiguous, and it takes
    grouped heads without `enable_gqa`. All else goes to torch's formula, whose memory grows with the length squared."""
    if not (query.dtype == key.dtype == value.dtype and query.device == key.device == value.device) or query.dim() < 2:
        return usual(query, key, value, mask, p, is_causal, scale=scale, enable_gqa=enable_gqa)  # for torch's error
    if mask is not None:
        same = f"Expected all tensors to be on the same device, but attn_mask is on {mask.device}"
        require(mask.device == query.device, same, Code.TYPE)
        if mask.dtype not in (torch.bool, query.dtype) and not is_fake(query):
            MASK_DTYPE.broken(
                "Expected attn_mask dtype to be bool or to match query dtype, but got attn_mask.dtype: "
                f"{cpp_type(mask.dtype)} and  query.dtype: {cpp_type(query.dtype)} instead."
            )
    if is_fused := _is_fused(query, key, value, mask):
        if refusal := _refusal(query, key, value, mask, p, is_causal):
            if not is_fake(query):
                refusal[0].broken(refusal[1])
            if refusal[0] is CAUSAL_MASK and mask is not None:
                mask, is_causal = mask.expand(*query.shape[:3], key.shape[2]).tril(), False
        elif key.shape[2:] == (value.shape[2], query.shape[3]) and all(each.numel() for each in (query, key, value)):
            return _fused(query, key, value, mask, p, is_causal, scale)
    grouped = enable_gqa or (is_fused and key.shape[1] == value.shape[1])
    return aten._scaled_dot_product_attention_math(
        query, key, value, _additive(mask, query.dtype), p, is_causal, scale=scale, enable_gqa=grouped
    )[0]


@gives(None, "_fused_sdp_choice")
def _backend(usual: Kernel, *args: Any, **kwargs: Any) -> int:
    """Always chooses the backend `OVERRIDEABLE`."""
    return torch._C._SDPBackend.OVERRIDEABLE.value
