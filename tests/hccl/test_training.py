"""Each way of spreading a model over ranks must reach the weights that one CPU process reaches."""

import copy

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as checkpoint
from ranks import on_ranks
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.distributed.checkpoint import state_dict as states
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, FullyShardedDataParallel, MixedPrecisionPolicy, fully_shard
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

CLOSE = {"check_device": False, "rtol": 1e-4, "atol": 1e-5}


class Problem:
    """A model, three batches, and the weights that training on whole batches gives."""

    def __init__(self, middle=None):
        self.start = nn.Sequential(nn.Linear(6, 16), middle or nn.GELU(), nn.Linear(16, 5), nn.LayerNorm(5))
        self.batches = [(torch.randn(8, 6), torch.randn(8, 5)) for _ in range(3)]
        reference = copy.deepcopy(self.start)
        self.train(reference, device="cpu")
        self.expected = reference.state_dict()

    def model(self):
        return copy.deepcopy(self.start).npu()

    def train(self, model, part=0, parts=1, device="npu", steps=slice(None), optimizer=None):
        optimizer = optimizer or sgd(model)
        for batch in self.batches[steps]:
            x, y = (tensor.chunk(parts)[part].to(device) for tensor in batch)
            nn.functional.mse_loss(model(x).float(), y).backward()
            optimizer.step()
            optimizer.zero_grad()

    def check(self, model, **tolerances):
        found = states.get_model_state_dict(model, options=states.StateDictOptions(full_state_dict=True))
        torch.testing.assert_close(found, self.expected, **CLOSE | tolerances)
        assert (self.expected["2.weight"] - self.start[2].weight).abs().max() > 0.05


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, foreach=False)


def sharded(model, **options):
    fully_shard(model[0], **options)
    return fully_shard(model, **options)


def split_in_columns_and_rows(model, mesh):
    return parallelize_module(model, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})


@on_ranks(2, 4)
def test_ddp(rank, size):
    problem = Problem()
    for options in ({}, {"find_unused_parameters": True}, {"static_graph": True, "gradient_as_bucket_view": True}):
        model = problem.model()
        if rank:
            nn.init.zeros_(model[0].weight)  # DDP starts every rank from the first one's weights
        model = DistributedDataParallel(model, device_ids=[rank], **options)
        problem.train(model, rank, size)
        problem.check(model)
    in_python, built_in = (DistributedDataParallel(problem.model()) for _ in range(2))
    in_python.register_comm_hook(None, fp16_compress_hook)
    built_in._register_builtin_comm_hook(dist.BuiltinCommHookType.FP16_COMPRESS)
    for model in (in_python, built_in):
        problem.train(model, rank, size)
        problem.check(model, atol=1e-3)


def test_data_parallel_in_one_process():
    problem = Problem()
    model = nn.DataParallel(problem.model(), device_ids=[0, 1, 2])
    problem.train(model)
    problem.check(model.module)
    assert model(problem.batches[0][0]).device == torch.device("npu", 0)


def test_copies_between_cards():
    comm, whole = torch.nn.parallel.comm, torch.arange(10.0).view(2, 5)
    parts = comm.scatter(whole, [2, 1], chunk_sizes=[1, 4], dim=1)
    assert [(part.get_device(), part.shape[1]) for part in parts] == [(2, 1), (1, 4)]
    assert torch.equal(comm.gather(parts, 1, "cpu"), whole)
    comm.scatter(-whole, dim=1, out=parts)
    assert torch.equal(comm.gather(parts, 1, out=torch.empty(2, 5, device="npu:3")).cpu(), -whole)
    copies = comm.broadcast(whole, [0, 3])
    comm.broadcast(whole + 1, out=copies)
    assert torch.equal(comm.reduce_add(copies, 3).cpu(), 2 * whole + 2)
    with pytest.raises(RuntimeError, match="1 chunk_sizes for 2 devices"):
        comm.scatter(whole, [0, 1], chunk_sizes=[2])


@on_ranks(2)
def test_sync_batch_norm(rank, size):
    problem = Problem(nn.BatchNorm1d(16))
    model = DistributedDataParallel(nn.SyncBatchNorm.convert_sync_batchnorm(problem.model()))
    problem.train(model, rank, size)
    problem.check(model)


@on_ranks(2)
def test_fsdp1(rank, size):
    problem = Problem()
    for use_orig_params in (False, True):
        model = FullyShardedDataParallel(problem.model(), use_orig_params=use_orig_params)
        problem.train(model, rank, size)
        problem.check(model)

    scaler, optimizer = ShardedGradScaler(init_scale=4), sgd(model)
    scaler.scale(model(torch.ones(1, 6).npu()).square().sum() * [1, torch.inf][rank]).backward()
    scaler.step(optimizer)
    scaler.update()
    assert scaler.get_scale() == 2  # one rank's overflow skips the step on all
    problem.check(model)


@on_ranks(2, 4, backend="cpu:gloo,npu:hccl")
def test_fsdp2(rank, size):
    problem = Problem()
    for options in ({}, {"offload_policy": CPUOffloadPolicy()}):
        model = sharded(problem.model(), **options)
        problem.train(model, rank, size)
        problem.check(model)

    (x, _), halves = problem.batches[0], MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    model, alone = sharded(problem.model(), mp_policy=halves), problem.model().bfloat16()
    model(x.chunk(size)[rank].npu())[:, 0].sum().backward()
    shares = [torch.autograd.grad(alone(part.npu().bfloat16())[:, 0].sum(), alone[0].weight) for part in x.chunk(size)]
    expected = torch.stack([share for (share,) in shares]).float().mean(0)
    torch.testing.assert_close(model[0].weight.grad.full_tensor(), expected)


@on_ranks(2, 4)
def test_tensor_parallel(rank, size):
    problem, mesh = Problem(), init_device_mesh("npu", (size,))
    model = split_in_columns_and_rows(problem.model(), mesh)
    assert model[0].weight.to_local().shape == (16 // size, 6)
    problem.train(model)
    problem.check(model)

    whole = torch.randn(5, 8)
    moved = distribute_tensor(whole, mesh, [Shard(0)]).redistribute(mesh, [Shard(1)])
    torch.testing.assert_close(moved.to_local().cpu(), whole.chunk(size, 1)[rank])
    torch.testing.assert_close(moved.redistribute(mesh, [Replicate()]).to_local().cpu(), whole)


@on_ranks(2)
def test_random_dtensors_differ_among_shards_and_agree_among_replicas(rank, size):
    mesh = init_device_mesh("npu", (size,))
    for placement, equal in ((Shard(0), False), (Replicate(), True)):
        ours = distribute_tensor(torch.empty(4, 4), mesh, [placement]).normal_().to_local()
        dist.all_gather(both := [torch.empty_like(ours) for _ in range(size)], ours)
        assert torch.equal(*both) == equal


@on_ranks(4)
def test_a_checkpoint_moves_training_to_another_layout(rank, size):
    problem = Problem()
    mesh = init_device_mesh("npu", (2, 2), mesh_dim_names=("data", "tensor"))
    first = sharded(split_in_columns_and_rows(problem.model(), mesh["tensor"]), mesh=mesh["data"])
    problem.train(first, rank // 2, 2, steps=slice(2), optimizer=(optimizer := sgd(first)))
    checkpoint.save(dict(enumerate(states.get_state_dict(first, optimizer))), checkpoint_id="saved")

    second = sharded(problem.model(), mesh=mesh)  # replicas of two shards
    state = dict(enumerate(states.get_state_dict(second, optimizer := sgd(second))))
    checkpoint.load(state, checkpoint_id="saved")
    states.set_state_dict(second, optimizer, model_state_dict=state[0], optim_state_dict=state[1])
    problem.train(second, rank, size, steps=slice(2, None), optimizer=optimizer)
    problem.check(second)


@on_ranks(2)
def test_pipeline(rank, size):
    from torch.distributed.pipelining import ScheduleGPipe, SplitPoint

    from torch_npu.distributed.pipelining import pipeline

    class Chain(nn.Sequential):
        def forward(self, x):  # on any device, torch 2.9 cuts a module only if `forward` is the user's own
            for layer in self:
                x = layer(x)
            return x

    problem = Problem()
    pipe = pipeline(Chain(*problem.model()), (torch.ones(4, 6).npu(),), split_spec={"2": SplitPoint.BEGINNING})
    part, stage = pipe.get_stage_module(rank), pipe.build_stage(rank, torch.device("npu", rank))
    schedule = ScheduleGPipe(stage, 2, nn.functional.mse_loss)
    optimizer = sgd(part)
    for x, y in problem.batches:
        schedule.step(*[x.npu()][rank:], target=y.npu() if rank else None)
        optimizer.step()
        optimizer.zero_grad()
    found = part.state_dict()
    torch.testing.assert_close(dict(found), {name: problem.expected[name] for name in found}, **CLOSE)
