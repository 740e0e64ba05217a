"""Samples of the activations, gated units and softmaxes."""

import torch

from npusim.ops.samples import Calls, call, floats, listed, samples


@samples("npu_fast_gelu", "fast_gelu", "npu_silu", "npu_silu_", "npu_mish", "npu_attn_softmax_")
def _unary() -> Calls:
    yield call(floats(8, 3).t())


@samples("npu_fast_gelu_backward", "npu_mish_backward", "npu_gelu_backward")
def _unary_backward() -> Calls:
    yield call(floats(3, 8), floats(3, 8))


@samples("npu_silu_backward")
def _silu_backward() -> Calls:
    yield call(floats(3, 8), floats(3, 8), floats(3, 8))


@samples("npu_gelu", "npu_gelu_mul")
def _gelu() -> Calls:
    yield call(floats(3, 8))
    yield call(floats(8, dtype=torch.float32), approximate="tanh")


@samples("npu_swiglu", "npu_geglu")
def _gated() -> Calls:
    yield call(floats(3, 8))
    yield call(floats(2, 4, 3, dtype=torch.float32), 1)


@samples("npu_swiglu_backward")
def _swiglu_backward() -> Calls:
    yield call(floats(3, 4), floats(3, 8))
    yield call(floats(2, 3), floats(4, 3), 0)


@samples("npu_geglu_grad")
def _geglu_grad() -> Calls:
    yield call(floats(3, 4), floats(3, 8), floats(3, 4))
    yield call(floats(2, 3), floats(4, 3), floats(2, 3), 0, 0, True)


@samples("npu_clipped_swiglu")
def _clipped_swiglu() -> Calls:
    yield call(floats(5, 8), group_index=listed([1, 3], torch.int64))
    yield call(floats(2, 4, 3), dim=1, interleaved=False)


@samples("npu_scaled_masked_softmax")
def _scaled_masked_softmax() -> Calls:
    yield call(floats(2, 2, 32, 32), floats(2, 1, 32, 32) > 0, 0.5)


@samples("npu_scaled_masked_softmax_backward")
def _scaled_masked_softmax_backward() -> Calls:
    yield call(floats(2, 2, 32, 32), floats(2, 2, 32, 32), floats(2, 1, 32, 32) > 0, 0.5, False)


@samples("npu_masked_softmax_with_rel_pos_bias")
def _window_softmax() -> Calls:
    yield call(floats(4, 3, 5, 6), floats(2, 5, 6), floats(3, 5, 6), 0.5)
    yield call(floats(2, 2, 3, 5, 6), None, floats(1, 1, 3, 5, 6))


@samples("npu_attn_softmax_backward_")
def _attn_softmax_backward() -> Calls:
    yield call(floats(2, 3, 5), floats(2, 3, 8), floats(2, 5, 8))
