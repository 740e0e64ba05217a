"""What calls cost, against torch's own counter and against counts worked out from the shapes."""

import contextlib

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from ranks import hcom, on_ranks
from sample_calls import on_chip, valid_cases
from torch.utils.flop_counter import FlopCounterMode

import torch_npu
from npusim.device.dry_runs import DryRun
from npusim.hccl import dispatch, traffic
from npusim.ops import flops, samples
from npusim.ops.costs.calls import FORMULAS
from npusim.ops.gradients import call_operator


@contextlib.contextmanager
def metered():
    costs = []

    def listener(name, arguments, results, cost):
        costs.append(cost)

    flops.listen(listener)
    try:
        yield costs
    finally:
        flops.listen(listener, False)


def cost_of(function, *args, **kwargs):
    with metered() as costs:
        function(*args, **kwargs)
    (cost,) = costs
    return cost


def half(*shape):
    return torch.randn(*shape, dtype=torch.float16, device="npu")


@pytest.mark.parametrize("without_values", [False, True])
def test_a_training_step_has_the_operations_that_torch_counts(without_values):
    def step(device):
        layers = torch.nn.Conv2d(3, 4, 3), torch.nn.ConvTranspose2d(4, 6, 2, stride=2), torch.nn.Linear(12, 5)
        result = torch.nn.Sequential(*layers).to(device)(torch.ones(2, 3, 8, 8, device=device))
        (result @ result.mT).sum().backward()

    with FlopCounterMode(display=False) as reference:
        step("cpu")
    with metered() as costs, DryRun() if without_values else contextlib.nullcontext():
        step("npu")
    assert sum(cost.operations for cost in costs) == reference.get_total_flops()


def test_each_operand_moves_once():
    matrix, row, rows = half(100, 64), half(64), torch.tensor([3, 5], device="npu")
    assert cost_of(torch.add, matrix, row.expand(100, 64)).memory_bytes == 2 * (6400 + 64 + 6400)
    assert cost_of(matrix.mul_, 2).memory_bytes == 2 * 2 * 6400
    assert cost_of(matrix.zero_).memory_bytes == 2 * 6400
    assert cost_of(torch.index_select, matrix, 0, rows).memory_bytes == 16 + 2 * 2 * 128
    assert cost_of(torch.mm, matrix, matrix.T) == (2 * 100 * 64 * 100, torch.float16, 2 * 22800, 0, None)
    assert cost_of(matrix.cpu).host_bytes == 2 * 6400
    with metered() as costs:
        matrix.view(64, 100).t()[1:].detach(), torch.empty_like(matrix)
    assert not costs


def test_attention_counts_only_the_scores_that_its_mode_shows():
    query, mask = half(2, 4, 32, 16).requires_grad_(), torch.ones(2048, 2048, device="npu").triu(1).bool()
    attend, lower = torch_npu.npu_fusion_attention, 32 * 33 // 2
    assert cost_of(attend, query, query, query, 4, "BNSD").operations == 2 * 2 * 8 * 32 * 32 * 16
    for causal in (
        lambda: attend(query, query, query, 4, "BNSD", atten_mask=mask, sparse_mode=3)[0],
        lambda: F.scaled_dot_product_attention(query, query, query, is_causal=True),
    ):
        with metered() as costs:
            causal().sum().backward()
        assert [cost.operations for cost in costs if cost.operations] == [n * 2 * 8 * lower * 16 for n in (2, 5)]
    packed, ends = half(30, 4, 16), {"actual_seq_qlen": [10, 30], "actual_seq_kvlen": [10, 30]}
    assert cost_of(attend, packed, packed, packed, 4, "TND", **ends).operations == 2 * 2 * 4 * (100 + 400) * 16


def test_decoding_reads_only_its_part_of_the_cache():
    query, cache, out = half(2, 4, 64), half(50, 128, 4, 64), half(2, 4, 64)
    table, lengths = torch.tensor([[0], [1]], dtype=torch.int32, device="npu"), torch.tensor([7, 13], dtype=torch.int32)
    cost = cost_of(torch_npu._npu_paged_attention, query, cache, cache, 4, 4, 1.0, table, lengths, out)
    assert cost.operations == 2 * 2 * 20 * 4 * 64
    assert cost.memory_bytes == query.nbytes + out.nbytes + table.nbytes + 2 * 20 * cache[0, 0].nbytes


@pytest.mark.filterwarnings("ignore")
def test_every_formula_counts_its_operators_first_sample():
    sources = {name: each[0] for name, each in samples.load().items() if name.partition(".")[0] in FORMULAS}
    custom = {name for name in FORMULAS if name.startswith(("npu::", "atb::"))}  # a loaded adapter may add its own
    assert {name.partition(".")[0] for name in sources} == custom
    for name, source in sources.items():
        if not source.ranks:
            with on_chip(source.chip):
                arguments = valid_cases(source)[0].arguments()
                with metered() as costs:
                    call_operator(source.operator, arguments)
            assert costs[-1].operations > 0, name


@on_ranks(2)
def test_traffic(rank, size):
    moved = []
    dispatch.observers.append(lambda name, arguments, work, sees_wait: moved.append(traffic.of_call(name, arguments)))
    part, whole = torch.ones(100, device="npu"), torch.ones(200, device="npu")
    dist.all_reduce(whole)
    dist.all_gather_into_tensor(whole, part)
    dist.reduce_scatter_tensor(part, whole)
    dist.all_to_all_single(whole, whole.clone())
    dist.broadcast(whole, 0)
    dist.recv(part, 0) if rank else dist.send(part, 1)
    dist.barrier()
    assert [each.size for each in moved] == [800, 400, 400, 400, 800, 400, 0]
    assert {(each.rank, tuple(each.ranks)) for each in moved} == {(rank, (0, 1))}
    left, right, group = half(8, 256), half(256, 16), hcom()
    fused = cost_of(torch_npu.npu_all_gather_base_mm, left, right, group, size)
    assert (fused.operations, fused.traffic.size) == (2 * 16 * 256 * 16, left.nbytes)
