"""A Triton softmax with a fault that the chip hides. Run it with `npusim check --triton`, then with `--fixed`."""

import sys

import torch
import triton
import triton.language as tl

import torch_npu  # noqa: F401


@triton.jit
def softmax(source, target, columns, BLOCK: tl.constexpr, FIXED: tl.constexpr):
    lanes = tl.arange(0, BLOCK)
    places, inside = tl.program_id(0) * columns + lanes, lanes < columns
    if FIXED:  # noqa: SIM108
        row = tl.load(source + places, mask=inside, other=float("-inf"))
    else:
        row = tl.load(source + places, mask=inside)
    powers = tl.exp(row - tl.max(row, 0))
    tl.store(target + places, powers / tl.sum(powers, 0), mask=inside)


x = torch.randn(32, 100, device="npu")
y = torch.empty_like(x)
softmax[(len(x),)](x, y, x.shape[1], BLOCK=triton.next_power_of_2(x.shape[1]), FIXED="--fixed" in sys.argv)
print(f"largest difference from torch: {(y - x.softmax(1)).abs().max().item():.1e}")
