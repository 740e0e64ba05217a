"""Every rank draws all ranks' inputs from one seed, so each can work out the right answer alone."""

import functools
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from ranks import on_ranks, same

import torch_npu
from torch_npu.distributed import all_gather_into_tensor_uneven, reduce_scatter_tensor_uneven

OP = dist.ReduceOp
REDUCIBLE = [torch.int8, torch.int16, torch.int32, torch.int64, torch.float16, torch.bfloat16, torch.float32]
TRANSFER_ONLY = [torch.bool, torch.uint16, torch.uint32, torch.uint64, torch.float64, torch.float8_e4m3fn]
FOLDS = {OP.SUM: torch.add, OP.PRODUCT: torch.mul, OP.MIN: torch.minimum, OP.MAX: torch.maximum}


def empty(*shape, dtype=torch.float32):
    return torch.zeros(shape, dtype=dtype).npu()


@on_ranks(1, 3)
def test_reductions(rank, size):
    for dtype in REDUCIBLE:
        inputs = torch.randint(-4, 5, (size, size, 5)).to(dtype)
        for op, fold in FOLDS.items():
            expected = functools.reduce(fold, inputs)
            everywhere, at_root, part = inputs[rank].npu(), inputs[rank].npu(), empty(5, dtype=dtype)
            dist.all_reduce(everywhere, op)
            same(everywhere, expected)
            dist.reduce(at_root, size - 1, op)
            same(at_root, expected if rank == size - 1 else inputs[rank])
            dist.reduce_scatter(part, list(inputs[rank].npu()), op)
            same(part, expected[rank])
            dist.reduce_scatter_tensor(part.zero_(), inputs[rank].flatten().npu(), op)
            same(part, expected[rank])


@on_ranks(2)
def test_averages_factors_and_flags(rank, size):
    for op, expected in ((OP.AVG, 2.0), (torch_npu.distributed._make_hccl_premul_sum(0.25), 1.0)):
        total, part = torch.full((4,), 1.0 + 2 * rank).npu(), empty(2)
        dist.reduce_scatter_tensor(part, total, op)
        dist.all_reduce(total, op)
        same(total, torch.full((4,), expected))
        same(part, torch.full((2,), expected))
    flags = torch.tensor([True, rank == 0, False]).npu()
    dist.all_reduce(flags)
    same(flags, torch.tensor([True, True, False]))
    wraps = torch.tensor([200], dtype=torch.uint8).npu()
    dist.all_reduce(wraps)
    same(wraps, torch.tensor([144], dtype=torch.uint8))


@on_ranks(2, chip="950")
def test_the_950_reduces_64_bit_types(rank, size):
    largest = torch.tensor([[2**63 + 1], [5]][rank], dtype=torch.uint64).npu()
    dist.all_reduce(largest, OP.MAX)
    assert largest.tolist() == [2**63 + 1]
    fine = torch.tensor([1.0, 2.0**-40][rank], dtype=torch.float64).npu()
    dist.all_reduce(fine)
    assert fine.item() == 1 + 2.0**-40


@on_ranks(1, 3)
def test_transfers(rank, size):
    for dtype in [torch.int16, torch.bfloat16, *TRANSFER_ONLY]:
        inputs = torch.randint(0, 9, (size, size, 2)).to(dtype)
        ours, root = inputs[rank].npu(), size - 1

        def check(found, expected):
            same(found.view(torch.uint8), expected.contiguous().view(torch.uint8))

        dist.broadcast(copy := inputs[rank].npu(), root)
        check(copy, inputs[root])
        dist.all_gather(list(stack := empty(size, size, 2, dtype=dtype)), ours)
        check(stack, inputs)
        dist.all_gather_into_tensor(stack := empty(size * size, 2, dtype=dtype), ours)
        check(stack, inputs.flatten(0, 1))
        dist.scatter(row := empty(2, dtype=dtype), list(ours) if rank == root else None, root)
        check(row, inputs[root, rank])
        dist.all_to_all(list(column := empty(size, 2, dtype=dtype)), list(ours))
        check(column, inputs[:, rank])
        dist.all_to_all_single(ours, ours)
        check(ours, inputs[:, rank])


@on_ranks(3)
def test_uneven_forms(rank, size):
    rows, whole = [2, 0, 3], torch.arange(10.0).view(5, 2)
    ours = whole.split(rows)[rank]
    all_gather_into_tensor_uneven(gathered := empty(5, 2), ours.npu(), rows)
    same(gathered, whole)
    dist.all_gather(list(gathered.zero_().split(rows)), ours.npu())
    same(gathered, whole)
    work = reduce_scatter_tensor_uneven(part := empty(*ours.shape), (whole + rank).npu(), rows, OP.MAX, async_op=True)
    assert work.wait()
    same(part, ours + 2)
    dist.reduce_scatter(part, list(whole.npu().split(rows)))
    same(part, ours * 3)
    dist.all_to_all_single(received := empty(3 * rows[rank], 2), (whole + rank).npu(), [rows[rank]] * 3, rows)
    same(received, torch.cat([ours + sender for sender in range(3)]))


@on_ranks(2)
def test_async_coalesced_and_functional_forms(rank, size):
    ours = torch.tensor([1.0, 2.0]) * (rank + 1)
    work = dist.all_reduce(total := ours.npu(), async_op=True)
    assert work.wait() and work.is_completed()
    same(work.get_future().wait()[0], torch.tensor([3.0, 6.0]))
    same(total, torch.tensor([3.0, 6.0]))

    for device in (None, torch.device("npu", rank)):
        first, second = ours.npu(), -ours.npu()
        with dist._coalescing_manager(device=device, async_ops=True) as manager:
            dist.all_reduce(first)
            dist.all_reduce(second)
        manager.wait()
        same(torch.stack([first, second]), torch.tensor([[3.0, 6.0], [-3.0, -6.0]]))
    with dist._coalescing_manager():
        dist.all_gather_into_tensor(gathered := empty(4), ours.npu())
    same(gathered, torch.tensor([1.0, 2.0, 2.0, 4.0]))

    def everything(x):
        gathered = functional.all_gather_tensor(functional.all_reduce(x, "sum", dist.group.WORLD), 0, dist.group.WORLD)
        return functional.reduce_scatter_tensor(gathered, "avg", 0, dist.group.WORLD) + 1

    same(everything(ours.npu()), torch.tensor([4.0, 7.0]))
    same(torch.compile(everything, backend="aot_eager", fullgraph=True)(ours.npu()), torch.tensor([4.0, 7.0]))


@on_ranks(2)
def test_differentiable_forms(rank, size):
    from torch.distributed.nn import functional

    x = torch.ones(2, device="npu", requires_grad=True)
    gathered = functional._all_gather_base(empty(4), x)
    (gathered * torch.arange(4.0).npu()).sum().backward()
    same(x.grad, 2 * torch.arange(4.0).split(2)[rank])
    (torch.cat(functional.all_gather(x)) * torch.arange(4.0).npu()).sum().backward()
    same(x.grad, 4 * torch.arange(4.0).split(2)[rank])


@on_ranks(2)
def test_objects_and_gather(rank, size):
    dist.all_gather_object(everyone := [None, None], {"rank": rank})
    assert everyone == [{"rank": 0}, {"rank": 1}]
    dist.broadcast_object_list(news := ["x" * 50 * rank], 1)
    assert news == ["x" * 50]
    dist.scatter_object_list(mine := [None], ["zero", "one"] if rank == 0 else None)
    assert mine == [["zero"], ["one"]][rank]
    if rank == 0:
        with pytest.warns(UserWarning, match="Implemented with allgather instead"):
            dist.gather(torch.tensor([7]).npu(), list(both := empty(2, 1, dtype=torch.int64)))
        same(both, torch.tensor([[7], [8]]))
        dist.gather_object("zero", names := [None, None])
        assert names == ["zero", "one"]
        dist.send_object_list([{"a": 1}], 1)
    else:
        dist.gather(torch.tensor([8]).npu())
        dist.gather_object("one")
        dist.recv_object_list(letter := [None], 0)
        assert letter == [{"a": 1}]


@on_ranks(3)
def test_point_to_point(rank, size):
    after, before = (rank + 1) % size, (rank - 1) % size
    ours, theirs, own = torch.full((3,), rank, dtype=torch.int16).npu(), *empty(2, 3, dtype=torch.int16)
    calls = [(dist.irecv, theirs, before), (dist.isend, ours, after), (dist.isend, ours, rank), (dist.irecv, own, rank)]
    for work in dist.batch_isend_irecv([dist.P2POp(*call) for call in calls]):
        work.wait()
    assert (theirs.tolist(), own.tolist()) == ([before] * 3, [rank] * 3)

    if rank == 0:  # messages arrive in order, whatever their tags, and a send keeps the values that it was given
        works = [dist.isend(ours.add_(1), 2, tag=tag) for tag in (5, 4)]
        assert all(work.wait() for work in works)
        dist.send(ours.add_(1), 2)
    elif rank == 2:
        for expected, tag in ((1, 4), (2, 5)):
            assert dist.recv(theirs, 0, tag=tag) == 0
            assert theirs.tolist() == [expected] * 3
        dist.irecv(theirs, 0)
        torch.npu.synchronize()
        assert theirs.tolist() == [3] * 3


@on_ranks(4, backend="cpu:gloo,npu:hccl")
def test_subgroups_and_two_backends(rank, size):
    odd, even = dist.new_group([1, 3]), dist.new_group([0, 2])
    for device in ("npu", "cpu"):
        dist.all_reduce(total := torch.tensor([rank], device=device), group=odd if rank % 2 else even)
        assert total.item() == [2, 4][rank % 2]
        dist.broadcast(total, 3)
        assert total.item() == 4
    dist.barrier(device_ids=[rank])


@on_ranks(2, backend=None)
def test_hccl_is_the_default_and_groups_come_and_go(rank, size):
    assert dist.is_hccl_available() and dist.get_default_backend_for_device("npu") == "hccl"
    options = torch_npu._C._distributed_c10d.ProcessGroupHCCL.Options()
    options.hccl_config = {"group_name": "experts", "hccl_buffer_size": 200}
    named = dist.new_group(backend="hccl", pg_options=options)
    backend, world = (group._get_backend(torch.device("npu")) for group in (named, dist.group.WORLD))
    assert isinstance(world, torch_npu._C._distributed_c10d.ProcessGroupHCCL)
    assert (backend.rank(), backend.size(), backend.options.hccl_config["hccl_buffer_size"]) == (rank, 2, 200)
    assert backend.get_hccl_comm_name(rank, init_comm=False) == ""
    assert backend.get_hccl_comm_name(rank) == "experts" != world.get_hccl_comm_name(rank)

    total = torch.ones(1).npu()
    backend.allreduce([total]).wait()
    dist.reinit_process_group(named)
    dist.all_reduce(total, group=named)
    dist.destroy_process_group()
    dist.init_process_group(
        "hccl", f"file://{Path.cwd()}/second", world_size=size, rank=rank, device_id=torch.device("npu", rank)
    )
    dist.all_reduce(total, group=dist.new_group([0, 1]))
    assert (total.item(), dist.get_backend()) == (8, "hccl")
