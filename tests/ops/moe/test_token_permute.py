import pytest
import torch
from formulas import assert_near, call, check_gradients, half, ints, refused
from quant_formulas import same
from support import assert_same_gradients, run_op, to_npu

import torch_npu

EXPERTS = ints([2, 0], [0, 3], [2, 3], [0, 2])
TOKENS = [0, 1, 3, 0, 2, 3, 1, 2]
SLOTS = ints(3, 0, 1, 6, 4, 7, 2, 5)
MAP = torch.zeros(4, 4, dtype=torch.bool).scatter(1, EXPERTS.long(), True)
MAP_SLOTS = ints(0, 3, 1, 6, 4, 7, 2, 5)  # a token's experts are in ascending order here
ROW_EXPERTS = [0, 0, 0, 2, 2, 2, 3, 3]
PADDED_TOKENS, PADDED_EXPERTS = [0, 1, 0, 1, 0, 2, 1, 2], [0, 0, 1, 1, 2, 2, 3, 3]
DTYPES = [torch.float32, torch.bfloat16]


def merged(rows, probs):
    return (rows[SLOTS].view(4, 2, -1) * probs[..., None]).sum(1)


@pytest.mark.parametrize("kept", [None, 0, 5, -2, 99])
@pytest.mark.parametrize("dtype", DTYPES)
def test_permute(dtype, kept):
    x, tokens = torch.randn(4, 8).to(dtype), TOKENS[: kept or None]
    same(run_op("npu_moe_token_permute", x, EXPERTS, kept), (x[tokens], SLOTS))
    check_gradients(lambda x: torch_npu.npu_moe_token_permute(x, EXPERTS.npu(), kept)[0], lambda x: x[tokens], x)


@pytest.mark.parametrize("dtype", DTYPES)
def test_unpermute(dtype):
    rows, probs = torch.randn(8, 8).to(dtype), torch.rand(4, 2)
    probs[1, 1] = 0
    for name in ("npu_moe_token_unpermute", "_npu_moe_token_unpermute"):
        found = run_op(name, rows, SLOTS, probs)
        assert_near(found[0] if name[0] == "_" else found, merged(rows.double(), probs))
    check_gradients(lambda x, p: torch_npu.npu_moe_token_unpermute(x, SLOTS.npu(), p), merged, rows, probs)
    check_gradients(lambda x: torch_npu.npu_moe_token_unpermute(x, SLOTS.npu()), lambda x: x[SLOTS], rows)


def test_dropped_rows_count_as_zero():
    def formula(rows, probs):
        return merged(torch.cat((rows, rows.new_zeros(3, 8))), probs)

    check_gradients(lambda x, p: torch_npu.npu_moe_token_unpermute(x, SLOTS.npu(), p), formula, half(5, 8), half(4, 2))


def test_rows_with_no_weight_are_not_read():
    rows = torch.tensor([[1.0], [torch.nan]])
    assert call("npu_moe_token_unpermute", rows, ints(0, 1), torch.tensor([[2.0, 0]])).item() == 2


def test_wide_tokens_are_merged_in_blocks():
    rows, probs = half(8, 70_000), half(4, 2)
    ours, theirs = to_npu(probs).requires_grad_(), probs.double().requires_grad_()
    found, expected = torch_npu.npu_moe_token_unpermute(rows.npu(), SLOTS.npu(), ours), merged(rows.double(), theirs)
    assert_near(found, expected)
    assert_near(torch.autograd.grad(found.sum(), ours), torch.autograd.grad(expected.sum(), theirs))


def test_no_tokens():
    x, probs = (torch.empty(0, size).npu().requires_grad_() for size in (8, 2))
    rows, slots = torch_npu.npu_moe_token_permute(x, EXPERTS[:0].npu())
    torch_npu.npu_moe_token_unpermute(rows, slots, probs).sum().backward()
    assert (x.grad.shape, probs.grad.shape) == ((0, 8), (0, 2))


def test_backward_operators():
    x, rows, probs = torch.randn(4, 8), torch.randn(8, 8), torch.rand(4, 2)
    sums = merged(rows, torch.ones(4, 2))
    assert_near(run_op("npu_moe_token_permute_grad", x, rows, EXPERTS, SLOTS), sums)
    assert_near(run_op("npu_moe_token_permute_grad_v2", rows, SLOTS, 4, torch.float32, 2), sums)
    expected = torch.func.vjp(merged, rows, probs)[1](x)
    assert_near(run_op("npu_moe_token_unpermute_grad", rows, x, SLOTS, probs), expected)
    found = run_op("npu_moe_token_unpermute_grad_v2", x, SLOTS, 8, torch.float32, probs, permuted_tokens=rows)
    assert_near(found, expected)


def test_bad_permutations():
    with refused("indices must have shape [T] or [T, _], where T is 3"):
        call("npu_moe_token_permute", half(3, 8), EXPERTS)
    with refused("needs a tensor for indices, not None"):
        call("npu_moe_token_permute", half(4, 8), None)
    with refused("permuted_tokens must have shape [_, H], where H is 6"):
        call("npu_moe_token_unpermute_grad", half(8, 8), half(4, 6), SLOTS, half(4, 2))
    with refused("padded_mode must be False"):
        call("npu_moe_token_permute", half(4, 8), EXPERTS, None, True)
    with refused("must have 3 entries for each of 4 tokens"):
        call("npu_moe_token_unpermute", half(8, 8), SLOTS, half(4, 3))
    with refused("must mark 3 experts for every token, but marks 2 to 2"):
        call("npu_moe_token_permute_with_routing_map", half(4, 8), MAP, num_out_tokens=12)


MAP_CASES = [(False, TOKENS, ROW_EXPERTS, MAP_SLOTS), (True, PADDED_TOKENS, PADDED_EXPERTS, ints(*PADDED_TOKENS))]


@pytest.mark.parametrize(("padded", "tokens", "experts", "indices"), MAP_CASES)
def test_permute_with_a_map(padded, tokens, experts, indices):
    def permute(x, probs):
        return torch_npu.npu_moe_token_permute_with_routing_map(x, MAP.npu(), probs=probs, **options)[:2]

    def formula(x, probs):
        return x[tokens], probs[tokens, experts]

    x, probs, options = torch.randn(4, 8), torch.rand(4, 4), {"num_out_tokens": 8, "drop_and_pad": padded}
    rows, weights, found = run_op("npu_moe_token_permute_with_routing_map", x, MAP, probs=probs, **options)
    same((rows, weights, found), (*formula(x, probs), indices))
    assert_same_gradients(permute, formula, x, probs)
    grads = run_op("npu_moe_token_permute_with_routing_map_grad", rows, weights, indices, MAP, 4, 4, padded)
    assert_near(grads, torch.func.vjp(formula, x, probs)[1]((rows, weights)))


@pytest.mark.parametrize(("padded", "tokens", "experts", "indices"), MAP_CASES)
def test_unpermute_with_a_map(padded, tokens, experts, indices):
    def unpermute(rows, probs=None):
        return torch_npu.npu_moe_token_unpermute_with_routing_map(
            rows, indices.npu(), [4, 8], probs=probs, **to_npu(options)
        )

    def formula(rows, probs=None):
        weighted = rows if probs is None else rows * probs[tokens, experts, None]
        return torch.eye(4, dtype=rows.dtype)[:, tokens] @ weighted

    rows, probs, options = torch.randn(8, 8), torch.rand(4, 4), {"routing_map": MAP, "drop_and_pad": padded}
    check_gradients(unpermute, formula, rows, probs)
    check_gradients(unpermute, formula, rows)
    run_op("npu_moe_token_unpermute_with_routing_map", rows, indices, [4, 8], **options)
    x, *places, _ = run_op("_npu_moe_token_unpermute_with_routing_map", rows, indices, [4, 8], probs=probs, **options)
    grads = run_op("npu_moe_token_unpermute_with_routing_map_grad", x, *places, MAP, rows, probs, padded, [4, 8])
    assert_near(grads, torch.func.vjp(formula, rows, probs)[1](x))
