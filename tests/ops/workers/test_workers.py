import ctypes

import pytest
import torch
from torch.testing import assert_close

import torch_npu
from npusim.ops.workers.context import NO_EXPERT, Context

SESSIONS, BATCHES, TOKENS, SELECTED, HIDDEN = 2, 3, 2, 2, 256
SIZES = SESSIONS, BATCHES, TOKENS, SELECTED, 4, 512, 512


class ExpertWorker:
    def __init__(self):
        self.window = torch.zeros(512 + SESSIONS * BATCHES * TOKENS * SELECTED * 512, dtype=torch.int8).npu()
        self.holder = torch_npu._afd.create_schedule_context_holder(0, *SIZES, self.window.data_ptr(), len(self.window))
        self.context = self.holder.get_schedule_context_tensor()
        self.records = self.window[512:].view(SESSIONS, BATCHES, TOKENS, SELECTED, 512).random_(0, 64)
        self.descriptors = self.window[:144].view(torch.int32).view(SESSIONS, BATCHES, 6)

    def arrive(self, session, batch, experts):
        self.descriptors[session, batch] = torch.tensor([1, 7, *experts]).npu()

    def batch(self, hidden=HIDDEN, **options):
        return torch_npu.npu_ffn_worker_batching(self.context, 4, [SESSIONS, TOKENS, SELECTED, hidden], **options)


def test_the_context_has_upstreams_layout():
    offsets = [getattr(Context, name).offset for name in ("run_flag", "micro_batch_id", "polling_index", "out_num")]
    assert (ctypes.sizeof(Context), offsets) == (1024, [128, 288, 416, 576])


@pytest.mark.parametrize("scheduled_apart", [False, True])
def test_batching_sorts_tokens_by_expert(scheduled_apart):
    worker = ExpertWorker()
    worker.arrive(0, 0, [3, 1, 1, NO_EXPERT])
    worker.arrive(1, 0, [NO_EXPERT, 3, NO_EXPERT, 1])
    if scheduled_apart:
        torch_npu.ffn_worker_scheduler_(worker.context, sync_group_size=2)
    y, groups, *origins, scales, total = worker.batch(508, token_dtype=2, need_schedule=int(not scheduled_apart))
    origins = torch.stack(origins)[:, :5]
    assert origins.T.tolist() == [[0, 0, 0, 1], [0, 0, 1, 0], [1, 0, 1, 1], [0, 0, 0, 0], [1, 0, 0, 1]]
    assert (groups.tolist(), total.tolist()) == ([[1, 3], [3, 2], [0, 0], [0, 0]], [5])
    assert torch.equal(torch.cat([y, scales[:, None].view(torch.int8)], 1)[:5], worker.records[tuple(origins)])
    assert worker.descriptors[0, 0].tolist() == [0, 7, *[NO_EXPERT] * 4]
    assert "polling_index=1" in worker.holder.get_schedule_context_info()


def test_separate_groups_take_whichever_micro_batch_has_arrived():
    worker = ExpertWorker()
    worker.arrive(1, 2, [0, 1, 2, 3])
    with pytest.raises(RuntimeError, match="micro-batch 0 of every session has not arrived"):
        torch_npu.ffn_worker_scheduler_(worker.context, sync_group_size=2)
    worker.context = torch_npu.ffn_worker_scheduler(worker.context)
    assert "out_num=0" in worker.holder.get_schedule_context_info()
    assert torch.equal(worker.batch()[0][:4], worker.records[1, 2].view(torch.float16).flatten(0, 1))


def test_a_stopped_worker_waits_for_nothing():
    worker = ExpertWorker()
    worker.holder.stop_schedule()
    assert torch.equal(torch_npu.ffn_worker_scheduler(worker.context), worker.context)


def test_a_freed_window_is_refused():
    worker = ExpertWorker()
    del worker.window, worker.records, worker.descriptors
    with pytest.raises(RuntimeError, match="in no npu tensor"):
        worker.batch()


def test_an_attention_worker_combines_the_next_micro_batch():
    window = torch.ones(512 + BATCHES * TOKENS * SELECTED * 512, dtype=torch.int8).npu()
    holder = torch_npu._afd.create_schedule_context_holder(1, *SIZES, 0, 0, window.data_ptr(), len(window))
    context, flags = holder.get_schedule_context_tensor(), window[:16].view(torch.int32)
    answers = window[512:].view(torch.bfloat16).view(BATCHES, TOKENS, SELECTED, HIDDEN).normal_()
    with pytest.raises(RuntimeError, match="has not arrived"):
        torch_npu.attention_worker_scheduler(context)
    flags.fill_(1)
    torch_npu.attention_worker_scheduler_(context)
    scales, layer = torch.rand(TOKENS, 1).npu(), torch.tensor([4]).int().npu()
    y, layer = torch_npu.npu_attention_worker_combine(context, scales, layer, HIDDEN, token_dtype=1)
    assert_close(y, (answers[0, :, 0] * scales + answers[0, :, 1]).bfloat16())
    assert layer.item() == 5 and not flags.any()


def test_a_capture_leaves_the_window_alone_until_it_is_replayed():
    worker, graph = ExpertWorker(), torch.npu.NPUGraph()
    with torch.npu.graph(graph):
        torch_npu.ffn_worker_scheduler_(worker.context)
        total = worker.batch()[-1]
    worker.arrive(1, 2, [0, 1, NO_EXPERT, 3])
    graph.replay()
    assert total.item() == 3
