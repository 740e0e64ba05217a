"""Operators that tune the chip's cache and driver, and change no value."""

from torch import Tensor

from npusim.device import options
from npusim.device.formats import format_of, is_internal
from npusim.ops.registry import operator
from npusim.target.errors import require


@operator(
    "npu::npu_prefetch(Tensor self, Tensor? dependency, int max_size, int offset=0) -> ()",
    shape=lambda: None,
    hints=("dependency",),
    on_device=True,
    limits="The arguments are checked. There is no cache to fill.",
)
def npu_prefetch(self: Tensor, max_size: int, offset: int) -> None:
    """Ask the chip to load part of a tensor into its L2 cache."""
    size = self.untyped_storage().nbytes() if is_internal(format_of(self)) else self.nbytes
    require(max_size > 0, f"max_size should be greater than zero, but got {max_size}")
    require(offset >= 0, f"offset should not be smaller than zero, but got {offset}")
    require(offset < size, f"offset out of range of tensor size, tensor size: {size}, offset: {offset}")


@operator("npu::set_op_timeout_ms(int timeout) -> None", on_device=True, limits="Stored; no operator is timed.")
def set_op_timeout_ms(timeout: int) -> None:
    """How long the driver lets one operator run."""
    require(timeout >= 0, f"timeout must not be negative, but is {timeout}")
    options.store("OP_TIMEOUT_MS", str(timeout))
