import os
import subprocess
import sys
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from ranks import LOOPBACK, on_ranks, refused, same
from support import printed

import torch_npu
from npusim.rules import rule as rules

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


@on_ranks(2)
def test_an_error_that_nobody_waited_for_surfaces_once_at_the_next_synchronisation(rank, size):
    if rank == 1:
        dist.recv(ones(2), 0)
        os._exit(0)
    dist.send(ones(2), 1)
    refused("another rank has exited", dist.recv, ones(2), 1, error=dist.DistBackendError)
    torch.npu.synchronize()
    for synchronize in (torch.npu.synchronize, torch.accelerator.synchronize):
        dist.isend(ones(2), 1)
        refused(r"send of float32\[2\] to rank 1 failed", synchronize, error=dist.DistBackendError)
        synchronize()
    for waiter in (torch.npu.current_stream(), torch.npu.current_stream().record_event()):
        (work,) = dist.batch_isend_irecv([dist.P2POp(dist.irecv, ones(2), 1)])
        while not work.is_completed():
            time.sleep(0.01)
        refused("recv .* from rank 1 failed", waiter.synchronize, error=dist.DistBackendError)
    (both,) = dist.batch_isend_irecv([dist.P2POp(call, ones(2), 1) for call in (dist.isend, dist.irecv)])
    for wait in (both.wait, dist.isend(ones(2), 1).get_future().wait):
        refused("another rank has exited", wait, error=dist.DistBackendError)
    torch.npu.synchronize()


@on_ranks(2)
def test_a_mismatch_that_nobody_waited_for_breaks_its_rule_at_a_barrier(rank, size):
    work = dist.irecv(ones(2), 0) if rank else dist.isend(ones(3), 1)
    while not work.is_completed():
        time.sleep(0.01)
    refused(r"disagree on a message.*\[hccl\.mismatch\]", dist.barrier) if rank else dist.barrier()


UNWAITED = """
import atexit, datetime, multiprocessing, torch, torch_npu, torch.distributed as dist
from npusim.hccl import work

def rank(*calls):
    work._EXIT_GRACE_SECONDS = 1 if len(calls) == 1 else 60
    dist.init_process_group("hccl", store=dist.HashStore(), rank=0, world_size=1)
    hccl = dist.group.WORLD._get_backend(torch.device("npu"))
    for call, size in calls:
        hccl.batch_isend_irecv([call], [torch.ones(size, device="npu")], [0])

for calls in [("isend", 2), ("irecv", 2)], [("isend", 2), ("irecv", 3)], [("irecv", 2)]:
    child = multiprocessing.get_context("fork").Process(target=rank, args=calls)
    child.start(), child.join()
    print(child.exitcode)
atexit.register(print, "cleaned up")
rank(("isend", 2), ("irecv", 4))
"""


def test_an_error_that_nobody_waited_for_fails_the_process_at_exit():
    command = [sys.executable, "-c", UNWAITED]
    done = subprocess.run(command, env=os.environ | LOOPBACK, capture_output=True, text=True, timeout=600)
    assert (done.returncode, printed(done)) == (1, "0\n1\n1\ncleaned up\n"), done.stderr
    for text in ("recv of float32[3]", "had not made the matching call", "recv of float32[4]"):
        assert done.stderr.count(text) == 1


@on_ranks(2)
def test_gather_follows_the_switch_for_compatible_implementations(rank, size):
    def broken_rules():
        found = []
        rules.sink = lambda rule, message, subject: found.append(rule.id)
        dist.gather(ones(1), [ones(1), ones(1)] if rank == 0 else None)
        return found

    warned = broken_rules()
    assert rank or warned == ["hccl.gather"]
    os.environ["TORCH_NPU_USE_COMPATIBLE_IMPL"] = "1"
    assert broken_rules() == []
    torch.npu.use_compatible_impl(False)
    assert broken_rules() == warned
    del os.environ["TORCH_NPU_USE_COMPATIBLE_IMPL"]
    torch.npu.use_compatible_impl(True)
    assert broken_rules() == []
