import os
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from ranks import on_ranks, refused, same

import torch_npu

OP = dist.ReduceOp


def ones(*shape, dtype=torch.float32):
    return torch.ones(shape, dtype=dtype).npu()


@on_ranks(2)
def test_chip_rules_from_both_sides(rank, size):
    torch.npu.config.allow_internal_format = True
    tiled = torch_npu.npu_format_cast(ones(32, 16), 29)

    def scatter(x):
        dist.reduce_scatter_tensor(x.new_empty(1), x)

    for rule, call, bad, good in [
        ("dtype", lambda x: dist.broadcast(x, 0), ones(2, dtype=torch.float8_e5m2fnuz), ones(2, dtype=torch.uint8)),
        ("reduce_dtype", dist.all_reduce, ones(2, dtype=torch.uint16), ones(2, dtype=torch.int16)),
        ("reduce_dtype", scatter, ones(2, dtype=torch.uint8), ones(2, dtype=torch.int8)),
        ("reduce_64_bit", dist.all_reduce, ones(2, dtype=torch.float64), ones(2, dtype=torch.int64)),
        ("reduce_op", lambda op: dist.all_reduce(ones(2, dtype=torch.int32), op), OP.BOR, OP.MAX),
        ("contiguous", dist.all_reduce, ones(2, 3).t(), ones(3, 2)),
        ("format_offset", dist.all_reduce, tiled[16:], tiled[:16]),
    ]:
        refused(rf"\[hccl\.{rule}\]", call, bad)
        call(good)

    os.environ["NPUSIM_RULES"] = "off"
    dist.all_reduce(strided := torch.tensor([[1 << rank, 4], [0, 8]]).npu().t(), OP.BOR)
    same(strided, torch.tensor([[3, 0], [4, 8]]))


@on_ranks(2)
def test_calls_without_a_meaning(rank, size):
    refused("No backend type associated with device type cpu", dist.all_reduce, torch.ones(1))
    refused("must be NPU and dense", dist.all_gather_into_tensor, torch.ones(2), ones(1))
    refused("3 != 2 \\* 1", dist.all_gather_into_tensor, ones(3), ones(1))
    refused("same type", dist.all_gather_into_tensor, ones(2).half(), ones(1))
    refused("1 tensors for 2 ranks", dist.all_gather, [ones(1)], ones(1))
    refused("does not divide equally", dist.all_to_all_single, ones(3), ones(3))
    refused("Split sizes", dist.all_to_all_single, ones(3), ones(3), [1, 1], [1, 2])
    refused("invalid root rank: 2", dist.broadcast, ones(1), group_src=2, error=ValueError)
    refused("does not support recv", dist.recv, ones(1))
    dist.barrier()


@on_ranks(2)
def test_ranks_that_disagree_are_told_both_sides(rank, size):
    refused(
        r"the collective: rank 0 calls all_reduce\(SUM\) of float32\[2\], and rank 1 calls barrier.*hccl\.mismatch",
        [lambda: dist.all_reduce(ones(2)), dist.barrier][rank],
    )
    refused(r"all_reduce\(SUM\).*all_reduce\(MAX\)", dist.all_reduce, ones(2), [OP.SUM, OP.MAX][rank])
    refused("broadcast from 0.*broadcast from 1", dist.broadcast, ones(2), rank)
    refused(
        r"the dtype: .*float32\[2\].*int32\[2\]", dist.all_reduce, ones(2, dtype=[torch.float32, torch.int32][rank])
    )
    refused(r"the size .*float32\[2\].*float32\[3\]", dist.all_reduce, ones(2 + rank))
    refused("the size", dist.all_to_all_single, ones(4), ones(4), [2, 2], [[2, 2], [1, 3]][rank])
    with pytest.warns(UserWarning, match=r"the shape: rank 0 .*\[2, 3\], and rank 1 .*\[3, 2\]"):
        dist.all_reduce(ones(2 + rank, 3 - rank))
    if rank == 0:
        dist.send(ones(100), 1)
    else:
        refused(r"rank 0 calls send of float32\[100\], and rank 1 calls recv of float32\[2\]", dist.recv, ones(2), 0)
    dist.all_reduce(total := ones(1))
    assert total.item() == 2


@on_ranks(3)
def test_a_rank_that_dies_fails_the_others_at_once(rank, size):
    dist.barrier()
    if rank == 1:
        os._exit(0)
    start = time.monotonic()
    refused("another rank has exited", dist.all_reduce, ones(2), error=dist.DistBackendError)
    assert time.monotonic() - start < 100  # the group's timeout is 120 s


@on_ranks(2)
def test_a_rank_that_never_joins_fails_the_others_at_the_timeout(rank, size):
    fresh, used, unsent = (dist.new_group(timeout=timedelta(seconds=seconds)) for seconds in (0.3, 60, 0.3))
    dist.barrier(used)
    used.set_timeout(timedelta(seconds=0.3))
    if rank == 0:
        for group in (fresh, used):
            refused("timeout of 0.3 s", dist.all_reduce, ones(2), group=group, error=dist.DistBackendError)
        refused("recv .* from rank 1 failed", dist.recv, ones(2), 1, unsent, error=dist.DistBackendError)
    dist.barrier()
