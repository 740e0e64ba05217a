"""Limits of `npu_fusion_attention`, and of the prompt and incremental operators on the 310P."""

import torch
from torch import Tensor

from npusim.ops.attention import masks
from npusim.ops.attention.training import Training
from npusim.ops.limits import bound
from npusim.target.chips import A2_A3, Family

_FUSION = "npu_fusion_attention"
_P310 = (Family.P310,)
_MILLION = 1 << 20


@bound(
    f"{_FUSION}.counts",
    "takes up to 256 heads, 2M sequences (2K if packed, 32 with a prefix) and 1M tokens in a sequence or packed batch",
    "Split the call.",
    A2_A3,
    record="training",
    doubtful=True,
    proof=f"n = <<257|256>>; x = f16(1, n, 2, 16); torch_npu.{_FUSION}(x, x, x, n, 'BNSD')",
)
def _counts_fit(call: Training, query: Tensor, key: Tensor) -> bool:
    has_prefix = call.atten_mask is not None and call.sparse_mode in (masks.PREFIX, masks.PREFIX_COMPRESSED)
    most = 32 if has_prefix else 2048 if call.packed else 2 * _MILLION
    sequences, tokens = len(call.spans) if call.packed else len(call.q), max(call.q.shape[2], call.k.shape[2])
    return call.head_num <= 256 and sequences <= most and tokens <= _MILLION


@bound(
    f"{_FUSION}.pse_modes",
    "takes no `pse` in sparse modes 7 and 8, or with an empty sequence",
    "Drop the empty sequences from the lengths.",
    A2_A3,
    record="training",
    proof=f"""
        x, ends = f16(4, 1, 16), <<[4, 4]|[4]>>
        torch_npu.{_FUSION}(x, x, x, 1, "TND", f16(16), actual_seq_qlen=ends, actual_seq_kvlen=ends)
    """,
)
def _pse_is_served(call: Training, pse: Tensor | None, sparse_mode: int, pse_type: int) -> bool:
    if pse is None or pse_type >= 2:
        return True
    return sparse_mode < masks.RIGHT_DOWN_BAND and (not call.packed or all(span.sizes[0] for span in call.spans))


@bound(
    "npu_prompt_flash_attention.plain",
    "on the 310P takes float16, up to 128 sequences of 65535 tokens, and no lengths, `pse_shift`, scales, grouped "
    "heads, sparse mode or `pre_tokens`",
    "Pass a whole mask, and repeat the key heads.",
    _P310,
    proof="""
        x = f16(1, 1, 16, 16)
        torch_npu.npu_prompt_flash_attention(x, x, x, input_layout="BNSD", actual_seq_lengths=<<[8]|None>>)
    """,
    doubtful=True,
)
def _prompt_is_plain(
    query: Tensor,
    key: Tensor,
    input_layout: str,
    pse_shift: Tensor | None,
    quant_scale2: Tensor | None,
    actual_seq_lengths: list[int] | None,
    actual_seq_lengths_kv: list[int] | None,
    sparse_mode: int,
    pre_tokens: int,
) -> bool:
    tokens = key.shape[input_layout.index("S")] if "S" in input_layout else 0
    sizes_fit = len(query) <= 128 and tokens <= 65535 and query.shape[-1] == key.shape[-1]
    heads_fit = "N" not in input_layout or query.shape[input_layout.index("N")] == key.shape[input_layout.index("N")]
    options = (
        pse_shift is not None,
        quant_scale2 is not None,
        actual_seq_lengths,
        actual_seq_lengths_kv,
        sparse_mode % 10,
    )
    return query.dtype == torch.float16 and sizes_fit and heads_fit and not any(options) and pre_tokens >= tokens


@bound(
    "npu_incre_flash_attention.plain",
    "on the 310P takes up to 256 sequences, and no `pse_shift` or output scale",
    "Split the batch, and quantise the result with npu_quantize.",
    _P310,
    proof="x = f16(<<257|256>>, 1, 16); torch_npu.npu_incre_flash_attention(x, x, x)",
)
def _step_is_plain(query: Tensor, pse_shift: Tensor | None, quant_scale2: Tensor | None) -> bool:
    return len(query) <= 256 and pse_shift is None and quant_scale2 is None
