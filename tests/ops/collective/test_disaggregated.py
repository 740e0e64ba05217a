"""Ranks 0 and 1 hold experts and ranks 2 and 3 attention. A round trip must equal the same layer in one process."""

import os
from datetime import timedelta

import torch
import torch.distributed as dist
from ranks import hcom, on_ranks, refused
from torch.testing import assert_close

import torch_npu
from torch_npu._afd import create_schedule_context_holder

TOKENS, SELECTED, HIDDEN = 3, 3, 1024
SLOTS = TOKENS * SELECTED
# Three routed experts and a shared one. The second is on both ranks, and the sessions share its copies out.
TABLE = torch.tensor([[[1, 0, 0, 0, 0], [2, 0, 1, 1, 0], [1, 1, 1, 0, 0], [1, 1, 2, 0, 0]]], dtype=torch.int32)
HELD = [[0, 1], [1, 2, 3]]


def open_window(group, peers, size=1 << 16):
    backend = group._get_backend(torch.device("npu"))
    backend._window_register_and_exchange(size, peers)
    return backend._get_window_mem()


def to_experts(x, ids, session, table=TABLE, sessions=2, width=HIDDEN, group=None, **options):
    numbers = [torch.tensor([number], dtype=torch.int32).npu() for number in (session, 0, 0)]
    shapes = [sessions, 1, 2 + SLOTS], [sessions, 1, TOKENS, SELECTED, width], [1, TOKENS, SELECTED]
    where = hcom(group), dist.get_world_size()
    torch_npu.npu_attention_to_ffn(x[None].npu(), *numbers, ids[None].npu(), table.npu(), *where, *shapes, 3, **options)


@on_ranks(4, chip="910_93")
def test_a_round_trip(rank, size):
    x, weights = torch.randint(-8, 9, (2, 2, TOKENS, HIDDEN)).half(), torch.randint(1, 5, (TOKENS, 2)) / 4
    ids, is_expert = torch.rand(2, 2, TOKENS, 3).argsort(-1)[..., :2].int(), rank < 2
    window = open_window(dist.group.WORLD, [2, 3] if is_expert else [0, 1])
    side = "ffn" if is_expert else "attention"
    place = {f"{side}_window": window.data_ptr(), f"{side}_window_size": len(window)}
    holder = create_schedule_context_holder(int(not is_expert), 2, 1, TOKENS, SELECTED, 3, 2048, 2048, **place)
    context = holder.get_schedule_context_tensor()
    dist.barrier()

    for step in range(2):
        if is_expert:
            torch_npu.ffn_worker_scheduler_(context, sync_group_size=2)
            rows, runs, *origins, _, count = torch_npu.npu_ffn_worker_batching(
                context, 3, [2, TOKENS, SELECTED, HIDDEN]
            )
            factors = torch.tensor([HELD[rank][number] + 1 for number, run in runs.tolist() for _ in range(run)])
            rows[: len(factors)] *= factors[:, None].npu()
            shapes, homes = ([1, TOKENS, SELECTED], [1, TOKENS, SELECTED, HIDDEN]), torch.tensor([2, 3]).int().npu()
            torch_npu.npu_ffn_to_attention(rows, *origins, count, hcom(), size, *shapes, attn_rank_table=homes)
        else:
            ours, chosen, active = x[step, rank - 2], ids[step, rank - 2], TOKENS - step
            to_experts(ours, chosen, rank - 2, active_mask=(torch.arange(TOKENS) < active)[None].npu())
            torch_npu.attention_worker_scheduler_(context)
            layer = torch.zeros(1, dtype=torch.int32).npu()
            found, _ = torch_npu.npu_attention_worker_combine(context, weights.npu(), layer, HIDDEN)
            expected = ours * (((chosen + 1) * weights).sum(1, keepdim=True) + 4)
            assert torch.equal(found[:active].cpu(), expected[:active].half())
    dist.barrier()


@on_ranks(2, chip="910_93")
def test_quantised_tokens_and_refusals(rank, size):
    x, smoothing = torch.randn(TOKENS, HIDDEN).half(), torch.rand(1, 4, HIDDEN) + 0.5
    ids, table = torch.tensor([[0, 1], [2, 0], [1, 2]]).int(), torch.tensor([[[1, 0, 7 + e] for e in range(4)]]).int()
    group = dist.new_group()

    def send(table=table, width=HIDDEN + 128, **options):
        to_experts(x, ids, 0, table, 1, width, group, **options)

    refused("must be registered", send)
    window = open_window(group, [1 - rank], 12_000)
    refused("registered repeatedly", open_window, group, [1 - rank])
    if rank == 1:
        refused("window has 12000 bytes", send)
        refused("a token takes 1028 elements", send, width=HIDDEN, quant_mode=2)
        refused("names rank 1", send, table + torch.tensor([0, 1, 0]).int())
        send(quant_mode=2, scales=smoothing.npu())
        group._get_backend(torch.device("npu")).communicator.window.timeout = timedelta(seconds=0.1)
        refused("were not taken", send, quant_mode=2, error=dist.DistBackendError)
    dist.barrier()
    if rank == 0:
        chosen = torch.cat((ids, torch.full((TOKENS, 1), 3)), 1)
        assert window[: 4 * (2 + SLOTS)].view(torch.int32).tolist() == [1, 0, *(chosen.flatten() + 7).tolist()]
        records = window[512 : 512 + SLOTS * (HIDDEN + 128)].view(TOKENS, SELECTED, -1).cpu()
        exact, scales = x[:, None] * smoothing[0, chosen], records[..., HIDDEN : HIDDEN + 4].view(torch.float32)
        assert_close(scales, exact.abs().amax(-1, keepdim=True) / 127)
        assert torch.equal(records[..., :HIDDEN], (exact / scales).round().char())
        dist.destroy_process_group(group)
    else:
        group._get_backend(torch.device("npu")).communicator.window.timeout = timedelta(seconds=200)
        refused("window was closed", send, quant_mode=2, error=dist.DistBackendError)
    dist.barrier()


@on_ranks(2, chip="910_93")
def test_a_mask_with_a_gap(rank, size):
    window, mask = open_window(dist.group.WORLD, [1 - rank]), torch.tensor([[True, False, True]]).npu()
    ids, table = torch.tensor([[0, 1], [2, 0], [1, 2]]).int(), torch.tensor([[[1, 0, 7 + e] for e in range(4)]]).int()
    if rank == 1:
        sent = torch.ones(TOKENS, HIDDEN).half(), ids, 0, table, 1
        refused(r"npu_attention_to_ffn\.mask_order", to_experts, *sent, active_mask=mask)
        os.environ["NPUSIM_RULES"] = "off"
        to_experts(*sent, active_mask=mask)
    dist.barrier()
    expected = [[1, 0, 7, 8, 10, 0, 0, 0, 8, 9, 10], [0, 0, 0, 1, 1, 1, 0, 0, 0, 0, 0]]
    assert window[: 4 * (2 + SLOTS)].view(torch.int32).tolist() == expected[rank]
