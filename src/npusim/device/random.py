"""Random numbers for operator bodies."""

import torch

from npusim.device.core import native


def kernel_generator(generator: torch.Generator | None = None) -> torch.Generator:
    """Advance a device generator (the running kernel's default one if None) and return a CPU generator for one use."""
    native.spoil_recipe()
    return native.kernel_generator(generator)


def next_seed_and_offset() -> tuple[int, int]:
    """The state of the current device's generator, as two int64 values, which is then advanced."""
    generator = native.default_generator(native.current_device())
    seed, offset = generator.initial_seed(), generator.get_offset()
    kernel_generator(generator)
    return seed - (seed >> 63 << 64), offset
