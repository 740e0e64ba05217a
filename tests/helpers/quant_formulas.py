"""Plain formulas and inputs for the tests of quantised operators. Nothing here uses the simulator's quantiser."""

import math

import torch

E2M1_VALUES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


def normal(*shape, dtype=torch.float32, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed + sum(shape))).to(dtype)


def positive(*shape, dtype=torch.float32, seed=0):
    """Multiples of 1/64, which every scale format holds exactly."""
    return (integers(*shape, low=1, high=64, seed=seed) / 64).to(dtype)


def integers(*shape, low=-128, high=128, dtype=torch.int8, seed=0):
    return torch.randint(low, high, shape, generator=torch.Generator().manual_seed(seed + sum(shape))).to(dtype)


def int8(values):
    return values.round().clamp(-128, 127).to(torch.int8)


def pack(nibbles, dtype=torch.int32):
    count = 2 * dtype.itemsize
    return ((nibbles.long() & 15).unflatten(-1, (-1, count)) * 16 ** torch.arange(count)).sum(-1).to(dtype)


def nibbles(packed):
    return torch.stack([packed.long() >> 4 * i & 15 for i in range(2 * packed.itemsize)], -1).flatten(-2)


def int4_values(packed):
    return torch.where(nibbles(packed) > 7, nibbles(packed) - 16, nibbles(packed))


def float4_values(packed):
    return E2M1_VALUES[nibbles(packed.view(torch.uint8))]


def same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def rounds_to(codes, exact):
    """Integer codes are the nearest to the float64 `exact`, give or take float32's error at a tie."""
    assert codes.shape == exact.shape
    assert (codes.double() - exact.clamp(-128, 127)).abs().max() <= 0.5001


def per_token(codes, scale, values, highest=127):
    expected = values.double().abs().amax(-1) / highest
    torch.testing.assert_close(scale, expected.float(), rtol=1e-5, atol=0)
    rounds_to(codes, values.double() / expected[..., None])


def mx_e4m3(x, dim=-1):
    """The OCP algorithm, block by block: float32 values of the codes, and paired scale bytes."""
    codes, exponents = [], []
    for block in x.float().split(32, dim):
        exponent = block.abs().amax(dim, keepdim=True).log2().floor() - 8
        codes.append((block / 2**exponent).clamp(-448, 448).to(E4M3).float())
        exponents.append(exponent + 127)
    exponents += [torch.zeros_like(exponents[0])] * (len(exponents) % 2)
    pairs = [torch.cat(exponents[first::2], dim) for first in (0, 1)]
    return torch.cat(codes, dim), torch.stack(pairs, -1).to(torch.uint8)


def is_mx_e4m3(codes, scales, x, dim=-1):
    expected_codes, expected_scales = mx_e4m3(x, dim)
    assert codes.dtype == E4M3
    same(codes.float(), expected_codes)
    same(scales.view(torch.uint8), expected_scales)


def mx_factors(scales, size):
    """What multiplies each of `size` values in a row, given the row's paired scale bytes."""
    assert scales.shape[-2:] == (math.ceil(size / 64), 2)
    return (2.0 ** (scales.view(torch.uint8).double() - 127)).flatten(-2).repeat_interleave(32, -1)[..., :size]
