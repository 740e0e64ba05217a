"""Samples of filtering logits, choosing tokens and advancing a batch."""

import torch

from npusim.ops.samples import Calls, call, floats, integers, listed, samples, scales


@samples("npu_top_k_top_p")
def _filter() -> Calls:
    yield call(floats(2, 8), listed([0.5, 0.9], torch.float16), listed([3, 5]))
    yield call(floats(2, 8), None, listed([1, 8]))


@samples("npu_top_k_top_p_sample")
def _sample() -> Calls:
    filtered = floats(2, 8), listed([3, 0]), listed([0.5, 0.9], torch.float16)
    yield call(*filtered, scales(2, 8), is_need_logits=True, min_ps=listed([0.1, 0], torch.float16))
    yield call(*filtered, post_sample="multiNomial")


@samples("npu_sim_exponential_")
def _exponential() -> Calls:
    yield call(floats(2, 8), 2.0)


@samples("npu_advance_step_flashattn")
def _advance() -> Calls:
    def longs(*shape: int) -> torch.Tensor:
        return integers(*shape, low=1, high=3, dtype=torch.int64)

    yield call(longs(3), longs(2, 1), longs(3), longs(3), longs(3), longs(3, 2), 3, 2, 4)
    drafts = {"spec_token": longs(2, 1), "accepted_num": longs(2)}
    yield call(longs(4), longs(2, 2), longs(4), longs(4), longs(4), longs(2, 2), 2, 2, 4, **drafts)
