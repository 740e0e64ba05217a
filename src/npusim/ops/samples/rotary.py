"""Samples of the rotary embeddings."""

import torch

from npusim.ops.samples import Calls, call, floats, integers, samples


def _tables(*shape: int) -> tuple[torch.Tensor, torch.Tensor]:
    return floats(*shape), floats(*shape)


@samples("npu_rotary_mul")
def _rotary_mul() -> Calls:
    yield call(floats(2, 3, 2, 8), *_tables(1, 3, 1, 8))
    yield call(floats(3, 2, 8), *_tables(3, 1, 8), "interleave")
    yield call(floats(3, 2, 8), *_tables(3, 1, 8), rotate=floats(8, 8))


@samples("npu_rotary_mul_backward", chip="950")
def _rotary_mul_backward() -> Calls:
    for mode in ("half", "quarter", "interleave-half"):
        yield call(floats(2, 3, 2, 8), floats(2, 3, 2, 8), *_tables(1, 3, 1, 8), mode)


@samples("npu_apply_rotary_pos_emb")
def _apply_rotary_pos_emb() -> Calls:
    yield call(floats(2, 3, 4, 64), floats(2, 3, 2, 64), *_tables(2, 3, 1, 64))
    yield call(floats(3, 4, 128), floats(3, 2, 128), *_tables(3, 1, 64), "TND")


@samples("npu_interleave_rope")
def _interleave_rope() -> Calls:
    yield call(floats(2, 4, 3, 64), *_tables(2, 1, 3, 64))


@samples("npu_mrope")
def _mrope() -> Calls:
    heads = floats(5, 128), floats(5, 64), floats(9, 64), 64
    yield call(integers(5, high=9), *heads, rotary_mode="interleave")
    for cache_mode in ("default", "interleave"):
        yield call(integers(3, 5, high=9), *heads, mrope_section=[8, 12, 12], cache_mode=cache_mode)


@samples("atb::_npu_rotary_embedding")
def _rotary_embedding() -> Calls:
    yield call(integers(5, high=9), floats(5, 32), floats(5, 16), 16, floats(9, 16), True)
    yield call(integers(5, high=9), floats(5, 2, 16), floats(5, 1, 16), 16, floats(9, 8), False)
