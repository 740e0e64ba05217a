"""BERT's self-attention on a matrix of tokens, with heads of 64 features."""

from collections.abc import Sequence

import torch
from torch import Tensor

from npusim.device.formats import Format, format_of
from npusim.ops.bert.steps import split_heads
from npusim.target.errors import require
from torch_npu.contrib._checks import deprecated

_WIDTHS = (768, 1024)
_checked = False


def _is_format_matched(operands: Sequence[Tensor]) -> bool:
    """The tokens, the mask and the three kernels are tiled, and the vectors after them are not."""
    return all(format_of(each) == (Format.FRACTAL_NZ if at < 5 else Format.ND) for at, each in enumerate(operands))


def _check_compatibility_once(*operands: Tensor) -> None:
    """As upstream, only a process's first call is checked."""
    global _checked
    if _checked:
        return
    _checked = True
    tokens, mask, *kernels = operands[:5]
    failed = "fused attention check compatibility failed:"
    require(
        _is_format_matched(operands),
        f"{failed} hidden_states, the mask and the kernels must be FRACTAL_NZ and the others ND, "
        f"but they are {', '.join(format_of(each).name for each in operands)}",
    )
    require(
        tokens.dim() == 2 and len(tokens) % 32 == 0 and tokens.shape[1] in _WIDTHS,
        f"{failed} hidden_states must be a multiple of 32 rows of 768 or 1024, but is {list(tokens.shape)}",
    )
    require(
        mask.dim() == 4 and mask.shape[1:3] == (1, mask.shape[3]),
        f"{failed} attention_mask must be [batch, 1, length, length], but is {list(mask.shape)}",
    )
    rows = [len(kernel) for kernel in kernels]
    require(set(rows) <= set(_WIDTHS), f"{failed} the kernels must have 768 or 1024 rows, but have {rows}")


def _attend(tokens: Tensor, mask: Tensor, parameters: Sequence[Tensor], scale: float, keep_prob: float) -> Tensor:
    length, heads = len(tokens) // len(mask), tokens.shape[1] // 64
    projected = (bias.addmm(tokens, kernel) for kernel, bias in zip(parameters[:3], parameters[3:]))
    layers = (split_heads(each, length, heads) for each in projected)
    return torch.ops.npu.npu_fused_attention_score_fwd(*layers, mask, scale, keep_prob)[0]


def npu_fused_attention(
    hidden_states: Tensor,
    attention_mask: Tensor,
    query_kernel: Tensor,
    key_kernel: Tensor,
    value_kernel: Tensor,
    query_bias: Tensor,
    key_bias: Tensor,
    value_bias: Tensor,
    scale: float = 1,
    keep_prob: float = 0,
    /,
) -> Tensor:
    """The kernels multiply from the right, so they are the transposes of `nn.Linear`'s weights."""
    parameters = query_kernel, key_kernel, value_kernel, query_bias, key_bias, value_bias
    _check_compatibility_once(hidden_states, attention_mask, *parameters)
    return _attend(hidden_states, attention_mask, parameters, scale, keep_prob)


def npu_fused_attention_with_layernorm(
    hidden_states: Tensor,
    attention_mask: Tensor,
    query_kernel: Tensor,
    key_kernel: Tensor,
    value_kernel: Tensor,
    query_bias: Tensor,
    key_bias: Tensor,
    value_bias: Tensor,
    gamma: Tensor,
    beta: Tensor,
    scale: float = 1,
    keep_prob: float = 0,
    /,
) -> tuple[Tensor, Tensor]:
    """The attention of the normalised tokens, and those tokens."""
    deprecated("npu_fused_attention_with_layernorm", "npu_fusion_attention after nn.LayerNorm")
    parameters = query_kernel, key_kernel, value_kernel, query_bias, key_bias, value_bias
    _check_compatibility_once(hidden_states, attention_mask, *parameters, gamma, beta)
    norm = torch.layer_norm(hidden_states, hidden_states.shape[1:], gamma, beta)
    return _attend(norm, attention_mask, parameters, scale, keep_prob), norm
