"""A dispatch, experts that multiply by their own number, and a combine must equal the same layer in one process."""

import pytest
import torch
import torch.distributed as dist
from ranks import hcom, on_ranks, refused, run_fused
from torch.testing import assert_close

from npusim.device.dry_runs import DryRun

DISPATCH, COMBINE = "npu_moe_distribute_dispatch", "npu_moe_distribute_combine"


class Batch:
    """Every rank's tokens, choices and weights."""

    def __init__(self, size, experts, hidden=1024, tokens=5, k=2, dtype=torch.float16):
        self.x = torch.randint(-8, 9, (size, tokens, hidden)).to(dtype)
        self.ids = torch.rand(size, tokens, experts).argsort(-1)[..., :k].int()
        self.weights = torch.randint(1, 5, (size, tokens, k)) / 4

    def received(self, experts, values=None, active=True):
        """The rows that reach each of these experts, in order."""
        values = self.x if values is None else values
        return [values[((self.ids == expert) & active).any(-1)] for expert in experts]

    def mixed(self, rank, active=True):
        """The layer's result if expert e multiplies by e + 1."""
        return self.x[rank] * ((self.ids + 1) * self.weights * active)[rank].sum(-1, keepdim=True)


def run_experts(rows, counts, first):
    factors = torch.arange(first + 1, first + 1 + len(counts)).repeat_interleave(counts)
    rows[: len(factors)] *= factors[:, None]
    rows[len(factors) :] = torch.nan  # nothing may read these
    return rows


@on_ranks(2, 4)
def test_dispatch_and_combine(rank, size):
    batch, group = Batch(size, 3 * size, hidden=32), (hcom(), size, rank, 3 * size)
    local, x, ids = range(3 * rank, 3 * rank + 3), batch.x[rank], batch.ids[rank]
    expected = batch.received(local)
    for version in ("", "_v2"):
        results = run_fused(DISPATCH + version, x, ids, *group, expert_scales=batch.weights[rank])
        rows, _, index, counts, ends, _, weights = results
        assert rows.shape == (5 * size * 2, 32) and len(index) == (len(rows) * 128 if version else 10)
        assert counts.tolist() == [len(part) for part in expected]
        assert torch.equal(rows[: counts.sum()], torch.cat(expected))
        assert torch.equal(weights[: counts.sum()], torch.cat([batch.weights[batch.ids == expert] for expert in local]))
        from_senders = torch.stack([(batch.ids == expert).sum((1, 2)) for expert in local])
        assert ends.tolist() == from_senders.flatten().cumsum(0).tolist()
        flat = ids.flatten().tolist()
        assert index[:10].tolist() == [flat[:place].count(expert) for place, expert in enumerate(flat)]
        rows = run_experts(rows, counts, local[0])
        found = run_fused(COMBINE + version, rows, ids, index, ends, batch.weights[rank], *group)
        assert torch.equal(found, batch.mixed(rank).half())

    intact, error = torch.zeros(4 + 2 * size, dtype=torch.int32), NotImplementedError
    assert torch.equal(run_fused(DISPATCH + "_v2", x, ids, *group, elastic_info=intact)[3], counts)
    refused("lost ranks", run_fused, DISPATCH + "_v2", x, ids, *group, elastic_info=intact + 1, error=error)

    totals = run_fused(DISPATCH, x, ids, *group, expert_token_nums_type=0)[3]
    assert torch.equal(totals, counts.cumsum(0))
    assert torch.equal(run_fused("_npu_distribute_barrier", x, hcom(), size), x)


@on_ranks(2, chip="950")
def test_quantised_dispatch(rank, size):
    batch, group, local = Batch(size, 4), (hcom(), size, rank, 4), (2 * rank, 2 * rank + 1)
    x, ids, smoothing = batch.x[rank], batch.ids[rank], torch.rand(4, 1024) + 0.5
    exact = torch.cat([rows * smoothing[expert] for rows, expert in zip(batch.received(local), local)])
    plain, count = torch.cat(batch.received(local)).float(), len(exact)

    def run(values=x, **options):
        return [part[:count] for part in run_fused(DISPATCH + "_v2", values, ids, *group, **options)[:2]]

    codes, scales = run(quant_mode=2, scales=smoothing)
    assert_close(scales, exact.abs().amax(1) / 127)
    assert torch.equal(codes, (exact / scales[:, None]).round().char())
    assert torch.equal(run(quant_mode=1, scales=smoothing)[0], exact.round().char())
    codes, scales = run(quant_mode=3, y_dtype=torch.float8_e4m3fn)
    assert_close(scales, plain.view(count, 8, 128).abs().amax(2) / 448)
    assert torch.equal(codes.float(), (plain / scales.repeat_interleave(128, 1)).to(torch.float8_e4m3fn).float())
    codes, scales = run(quant_mode=4, y_dtype=torch.float8_e4m3fn)
    assert scales.dtype == torch.float8_e8m0fnu
    assert torch.equal(codes.float() * scales.float().repeat_interleave(32, 1), plain)

    marks = torch.rand(size, 5, 3)
    codes, scales = run(x.to(torch.float8_e4m3fn), scales=marks[rank])
    assert torch.equal(codes.float(), plain) and torch.equal(scales, torch.cat(batch.received(local, marks)))


@on_ranks(4, chip="910_93")
def test_shared_and_special_experts_under_a_mask(rank, size):
    """Ranks 0 and 1 hold a shared expert. Experts 0 to 3 are routed, 4 gives zero, 5 copies, and 6 is constant."""
    batch, group = Batch(size, 7, k=3, dtype=torch.bfloat16), (hcom(), size, rank, 4)
    x, ids, weights = batch.x[rank], batch.ids[rank], batch.weights[rank]
    active = torch.rand(size, 5, 3) > 0.3
    active[:, 1] = False
    layout = {"x_active_mask": active[rank], "shared_expert_rank_num": 2}
    layout |= {"zero_expert_num": 1, "copy_expert_num": 1, "const_expert_num": 1}
    rows, _, index, counts, ends, _, _ = run_fused(DISPATCH + "_v2", x, ids, *group, **layout)
    if rank < 2:
        expected, first = batch.x[rank::2][active[rank::2].any(-1)], 7
    else:
        expected, first = torch.cat(batch.received([2 * rank - 4, 2 * rank - 3], active=active)), 2 * rank - 4
    assert torch.equal(rows[: counts.sum()], expected)

    alpha_1, alpha_2, v = torch.randint(-2, 3, (3, 1, 1024)).bfloat16()
    extra = torch.ones_like(x)
    layout |= {"ori_x": x, "const_expert_alpha_1": alpha_1, "const_expert_alpha_2": alpha_2, "const_expert_v": v}
    outputs = torch.stack([x, 2 * x, 3 * x, 4 * x, 0 * x, x, alpha_1 * x + alpha_2 * v], 1).float()
    chosen = outputs[torch.arange(5)[:, None], ids] * (weights * active[rank])[..., None]
    total = (chosen.sum(1) + 8 * x + extra) * active[rank].any(1, keepdim=True)
    routes = (run_experts(rows, counts, first), ids, index, ends, weights)
    assert torch.equal(run_fused(COMBINE + "_v2", *routes, *group, shared_expert_x=extra, **layout), total.bfloat16())

    residual, gamma = torch.randn(5, 1, 1024).bfloat16(), torch.rand(1024).bfloat16()
    results = run_fused(COMBINE + "_add_rms_norm", *routes, residual, gamma, *group, shared_expert_x=extra, **layout)
    total = total[:, None] + residual
    rstd = (total.square().mean(-1, keepdim=True) + 1e-6).rsqrt()
    assert_close(results, ((total * rstd * gamma).bfloat16(), rstd, total.bfloat16()))


@on_ranks(2, chip="910_93")
def test_uneven_batches_and_int8_traffic(rank, size):
    batch, group, tokens = Batch(size, 2, k=1), (hcom(), size, rank, 2), [5, 2][rank]
    x, ids, weights = (part[rank, :tokens] for part in (torch.randn(2, 5, 1024).half(), batch.ids, batch.weights))
    refused("global_bs=10.*global_bs=4", run_fused, DISPATCH + "_v2", x, ids, *group)
    rows, _, index, _, ends, _, _ = run_fused(DISPATCH + "_v2", x, ids, *group, global_bs=10)
    found = run_fused(COMBINE + "_v2", rows, ids, index, ends, weights, *group, global_bs=10, comm_quant_mode=2)
    runs = x.float().view(tokens, -1, 8)
    steps = runs.abs().amax(-1, keepdim=True) / 127
    assert_close(found, (((runs / steps).round() * steps.half()).half().flatten(1) * weights).half())


@on_ranks(4, chip="910_93")
def test_a_tensor_parallel_pair_shares_its_rows(rank, size):
    columns, pairs = [dist.new_group([0, 2]), dist.new_group([1, 3])], [dist.new_group([0, 1]), dist.new_group([2, 3])]
    (expert, half), batch = divmod(rank, 2), Batch(size, 2, k=1)
    group, x, ids = (hcom(columns[half]), 2, expert, 2), batch.x[rank], batch.ids[rank]
    pair = {"group_tp": hcom(pairs[expert]), "tp_world_size": 2, "tp_rank_id": half}
    rows, _, index, counts, ends, totals, _ = run_fused(DISPATCH, x, ids, *group, **pair)
    parts = [batch.x[side::2][batch.ids[side::2, :, 0] == expert] for side in (0, 1)]
    assert totals.tolist() == [len(part) for part in parts]
    assert torch.equal(rows[: counts.sum()], torch.cat([parts[half], parts[1 - half]]))
    rows = run_experts(rows, counts, expert) * [0.25, 0.75][half]
    found = run_fused(COMBINE, rows, ids, index, ends, batch.weights[rank], *group, tp_send_counts=totals, **pair)
    assert torch.equal(found, batch.mixed(rank).half())


@on_ranks(2)
def test_refusals(rank, size):
    batch, group = Batch(size, 4, hidden=64), (hcom(), size, rank, 4)
    x, ids = batch.x[rank], batch.ids[rank]

    def run(x=x, ids=ids, group=group, **options):
        return run_fused(DISPATCH + "_v2", x, ids, *group, **options)

    refused(r"moe_distribute\.hidden_size_910b", run, x[:, :40])
    refused(r"moe_distribute\.tokens", run, x.repeat(103, 1), ids.repeat(103, 1))
    refused(r"moe_distribute\.fullmesh_tokens", run, x.repeat(52, 1), ids.repeat(52, 1), comm_alg="fullmesh")
    run(x.repeat(52, 1), ids.repeat(52, 1), comm_alg="hierarchy")
    refused(r"moe_distribute\.experts", run, group=(*group[:3], 2048))
    refused(r"moe_distribute\.expert_kinds", run, shared_expert_rank_num=1)
    refused(r"moe_distribute\.mask_order", run, x_active_mask=torch.tensor([True, False, True, False, False]))
    run(x_active_mask=torch.tensor([True, True, False, False, False]))
    refused(r"dispatch_v2\.quant_mode", run, quant_mode=1, scales=torch.ones(4, 64))
    refused(r"dispatch_v2\.float32", run, x.float())
    refused(r"moe_distribute\.index_dtype", run, ids=ids.long())
    refused(r"moe_distribute\.index_dtype", run, x_active_mask=torch.ones(5))
    refused("x_dtype must name", run, x_dtype=torch.int8)
    run(x_dtype=torch.float16)
    with pytest.warns(UserWarning, match="group_tp has no effect"):
        run(group_tp=hcom())
    with DryRun():
        refused(r"moe_distribute\.hidden_size_910b", run, x[:, :40])
        refused("this process is rank", run, group=(hcom(), size, 1 - rank, 4))
        refused("ep_world_size is given as 4", run, group=(hcom(), 4, rank, 4))
    refused(r"expert_ids must lie in \[0, 4\)", run, ids=ids + 3)
    refused("a multiple of the 2 ranks", run, group=(*group[:3], 5))
    refused("this process is rank", run, group=(hcom(), size, 1 - rank, 4))
    refused("'performance_info'", run, performance_info=torch.zeros(2).long(), error=NotImplementedError)

    rows, _, index, _, ends, _, _ = run()
    refused("does not fit expert_ids", run_fused, COMBINE, rows, ids, index + 9, ends, batch.weights[0], *group)
    with pytest.warns(UserWarning, match="ori_x has no effect"):
        run_fused(COMBINE + "_v2", rows, ids, index, ends, batch.weights[0], *group, ori_x=x)
    refused("ep_send_counts do not fit", run_fused, COMBINE, rows, ids, index, ends * rank, batch.weights[0], *group)
    refused("running totals", run_fused, COMBINE, rows, ids, index, ends + 99, batch.weights[0], *group)


@on_ranks(2, chip="950")
def test_setup_and_teardown(rank, size):
    batch, group, local = Batch(size, 4), (hcom(), size, rank, 4), (2 * rank, 2 * rank + 1)
    x, ids, active = batch.x[rank], batch.ids[rank], torch.arange(5) < 4
    expected = batch.received(local, active=active[:, None])

    def dispatch(quant_mode=0, **options):
        y, index, commands = run_fused(DISPATCH + "_setup", x, ids, *group, quant_mode=quant_mode, **options)
        return y, index, *run_fused(DISPATCH + "_teardown", x, y, ids, commands, *group, quant_mode=quant_mode)

    y, index, rows, _, origins, counts = dispatch(x_active_mask=active, comm_type=2)
    assert (y.shape, rows.shape, origins.shape) == ((15, 1024), (20, 1024), (20 * 128,))
    assert counts.tolist() == [len(part) for part in expected]
    assert torch.equal(rows[: counts.sum()], torch.cat(expected))
    rows = run_experts(rows, counts, local[0])
    room, commands = run_fused(COMBINE + "_setup", rows, ids, origins, *group)
    assert (room.shape, commands.shape) == ((20, 1536), (22 * 16,))
    given = rows, room, ids, index, batch.weights[rank]
    found = run_fused(COMBINE + "_teardown", *given, commands, *group, x_active_mask=active, shared_expert_x=x)
    assert torch.equal(found, (batch.mixed(rank, active[:, None]) + x * active[:, None]).half())
    refused("the operator before this one", run_fused, COMBINE + "_teardown", *given, commands + 9, *group)

    for mode, dtype in ((2, torch.int8), (3, torch.float8_e5m2), (4, torch.float8_e4m3fn)):
        y, _, *staged, _, _ = dispatch(mode, y_dtype=dtype)
        assert (y.shape, y.dtype) == ((15, 1536), dtype)
        for ours, whole in zip(staged, run_fused(DISPATCH + "_v2", x, ids, *group, quant_mode=mode, y_dtype=dtype)):
            assert ours.dtype == whole.dtype and torch.equal(ours.view(torch.uint8), whole.view(torch.uint8))
