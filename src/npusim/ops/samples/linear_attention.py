"""Samples of the causal convolutions and the gated delta rule."""

from typing import Any

import torch
from torch import Tensor

from npusim.ops.samples import Calls, call, floats, listed, samples, scales


@samples("npu_masked_causal_conv1d")
def _masked() -> Calls:
    yield call(floats(5, 2, 8), floats(3, 8), mask=torch.rand(2, 5) > 0.3)


@samples("npu_masked_causal_conv1d_backward")
def _masked_backward() -> Calls:
    yield call(floats(5, 2, 8), floats(5, 2, 8), floats(3, 8), mask=torch.rand(2, 5) > 0.3)


@samples("npu_fused_causal_conv1d", "npu_fused_causal_conv1d_v2")
def _fused() -> Calls:
    lines = {"cache_indices": listed([2, 0]), "num_accepted_tokens": listed([1, 2])}
    yield call(floats(2, 2, 64), floats(3, 64), floats(3, 3, 64), **lines, residual_connection=1)
    yield call(
        *(floats(7, 64), floats(3, 64), floats(4, 2, 64)),
        query_start_loc=listed([0, 5, 7]),
        cache_indices=listed([[3, 0], [1, 2]]),
        num_computed_tokens=listed([2, 0]),
        initial_state_idx=listed([0, 0]),
        block_idx_first_scheduled_token=listed([0, 0]),
        block_idx_last_scheduled_token=listed([1, 0]),
        block_size=4,
        conv_mode="pangu",
    )


def _small(*shape: int) -> Tensor:
    return floats(*shape, dtype=torch.bfloat16) / 4


def _tokens() -> dict[str, Any]:
    operands = {"query": _small(5, 1, 8), "key": _small(5, 1, 8), "value": _small(5, 2, 6), "beta": _small(5, 2).abs()}
    return operands | {"g": -scales(5, 2), "scale": 0.5, "actual_seq_lengths": listed([2, 3])}


@samples("npu_recurrent_gated_delta_rule", "npu_recurrent_gated_delta_rule_functional")
def _recurrent() -> Calls:
    places = {"ssm_state_indices": listed([4, 0, 5, 1, 2]), "num_accepted_tokens": listed([1, 2])}
    yield call(**_tokens(), state=_small(6, 2, 6, 8), **places, gk=-scales(5, 2, 8))


@samples("npu_chunk_gated_delta_rule")
def _chunked() -> Calls:
    yield call(**_tokens(), initial_state=_small(2, 2, 6, 8))
