"""Random numbers for operator bodies."""

import torch

from npusim.core import native


def kernel_generator(generator: torch.Generator | None = None) -> torch.Generator:
    """Advance a device generator (the running kernel's default one if None) and return a CPU generator for one use."""
    return native.kernel_generator(generator)
