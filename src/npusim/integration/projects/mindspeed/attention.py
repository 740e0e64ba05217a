"""The attention extensions of context parallelism and of ALiBi."""

from typing import Any

import torch
from torch import Tensor

from npusim.integration.adapters import host_function

# The extension takes by position what `torch_npu` takes by keyword.
_MASKS = "pse padding_mask atten_mask"
_WINDOW = "keep_prob pre_tokens next_tokens inner_precise"
_REST = "prefix actual_seq_qlen actual_seq_kvlen sparse_mode gen_mask_parallel sync pse_type q_start_idx kv_start_idx"
_FORWARD = f"query key value head_num input_layout {_MASKS} scale {_WINDOW} {_REST}"
_BACKWARD = f"""query key value dy head_num input_layout {_MASKS} softmax_max softmax_sum softmax_in attention_in
    scale_value {_WINDOW} seed offset numels {_REST}"""


def _named(names: str, values: tuple[Any, ...]) -> dict[str, Any]:
    arguments = dict(zip(names.split(), values, strict=True))
    if 0 < arguments["keep_prob"] < 1:
        raise NotImplementedError(
            "MindSpeed's fusion_attention_v2 makes no dropout mask for a keep_prob between 0 and 1, and npusim does "
            "not know what the kernel does without one. Set --attention-dropout 0."
        )
    return arguments


@host_function("fusion_attention_v2::npu_fusion_attention_v2")
def fusion_attention(*arguments: Any) -> tuple[Any, ...]:
    return torch.ops.npu.npu_fusion_attention_v2(**_named(_FORWARD, arguments))


@host_function("fusion_attention_v2::npu_fusion_attention_grad_v2")
def fusion_attention_gradients(*arguments: Any) -> tuple[Tensor | None, ...]:
    """Of the query, the key, the value and `pse`."""
    named = _named(_BACKWARD, arguments)
    dq, dk, dv, dpse = torch.ops.npu.npu_fusion_attention_grad_v2(**named)[:4]
    return dq, dk, dv, None if named["pse"] is None else dpse


@host_function("npu_ring_attention_update::npu_ring_attention_update")
def ring_attention_update(
    prev_attn_out: Tensor,
    prev_softmax_max: Tensor,
    prev_softmax_sum: Tensor,
    cur_attn_out: Tensor,
    cur_softmax_max: Tensor,
    cur_softmax_sum: Tensor,
    actual_seq_qlen: Tensor | None = None,
    layout: str | None = "SBH",
) -> list[Tensor]:
    parts = (prev_attn_out, prev_softmax_max, prev_softmax_sum, cur_attn_out, cur_softmax_max, cur_softmax_sum)
    update = torch.ops.npu.npu_ring_attention_update
    return list(update(*parts, actual_seq_qlen=actual_seq_qlen, input_layout=layout or "SBH"))
