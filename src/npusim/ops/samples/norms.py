"""Samples of the normalisations."""

import torch

from npusim.ops.samples import Calls, call, floats, listed, samples, scales

_F32 = torch.float32


@samples("npu_rms_norm", "npu_gemma_rms_norm")
def _rms_norm() -> Calls:
    yield call(floats(2, 3, 8), floats(8))
    yield call(floats(8, 4, dtype=_F32).t(), floats(4, 8, dtype=_F32), 1e-5)


@samples("npu_rms_norm_backward")
def _rms_norm_backward() -> Calls:
    yield call(floats(2, 3, 8), floats(2, 3, 8), floats(8), scales(2, 3, 1))


@samples("npu_add_rms_norm", "npu_add_rms_norm_cast", "npu_add_rms_norm_v2", "npu_add_rms_norm_v2_functional")
def _add_rms_norm() -> Calls:
    yield call(floats(2, 3, 8), floats(2, 3, 8), floats(8))


@samples("npu_layer_norm_eval")
def _layer_norm_eval() -> Calls:
    yield call(floats(2, 3, 8), [8])
    yield call(floats(2, 3, 8), [3, 8], floats(24), floats(3, 8))


@samples("npu_layernorm_grad")
def _layernorm_grad() -> Calls:
    yield call(floats(3, 8), floats(3, 8), [8], scales(3), scales(3), floats(8), floats(8))


@samples("npu_add_layer_norm", "npu_deep_norm")
def _add_layer_norm() -> Calls:
    yield call(floats(2, 3, 8), floats(2, 3, 8), floats(8), floats(8))
    yield call(floats(2, 3, 8), floats(2, 3, 8, dtype=_F32), floats(3, 8), floats(3, 8))


@samples("npu_add_layer_norm_backward")
def _add_layer_norm_backward() -> Calls:
    yield call(floats(3, 8), floats(3, 8), floats(3, 8), scales(3, 1), scales(3, 1), floats(8), floats(3, 8))
    yield call(None, floats(3, 8), floats(3, 8), scales(3, 1), scales(3, 1), floats(8), None)


@samples("npu_deep_norm_backward")
def _deep_norm_backward() -> Calls:
    yield call(floats(3, 8), floats(3, 8), floats(3, 8), floats(8), scales(3, 1), scales(3, 1))


@samples("npu_group_norm_silu")
def _group_norm_silu() -> Calls:
    yield call(floats(2, 6, 5), floats(6), floats(6), 3)
    yield call(floats(2, 6), None, None, 2)


@samples("npu_group_norm_swish")
def _group_norm_swish() -> Calls:
    yield call(floats(2, 6, 4, 5), 3, floats(6), floats(6), 1e-3, 2.0)


@samples("npu_group_norm_swish_grad")
def _group_norm_swish_grad() -> Calls:
    yield call(floats(2, 6, 5), floats(2, 6, 5), 3, floats(6), floats(6), scales(2, 3), scales(2, 3), [True] * 3)


@samples("batch_norm_reduce")
def _batch_norm_reduce() -> Calls:
    yield call(floats(2, 3, 4, 5), 1e-5)


@samples("batch_norm_gather_stats_update")
def _gather_stats_update() -> Calls:
    yield call(floats(2, 3, 4), scales(2, 3), scales(2, 3) + 8, scales(3), scales(3), 0.1, 1e-5, listed([8, 8]))
    yield call(floats(8, 3), scales(1, 3), scales(1, 3) + 8, None, None, 0.1, 1e-5, listed([8]))


@samples("npu_normalize_batch")
def _normalize_batch() -> Calls:
    for normalize_type in (0, 1):
        yield call(floats(2, 3, 6, dtype=_F32), listed([4, 6]), normalize_type)
