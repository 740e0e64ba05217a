"""Counter-based random numbers: Philox 4x32 (Salmon et al., "Parallel random numbers: as easy as 1, 2, 3")."""

import math
from typing import Any

import numpy as np

from npusim.triton.types import float32, uint32
from npusim.triton.values import as_tensor, language, tensor

_MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
_KEY_STEPS = (0x9E3779B9, 0xBB67AE85)
_ROUNDS = 10
_WORD, _BITS = np.uint64(0xFFFFFFFF), np.uint64(32)


def _words(value: Any) -> tuple[Any, Any]:
    """The low and the high 32 bits."""
    value = as_tensor(value)
    if not value.dtype.is_int():
        raise TypeError(f"a seed or an offset must be an integer, but is {value.dtype}")
    wide = value.data.astype(np.uint64)
    return wide & _WORD, wide >> _BITS


@language()
def philox(seed: Any, c0: Any, c1: Any, c2: Any, c3: Any, n_rounds: int = _ROUNDS) -> tuple[tensor, ...]:
    if as_tensor(c0).dtype.itemsize != 4:
        raise NotImplementedError("npusim does not simulate Philox with 64-bit counters.")
    key, counter = _words(seed), [_words(each)[0] for each in (c0, c1, c2, c3)]
    for _ in range(n_rounds):
        first, second = (counter[2 * at] * np.uint64(factor) for at, factor in enumerate(_MULTIPLIERS))
        counter = [
            second >> _BITS ^ counter[1] ^ key[0],
            second & _WORD,
            first >> _BITS ^ counter[3] ^ key[1],
            first & _WORD,
        ]
        key = tuple(word + np.uint64(step) & _WORD for word, step in zip(key, _KEY_STEPS))  # type: ignore[assignment]
    return tuple(tensor(each.astype(np.uint32), uint32) for each in np.broadcast_arrays(*counter))


@language()
def randint4x(seed: Any, offset: Any, n_rounds: int = _ROUNDS) -> tuple[tensor, ...]:
    low, high = (tensor(word.astype(np.uint32), uint32) for word in _words(offset))
    return philox(seed, low, high if as_tensor(offset).dtype.itemsize == 8 else 0, 0, 0, n_rounds)


@language()
def randint(seed: Any, offset: Any, n_rounds: int = _ROUNDS) -> tensor:
    return randint4x(seed, offset, n_rounds)[0]


@language()
def uint_to_uniform_float(x: tensor) -> tensor:
    signed = x.data.astype(f"i{x.dtype.itemsize}")
    scale = np.nextafter(np.float32(2.0 ** (1 - 8 * x.dtype.itemsize)), np.float32(0))  # so that 1 is never reached
    return tensor(np.where(signed < 0, ~signed, signed).astype(np.float32) * scale, float32)


@language()
def rand4x(seed: Any, offsets: Any, n_rounds: int = _ROUNDS) -> tuple[tensor, ...]:
    return tuple(map(uint_to_uniform_float, randint4x(seed, offsets, n_rounds)))


@language()
def rand(seed: Any, offset: Any, n_rounds: int = _ROUNDS) -> tensor:
    return uint_to_uniform_float(randint(seed, offset, n_rounds))


@language()
def pair_uniform_to_normal(u1: tensor, u2: tensor) -> tuple[tensor, tensor]:
    """Box and Muller's transform."""
    radius, angle = (
        np.sqrt(np.float32(-2) * np.log(np.maximum(u1.data, np.float32(1e-7)))),
        u2.data * np.float32(math.tau),
    )
    return tensor(radius * np.cos(angle), float32), tensor(radius * np.sin(angle), float32)


@language()
def randn4x(seed: Any, offset: Any, n_rounds: int = _ROUNDS) -> tuple[tensor, ...]:
    uniform = rand4x(seed, offset, n_rounds)
    return *pair_uniform_to_normal(*uniform[:2]), *pair_uniform_to_normal(*uniform[2:])


@language()
def randn(seed: Any, offset: Any, n_rounds: int = _ROUNDS) -> tensor:
    return pair_uniform_to_normal(*rand4x(seed, offset, n_rounds)[:2])[0]
