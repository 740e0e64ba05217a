"""Samples of BERT's attention."""

import torch
from torch import Tensor

from npusim.ops.samples import Calls, call, floats, integers, samples

_SIZES = 16, 16, 32, 16  # heads, their size, and the lengths of the source and the target


def _several(count: int, *shape: int) -> list[Tensor]:
    return [floats(*shape) / 8 for _ in range(count)]


def _bits() -> Tensor:
    return integers(1024, high=256, dtype=torch.uint8)


@samples("npu_fused_attention_score", "npu_fused_attention_score_fwd")
def _score() -> Calls:
    yield call(floats(2, 3, 4, 8), *_several(2, 2, 3, 5, 8), floats(2, 1, 4, 5), 0.3, 0.5)


@samples("npu_fused_attention_score_backward", "npu_fused_attention_score_grad")
def _score_backward() -> Calls:
    layers, mask = (floats(2, 3, 4, 8), *_several(2, 2, 3, 5, 8)), integers(120, high=2, dtype=torch.uint8)
    yield call(floats(8, 24), floats(2, 3, 4, 5), *layers, mask, 0.3, 0.5)


@samples("npu_fused_attention_layernorm_qkv_fwd")
def _projections() -> Calls:
    yield call(floats(6, 8), *_several(3, 8, 8), *_several(5, 8), 3, 2)


@samples("npu_fused_attention_qkv_grad")
def _projections_backward() -> Calls:
    yield call(*_several(3, 6, 8), *_several(3, 8, 8), *_several(2, 6, 8))


@samples("npu_multi_head_attention")
def _multi_head() -> Calls:
    for biases, mask in ((_several(4, 256), _bits()), ([None] * 4, None)):
        operands = floats(16, 256), *_several(2, 32, 256), *_several(3, 256, 256), floats(1, 1, 16, 32)
        yield call(*operands, *_several(1, 256, 256), *biases, mask, *_SIZES, 0.5, mask is None)


@samples("npu_multi_head_attention_backward")
def _multi_head_backward() -> Calls:
    operands = floats(16, 256), *_several(2, 32, 256), *_several(4, 256, 256), *_several(4, 256)
    saved = floats(1, 16, 16, 16), *_several(2, 1, 16, 32, 16), *_several(2, 1, 16, 16, 32), floats(16, 256)
    yield call(*operands, *saved, floats(16, 256), _bits(), *_SIZES, 0.5, False)
