"""Every rank draws all ranks' inputs, and checks its own results against float64 arithmetic on the whole."""

import pytest
import torch
from ranks import hcom, on_ranks, refused, run_fused
from torch.testing import assert_close

import torch_npu

K = 256
E4M3, E8M0 = torch.float8_e4m3fn, torch_npu.float8_e8m0fnu


def small(*shape, dtype=torch.float16):
    """Values whose products and sums are exact in every dtype here."""
    return torch.randint(-1, 2, shape).to(dtype)


def powers(*shape):
    return 2.0 ** torch.randint(-2, 2, shape)


def mx_scales(*shape):
    """Codes for `[..., pairs, 2]`, and the factor of each of the `64 * pairs` values."""
    codes = torch.randint(126, 129, (*shape, 2), dtype=torch.uint8)
    return codes, (2.0 ** (codes.double() - 127)).flatten(-2).repeat_interleave(32, -1)


def exactly(found, expected, dtype):
    assert_close(found, expected.to(dtype), rtol=0, atol=0)


@on_ranks(2)
def test_mm_all_reduce(rank, size):
    def run(x1, x2, **options):
        return run_fused("npu_mm_all_reduce_base", x1[rank], x2[rank], hcom(), **options)

    x1, x2, bias, x3 = small(size, 2, 3, 64), small(size, 64, 8), small(size, 8), small(size, 2, 3, 8)
    sums = x1.double() @ x2.double()[:, None]
    exactly(run(x1, x2, bias=bias[rank], x3=x3[rank]), (sums + bias[:, None, None] + x3).sum(0), torch.float16)

    scale, offset = powers(2, 8).half(), small(2, 8)
    weight = (x2 + offset.repeat_interleave(32, 0)) * scale.repeat_interleave(32, 0)
    found = run(x1, x2.char(), antiquant_scale=scale, antiquant_offset=offset, antiquant_group_size=32, bias=bias[rank])
    exactly(found, (x1.double() @ weight.double()[:, None] + bias[:, None, None]).sum(0), torch.float16)

    by_column, by_row = powers(8), powers(6)
    options = {"dequant_scale": by_column.bfloat16(), "pertoken_scale": by_row, "bias": bias[rank].int()}
    shares = (sums + bias[:, None, None]) * by_column * by_row.view(2, 3, 1)
    exactly(run(x1.char(), x2.char(), **options), shares.sum(0), torch.bfloat16)

    first, second = torch.full((8,), 0.5), torch.full((8,), 4.0)
    found = run(
        x1.char(), x2.char(), comm_quant_scale_1=first.bfloat16(), comm_quant_scale_2=second.bfloat16(), **options
    )
    total = (shares / first).round().clamp(-128, 127).sum(0)
    exactly(found, (total * first / second).round() * second, torch.bfloat16)

    refused(r"npu_mm_all_reduce_base\.dtype", run, x1.float(), x2.float())
    refused(r"npu_mm_all_reduce_base\.result_dtype", run, x1, x2, x3=x3[rank].float())
    refused("group_sizes has no use when x1 is", run, x1, x2, group_sizes=[1, 1, 32])
    with pytest.warns(UserWarning, match="y_dtype has no effect"):
        assert run(x1, x2, y_dtype=torch.float32).dtype == torch.float16
    refused("K-axis .* 64 and 63", run, x1, x2[:, 1:])
    refused("reduce_op must be one of 'sum'", run, x1, x2, reduce_op="max")
    refused("antiquant_scale must be given", run, x1, x2.char())
    refused("No HCCL communicator is called 'x'", run_fused, "npu_mm_all_reduce_base", x1[0], x2[0], "x")


@on_ranks(2, 4)
def test_gather_and_scatter_products(rank, size):
    x1, x2 = small(size, 4, K), small(size, K, 6)
    rows, by_row, by_column = x1.flatten(0, 1), powers(size, 4, 1), powers(size, 1, 6)
    scales = {"x1_scale": by_row[rank], "x2_scale": by_column[rank], "comm_mode": "aiv"}

    product, gathered = run_fused("npu_all_gather_base_mm", x1[rank], x2[rank], hcom(), size)
    exactly(product, rows.double() @ x2[rank].double(), torch.float16)
    exactly(gathered, rows, torch.float16)
    arguments = (x1[rank].char(), x2[rank].char(), hcom(), size)
    product, gathered = run_fused("npu_all_gather_base_mm", *arguments, gather_output=False, **scales)
    exactly(product, rows.double() @ x2[rank].double() * by_row.flatten(0, 1) * by_column[rank], torch.bfloat16)
    assert gathered.shape == (0,)
    with pytest.warns(UserWarning, match="output_dtype has no effect"):
        run_fused("npu_all_gather_base_mm", x1[rank], x2[rank], hcom(), size, output_dtype=torch.bfloat16)

    shares = x1.double() @ x2.double()
    found = run_fused("npu_mm_reduce_scatter_base", x1[rank], x2[rank], hcom(), size)
    exactly(found, shares.sum(0).chunk(size)[rank], torch.float16)
    found = run_fused("npu_mm_reduce_scatter_base", *arguments, output_dtype=torch.float16, **scales)
    exactly(found, (shares * by_row * by_column).sum(0).chunk(size)[rank], torch.float16)


@on_ranks(2)
def test_limits_of_gather_and_scatter_products(rank, size):
    for name in ("npu_all_gather_base_mm", "npu_mm_reduce_scatter_base"):
        x1, x2 = small(4, K), small(K, 6)
        refused(r"sequence_mm\.depth", run_fused, name, x1[:, 1:], x2[1:], hcom(), size)
        refused(r"sequence_mm\.dtype", run_fused, name, x1.float(), x2.float(), hcom(), size)
        refused(r"sequence_mm\.world_size_910b", run_fused, name, x1, x2, hcom(), 16)
        refused("given as 4, but .* has 2 ranks", run_fused, name, x1, x2, hcom(), 4)
        refused(r"sequence_mm\.comm_mode", run_fused, name, x1.char(), x2.char(), hcom(), size, x2_scale=powers(1, 6))
    run_fused(name, x1, x2, hcom(), size, bias=torch.zeros(6).half())
    with pytest.warns(UserWarning, match=r"sequence_mm\.bias"):
        run_fused(name, x1, x2, hcom(), size, bias=torch.ones(6).half())
    refused("divisible by world_size 2, but is 3", run_fused, name, x1[1:], x2, hcom(), size)
    refused(
        "rank 0 calls npu_all_gather_base_mm.*rank 1", run_fused, "npu_all_gather_base_mm", x1[rank:], x2, hcom(), 2
    )


@on_ranks(2, chip="950")
def test_float8_products(rank, size):
    x1, x2, bias = small(size, 4, K, dtype=E4M3), small(size, K, 6, dtype=E4M3), small(6, dtype=torch.float32)
    arguments, own = (x1[rank], x2[rank], hcom(), size), x2[rank].double()
    one = {"x1_scale": torch.tensor([0.5]), "x2_scale": torch.tensor([0.25]), "bias": bias, "y_dtype": torch.float32}
    product, gathered, amax = run_fused("npu_all_gather_quant_mm", *arguments, **one)
    exactly(product, (x1.double().flatten(0, 1) @ own + bias) / 8, torch.float32)
    assert amax is None and torch.equal(gathered.float(), x1.float().flatten(0, 1))

    (left_codes, left), (right_codes, right) = mx_scales(size, 4, K // 64), mx_scales(size, 6, K // 64)
    left, right = x1.double() * left, x2.double() * right.mT
    mx = {"x1_scale": left_codes[rank], "x2_scale": right_codes[rank].transpose(0, 1), "y_dtype": torch.float32}
    mx |= {"x1_scale_dtype": E8M0, "x2_scale_dtype": E8M0, "group_sizes": [1, 1, 32]}
    exactly(run_fused("npu_all_gather_quant_mm", *arguments, **mx)[0], left.flatten(0, 1) @ right[rank], torch.float32)
    found = run_fused("npu_quant_mm_reduce_scatter", *arguments, **mx)[0]
    exactly(found, (left @ right).sum(0).chunk(size)[rank], torch.float32)
    found = run_fused("npu_quant_matmul_all_to_all", *arguments, x1_quant_mode=6, x2_quant_mode=6, **mx)
    exactly(found, (left @ right).flatten(0, 1).chunk(size, 1)[rank], torch.float32)

    blocks = powers(size, 1, 2), powers(size, 2, 1)
    scaled = x1.double() * blocks[0].repeat_interleave(128, 2) @ (x2.double() * blocks[1].repeat_interleave(128, 1))
    options = {"pertoken_scale": blocks[0][rank], "dequant_scale": blocks[1][rank], "group_sizes": [128] * 3}
    found = run_fused("npu_mm_all_reduce_base", *arguments[:3], y_dtype=torch.float32, **options)
    exactly(found, scaled.sum(0), torch.float32)

    refused("y_dtype should be provided", run_fused, "npu_all_gather_quant_mm", *arguments)
    halves = (x1[0].half(), x2[0].half(), hcom(), size)
    run_fused("npu_all_gather_quant_mm", *halves, y_dtype=torch.float16)
    refused(r"sequence_mm\.y_dtype", run_fused, "npu_all_gather_quant_mm", *halves, y_dtype=torch.bfloat16)
    bare = mx | {"x1_scale_dtype": None, "x2_scale_dtype": None}
    refused(r"quant_matmul\.mx_scale_dtype", run_fused, "npu_all_gather_quant_mm", *arguments, **bare)
    refused("the same as input dtype", run_fused, "npu_all_gather_quant_mm", *halves, y_dtype=torch.bfloat16)
    refused("'amax_output'", run_fused, "npu_all_gather_quant_mm", *halves, amax_output=True, error=NotImplementedError)


@on_ranks(2, chip="950")
def test_all_to_all_products(rank, size):
    x1, tall, wide, bias = small(size, 4, 64), small(size * 64, 6), small(64, 6), small(6)
    traded = torch.cat(list(x1), 1).chunk(size)[rank]
    product, seen = run_fused("npu_all_to_all_matmul", x1[rank], tall, hcom(), size, bias, [-2, -1])
    exactly(seen, traded, torch.float16)
    exactly(product, traded.double() @ tall.double() + bias, torch.float16)
    assert run_fused("npu_all_to_all_matmul", x1[rank], tall, hcom(), size, all2all_out_flag=False)[1] is None
    sums = x1.double().flatten(0, 1) @ wide.double() + bias
    found = run_fused("npu_matmul_all_to_all", x1[rank], wide, hcom(), size, bias)
    exactly(found, sums.chunk(size, 1)[rank], torch.float16)

    by_row, by_column = powers(size, 4), powers(6)
    arguments = (x1[rank].to(E4M3), wide.to(E4M3), hcom(), size, bias.float(), by_row[rank], by_column)
    expected = (sums * by_row.view(-1, 1) * by_column).chunk(size, 1)[rank]
    exactly(run_fused("npu_quant_matmul_all_to_all", *arguments), expected, torch.float32)

    smoothing = powers(size * 64)
    arguments = (x1[rank], tall.to(E4M3), hcom(), size)
    options = {"x1_scale": smoothing, "x2_scale": by_column, "x1_quant_dtype": E4M3}
    product, seen = run_fused("npu_all_to_all_quant_matmul", *arguments, **options)
    exactly(seen, traded, torch.float16)
    assert_close(product, traded * smoothing @ tall.float() * by_column)  # powers of two survive the quantiser

    (left_codes, left), (right_codes, right) = mx_scales(size, 4, 1), mx_scales(6, size)
    mx = {"x1_scale": left_codes[rank], "x2_scale": right_codes.transpose(0, 1), "x1_quant_mode": 6, "x2_quant_mode": 6}
    mx |= {"x1_scale_dtype": E8M0, "x2_scale_dtype": E8M0}
    product, _ = run_fused("npu_all_to_all_quant_matmul", x1[rank].to(E4M3), *arguments[1:], **mx)
    exactly(product, torch.cat(list(x1 * left), 1).chunk(size)[rank] @ (tall * right.T), torch.float32)

    mx["x1_quant_dtype"] = torch.float8_e5m2
    refused("x1_quant_dtype has no use", run_fused, "npu_all_to_all_quant_matmul", x1[0].to(E4M3), *arguments[1:], **mx)
    refused("first-axis should be divisible", run_fused, "npu_all_to_all_matmul", x1[0, 1:], tall, hcom(), size)
    refused("second-axis should be divisible", run_fused, "npu_matmul_all_to_all", x1[0], wide[:, 1:], hcom(), size)
    refused(r"all_to_all_mm\.world_size", run_fused, "npu_matmul_all_to_all", x1[0], wide, hcom(), 3)


@on_ranks(2, chip="950")
def test_grouped_products(rank, size):
    experts = 3
    counts = torch.tensor([[[2, 0, 1], [1, 3, 2]], [[1, 2, 0], [0, 1, 4]]])  # [sender, receiver, expert]
    tokens = [small(int(sent.sum()), 64) for sent in counts]
    owners = [torch.arange(size * experts).repeat_interleave(sent.flatten()) for sent in counts]
    weights, shared = small(size * experts, 64, 64), {"mm_x": small(5, 64), "mm_weight": small(7, 64)}
    mine, sent, received = (
        weights.chunk(size)[rank],
        counts[rank].flatten().tolist(),
        counts[:, rank].flatten().tolist(),
    )
    local = range(rank * experts, (rank + 1) * experts)

    def arrived(parts):
        return torch.cat([rows[owner == expert] for expert in local for rows, owner in zip(parts, owners)])

    def times_experts(rows, owner, stack=weights):
        return torch.einsum("tk,tkn->tn", rows.double(), stack[owner].double())

    there, back = (hcom(), size, sent, received), (hcom(), size, received, sent)
    options = {"trans_mm_weight": True, "permute_out_flag": True, **shared}
    product, extra, seen = run_fused("npu_alltoallv_gmm", tokens[rank], mine, *there, **options)
    exactly(seen, arrived(tokens), torch.float16)
    exactly(product, times_experts(seen, arrived(owners)), torch.float16)
    exactly(extra, shared["mm_x"].double() @ shared["mm_weight"].double().T, torch.float16)
    returned, extra = run_fused("npu_gmm_alltoallv", seen, mine.mT.contiguous(), *back, trans_gmm_weight=True)
    exactly(returned, times_experts(tokens[rank], owners[rank]), torch.float16)
    assert extra is None

    scales, (weight_codes, factors) = [mx_scales(len(rows), 1) for rows in tokens], mx_scales(size * experts, 64, 1)
    scaled = [rows * factor for rows, (_, factor) in zip(tokens, scales)]
    stack, weight_codes = weights * factors.mT, weight_codes.chunk(size)[rank].transpose(1, 2)
    mx = {"gmm_x_quant_mode": 6, "gmm_weight_quant_mode": 6, "gmm_x_scale_dtype": E8M0, "gmm_weight_scale_dtype": E8M0}
    arguments = (tokens[rank].to(E4M3), mine.to(E4M3), scales[rank][0], weight_codes)
    product = run_fused("npu_alltoallv_quant_gmm", *arguments, *there, torch.float16, **mx)[0]
    exactly(product, times_experts(arrived(scaled), arrived(owners), stack), torch.float16)

    def hifloat8(values):
        return torch_npu.npu_dtype_cast(values.npu(), torch_npu.hifloat8)

    halving = torch.tensor([0.5])
    options = {
        "mm_x": hifloat8(shared["mm_x"]),
        "mm_weight": hifloat8(shared["mm_weight"].T),
        "mm_y_dtype": torch.float16,
    }
    options |= {"mm_x_scale": halving, "mm_weight_scale": halving}
    for name in ("gmm_x", "gmm_weight", "mm_x", "mm_weight"):
        options |= {f"{name}_quant_mode": 1, f"{name}_dtype": torch_npu.hifloat8}
    arguments = (hifloat8(seen), hifloat8(mine), halving, halving, *back, torch.float16)
    quarter, extra = run_fused("npu_quant_gmm_alltoallv", *arguments, **options)
    exactly(quarter, returned / 4, torch.float16)
    exactly(extra, shared["mm_x"].double() @ shared["mm_weight"].double().T / 4, torch.float16)

    refused("gmm_x_quant_mode must be provided", run_fused, "npu_quant_gmm_alltoallv", *arguments)
    refused("send_counts must sum to", run_fused, "npu_alltoallv_gmm", tokens[rank][1:], mine, *there)
    refused("must hold 2 x 2 counts", run_fused, "npu_alltoallv_gmm", tokens[rank], mine[1:], *there)
    refused("sends itself", run_fused, "npu_alltoallv_gmm", tokens[rank], mine, hcom(), size, sent, received[::-1])
    received[(1 - rank) * experts] += 1
    refused("the size .* for expert 0", run_fused, "npu_alltoallv_gmm", tokens[rank], mine, *there)


@pytest.mark.parametrize(
    ("chip", "name", "rule"),
    [
        ("910_93", "npu_mm_all_reduce_base", "npu_mm_all_reduce_base.chip"),
        ("910B", "npu_alltoallv_gmm", "npu_alltoallv_gmm.chip"),
        ("910_93", "npu_alltoallv_gmm", "alltoallv_gmm.world_size_910_93"),
    ],
)
def test_chips_refuse_before_looking_for_the_group(use_chip, chip, name, rule):
    use_chip(chip)
    more = (small(1, 4, 4), "none", 2, [1, 1], [1, 1]) if "gmm" in name else (small(4, 4), "none")
    refused(rule, run_fused, name, small(2, 4), *more)
