"""What kernels compute, against torch on the CPU."""

import gc
import math

import pytest
import torch
import triton
import triton.language as tl
import triton.language.extra.cann.extension as al
from torch.testing import assert_close
from triton.language.extra.cann import libdevice


@triton.jit
def _apply(x, y, out, FUNCTION: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    places = tl.arange(0, ROWS)[:, None] * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    result = tl.ravel(FUNCTION(tl.load(x + places), tl.load(y + places)))
    tl.store(out + tl.arange(0, result.shape[0]), result)


def check(function, formula, x, y=None, **tolerances):
    """`function` is Python that calls only the language, which a constexpr may be."""
    y = x if y is None else y
    expected = formula(x, y).flatten()
    out = torch.empty_like(expected, device="npu")
    _apply[(1,)](x.npu(), y.npu(), out, function, *x.shape)
    assert_close(out.cpu(), expected, equal_nan=True, **tolerances)


EXACT = {"rtol": 0, "atol": 0}


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.int8, torch.int64])
def test_each_step_rounds_as_torchs_does(dtype):
    x, y = ((50 * torch.randn(4, 300)).to(dtype) for _ in range(2))
    check(lambda x, y: (x + y) * x - y, lambda x, y: (x + y) * x - y, x, y, **EXACT)


@pytest.mark.parametrize(
    ("kind", "dtype"),
    [
        (tl.bfloat16, torch.bfloat16),
        (tl.float16, torch.float16),
        (tl.float8e4nv, torch.float8_e4m3fn),
        (tl.float8e5, torch.float8_e5m2),
    ],
)
@pytest.mark.parametrize("width", [8, 1000])
def test_casts_round_as_torchs_do(kind, dtype, width):
    x = torch.randn(4, width) * torch.logspace(-9, 6, width)
    check(lambda x, _: x.to(kind).to(tl.float32), lambda x, _: x.to(dtype).float(), x, **EXACT)


def test_other_casts():
    x = torch.tensor([[-300.7, -1.9, 1.00390625 + 2**-9, 200.0]])
    check(lambda x, _: x.to(tl.int32), lambda x, _: x.int(), x)
    check(lambda x, _: x.to(tl.int8, overflow_mode="saturate"), lambda x, _: x.clamp(-128, 127).char(), x)
    check(lambda x, _: x.to(tl.int32, bitcast=True), lambda x, _: x.view(torch.int32), x)
    check(
        lambda x, _: x.to(tl.bfloat16, "rtz"),
        lambda x, _: (x.view(torch.int32) >> 16).short().view(torch.bfloat16),
        x,
        **EXACT,
    )


def test_integers_divide_as_in_c():
    x, y = torch.tensor([[7, -7, 7, -7]]).int(), torch.tensor([[2, 2, -2, -2]]).int()
    check(lambda x, y: x // y, lambda x, y: x.div(y, rounding_mode="trunc"), x, y)
    check(lambda x, y: x % y, torch.fmod, x, y)
    check(lambda x, y: x / y, torch.div, x, y)


@pytest.mark.parametrize(
    "name",
    """exp exp2 log log2 sin cos sqrt rsqrt erf floor ceil abs tan tanh
    sinh asin atanh log1p expm1 erfinv lgamma trunc""".split(),  # noqa: SIM905
)
def test_functions_of_one_element(name):
    check(lambda x, _: getattr(libdevice, name)(x), lambda x, _: getattr(torch, name)(x), torch.rand(2, 33))


CASES = {
    "sum": (lambda x, y: tl.sum(x, 1), lambda x, y: x.sum(1)),
    "max": (lambda x, y: x.max(0), lambda x, y: x.amax(0)),
    "argmin": (lambda x, y: tl.argmin(x, 1), lambda x, y: x.argmin(1).int()),
    "cumsum": (lambda x, y: tl.cumsum(x, 1, reverse=True), lambda x, y: x.flip(1).cumsum(1).flip(1)),
    "sort": (lambda x, y: tl.sort(x, descending=True), lambda x, y: x.sort(descending=True)[0]),
    "softmax": (lambda x, y: tl.softmax(x), lambda x, y: x.softmax(0)),
    "dot": (lambda x, y: tl.dot(x, tl.trans(y)), lambda x, y: x @ y.T),
    "where": (lambda x, y: tl.where(x > y, x, 0), lambda x, y: x * (x > y)),
    "clamp": (lambda x, y: tl.clamp(x, -0.5, 0.5), lambda x, y: x.clamp(-0.5, 0.5)),
    "pow": (lambda x, y: libdevice.pow(tl.abs(x), y), lambda x, y: x.abs() ** y),
    "interleave": (lambda x, y: tl.interleave(x, y), lambda x, y: torch.stack((x, y), -1)),
    "split": (lambda x, y: tl.split(x.reshape(12, 2))[1], lambda x, y: x.flatten()[1::2]),
    "gather": (lambda x, y: tl.gather(x, (y > 0).to(tl.int32), 1), lambda x, y: x.gather(1, (y > 0).long())),
    "histogram": (
        lambda x, y: tl.histogram(tl.ravel(x > 0).to(tl.int32), 2),
        lambda x, y: (x > 0).flatten().int().bincount().int(),
    ),
    "extract": (lambda x, y: al.extract_slice(x, (1, 0), (2, 3), (1, 2)), lambda x, y: x[1:3, ::2]),
    "insert": (
        lambda x, y: tl.insert_slice(x, tl.extract_slice(y, (0, 0), (1, 6), (1, 1)), (3, 0), (1, 6), (1, 1)),
        lambda x, y: torch.cat((x[:3], y[:1])),
    ),
    "element": (lambda x, y: al.get_element(x, (2, 3)), lambda x, y: x[2, 3]),
}


@pytest.mark.parametrize(("function", "formula"), CASES.values(), ids=CASES)
def test_functions_of_blocks(function, formula):
    check(function, formula, torch.randn(4, 6), torch.randn(4, 6))


def test_nan_is_passed_over_unless_asked_for():
    x, y = torch.tensor([[math.nan, 1.0]]), torch.tensor([[2.0, 0.0]])
    check(tl.maximum, torch.fmax, x, y)
    check(lambda x, y: tl.maximum(x, y, tl.PropagateNan.ALL), torch.maximum, x, y)
    check(lambda x, y: tl.max(x, 1), lambda x, y: torch.ones(1), x)


@triton.jit
def _affine(scale, shift, next_scale, next_shift):
    return scale * next_scale, shift * next_scale + next_shift


@triton.jit
def _larger(first, second):
    if first > second:
        return first
    return second


def test_a_users_own_reductions_keep_their_order():
    def recurrence(scales, shifts):
        states = [shifts[:, 0]]
        for at in range(1, scales.shape[1]):
            states.append(states[-1] * scales[:, at] + shifts[:, at])
        return torch.stack(states, 1)

    x, y = torch.randn(3, 7), torch.randn(3, 7)
    check(lambda x, y: tl.associative_scan((x, y), 1, _affine)[1], recurrence, x, y)
    check(lambda x, y: tl.reduce((x, y), 1, _affine)[1], lambda x, y: recurrence(x, y)[:, -1], x, y)
    check(lambda x, y: tl.reduce(x, 1, _larger), lambda x, y: x.amax(1), x)


def test_random_numbers():
    # The known answer of Philox 4x32-10 for a counter and a key of zeros, from Random123.
    zeros = torch.zeros(1, 1, dtype=torch.int32)
    check(lambda x, _: tl.randint4x(0, x)[1].to(tl.int64), lambda x, _: torch.tensor(0xE169C58D), zeros)
    offsets = torch.arange(20_000, dtype=torch.int32)[None]
    check(lambda x, _: tl.sum(tl.rand(7, x)) / 20_000, lambda x, _: torch.tensor(0.5), offsets, atol=0.01, rtol=0)
    check(
        lambda x, _: tl.sum(tl.randn(7, x) * tl.randn(7, x)) / 20_000,
        lambda x, _: torch.tensor(1.0),
        offsets,
        atol=0.03,
        rtol=0,
    )


@triton.jit
def _both_masks(x, out, low, high):
    lanes = tl.arange(0, 8)
    tl.store(out + lanes, tl.load(x + lanes, mask=lanes >= low and lanes < high, other=-1) + min(low, high))


def test_and_joins_masks():
    out = torch.empty(8, device="npu")
    _both_masks[(1,)](torch.arange(8.0, device="npu"), out, 2, 5)
    assert out.tolist() == [1, 1, 4, 5, 6, 1, 1, 1]


@triton.jit
def _tiled_product(a, b, c, m, n, k, TILE: tl.constexpr):
    row, column = tl.program_id(0) * TILE, tl.program_id(1) * TILE
    left = tl.make_block_ptr(a, (m, k), (k, 1), (row, 0), (TILE, TILE), (1, 0))
    right = tl.make_tensor_descriptor(b, (k, n), (n, 1), (TILE, TILE))
    total = tl.zeros((TILE, TILE), tl.float32)
    for start in range(0, k, TILE):
        total = tl.dot(tl.load(left, boundary_check=(0, 1), padding_option="zero"), right.load([start, column]), total)
        left = tl.advance(left, (0, TILE))
    target = tl.make_block_ptr(c, (m, n), (n, 1), (row, column), (TILE, TILE), (1, 0))
    tl.store(target, total.to(c.dtype.element_ty), boundary_check=(0, 1))


@pytest.mark.filterwarnings("error")
def test_block_pointers_and_descriptors():
    a, b, c = (torch.randn(shape, device="npu").half() for shape in ((20, 37), (37, 18), (20, 18)))
    _tiled_product[(2, 2)](a, b, c, 20, 18, 37, 16)
    assert_close(c.cpu(), (a.cpu().float() @ b.cpu().float()).half())


@triton.jit
def _count(bins, counts, turns, lock):
    lanes = tl.program_id(0) * 4 + tl.arange(0, 4)
    while tl.atomic_cas(lock, 0, 1) == 1:
        pass
    tl.store(turns + lanes, tl.atomic_add(counts + tl.load(bins + lanes), 1))
    tl.atomic_xchg(lock, 0)


def test_atomics_take_turns():
    bins, counts, turns, lock = (
        torch.tensor(each, device="npu").int() for each in ([1, 1, 0, 1, 1, 0, 2, 1], [0] * 3, [0] * 8, [0])
    )
    _count[(2,)](bins, counts, turns, lock)
    assert (counts.tolist(), turns.tolist()) == ([2, 5, 1], [0, 1, 0, 2, 3, 1, 0, 4])
    with pytest.raises(NotImplementedError, match="waits for a later one"):
        _count[(2,)](bins, counts, turns, lock.fill_(1))


@triton.jit
def _through_addresses(addresses, out):
    lanes = tl.arange(0, 2)
    tl.store(out + lanes, tl.load(tl.load(addresses + lanes).to(tl.pointer_type(tl.float32)) + 1))


def test_a_pointer_made_from_an_integer():
    first, second, out = (torch.tensor(each, device="npu") for each in ([1.0, 2.0], [3.0, 4.0], [0.0, 0.0]))
    _through_addresses[(1,)](torch.tensor([first.data_ptr(), second.data_ptr()], device="npu"), out)
    assert out.tolist() == [2, 4]
    with pytest.warns(UserWarning, match="0x44, which is in no tensor"):
        _through_addresses[(1,)](torch.tensor([64, second.data_ptr()], device="npu"), out)
    assert out.tolist() == [0, 4]


def test_an_address_is_found_in_a_frozen_heap():
    """vLLM freezes it once it has started."""
    source, out = torch.tensor([5.0, 6.0], device="npu"), torch.zeros(2, device="npu")
    gc.freeze()
    try:
        _through_addresses[(1,)](torch.tensor([source.data_ptr()] * 2, device="npu"), out)
        assert out.tolist() == [6, 6] and gc.get_freeze_count()
    finally:
        gc.unfreeze()


@triton.jit
def _indexed(source, picks, gathered, scattered, selected):
    rows, columns = tl.arange(0, 2), tl.arange(0, 3)
    places, index = rows[:, None] * 3 + columns[None, :], tl.load(picks + rows)
    full_index = tl.broadcast_to(index[:, None], 2, 3)
    found = al.gather_out_to_ub(source, full_index, 4, 0, (3, 1), (2, 3), (0, 0))
    tl.store(gathered + places, found)
    al.index_put(scattered, index, found, 0, 4, (2, 3), (0, 0), (3, 1))
    tl.store(selected + places, al.index_select_simd(source, 0, index, (4, 3), (-1, 0), (-1, 3)))


def test_ascends_indexed_accesses():
    source, picks = torch.randn(4, 3, device="npu"), torch.tensor([3, 1], device="npu")
    gathered, scattered, selected = (torch.zeros(rows, 3, device="npu") for rows in (2, 4, 2))
    _indexed[(1,)](source, picks, gathered, scattered, selected)
    assert torch.equal(gathered, source[picks]) and torch.equal(selected, gathered)
    assert torch.equal(scattered, source * torch.tensor([[0], [1], [0], [1]], device="npu"))


def test_the_shipped_gather():
    source, picks = torch.randn(5, 6, device="npu"), torch.randint(6, (5, 3), device="npu")
    tl.extra.kernels.gather_2d_simd[(2,)](source, picks, out := source.new_empty(5, 3), 5, 6, 3, 4, 2)
    assert torch.equal(out, source.gather(1, picks))
