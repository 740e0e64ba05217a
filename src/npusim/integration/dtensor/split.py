"""How one call's tensors lie on the mesh."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from npusim.device.calls import Arguments, tensors_in
from npusim.target.errors import require

WHOLE = "."


class Gradient(NamedTuple):
    """An output that is the gradient of this argument."""

    argument: str


@dataclass
class Layout:
    """The dimensions along which an operator splits, lettered as in einsum and aligned at the last.

    A dimension marked `WHOLE`, and a tensor that is not listed, is the same on every rank. Of the ways in which the
    inputs arrive split, the first listed is kept.
    """

    inputs: dict[str, str]
    outputs: Sequence[str | Gradient]  # the last stands for any further ones
    summed: str = ""  # an output that lacks one of these letters is a partial sum
    even: str = ""  # letters that split only into equal parts
    fixed: dict[str | int, int] = field(default_factory=dict)  # argument or output: the dimension that is always split
    plain: bool = False  # whether ordinary tensors may stand among the DTensors
    localise: Callable[[Arguments], Arguments] = lambda local: {}  # gives the arguments that depend on local sizes


def _letters(pattern: str, tensor: Tensor) -> str:
    """One for each dimension."""
    return (WHOLE * tensor.dim() + pattern)[len(pattern) :]


class Split:
    """The letter, if any, that each axis of the mesh splits."""

    def __init__(self, layout: Layout, arguments: Arguments, mesh: DeviceMesh) -> None:
        require(mesh.ndim == 1 or not layout.fixed, f"an operator that communicates needs a 1-D mesh, not {mesh}")
        self._layout, self._arguments, self._mesh = layout, arguments, mesh
        self._tensors = [
            (_letters(pattern, tensor), tensor)
            for name, pattern in layout.inputs.items()
            for tensor in tensors_in(arguments.get(name))
        ]
        self._chosen: list[str | None] = []
        for axis in range(mesh.ndim):
            self._chosen.append(next((letter for letter in self._arriving(axis) if self._fits(letter, axis)), None))

    def _arriving(self, axis: int) -> list[str]:
        return [
            letters[placement.dim]
            for letters, tensor in self._tensors
            if isinstance(tensor, DTensor) and type(placement := tensor.placements[axis]) is Shard
        ]

    def _sizes(self, letter: str) -> set[int]:
        sizes = {tensor.shape[letters.index(letter)] for letters, tensor in self._tensors if letter in letters}
        return sizes - {1}  # which broadcasts

    def _parts(self, letter: str) -> int:
        return math.prod(self._mesh.size(axis) for axis, chosen in enumerate(self._chosen) if chosen == letter)

    def _fits(self, letter: str, axis: int) -> bool:
        sizes, parts = self._sizes(letter), self._parts(letter) * self._mesh.size(axis)
        if letter == WHOLE or not sizes:
            return False
        if len(sizes) > 1 or letter in self._chosen or letter in self._layout.even:
            return all(size % parts == 0 for size in sizes)
        return math.ceil(max(sizes) / parts) * (parts - 1) < max(sizes)  # no rank is left with nothing

    def of_input(self, name: str, tensor: Tensor) -> list[Placement]:
        if name in self._layout.fixed:
            return [Shard(self._layout.fixed[name])]
        letters = _letters(self._layout.inputs.get(name, ""), tensor)
        dims: dict[str | None, int] = {letter: dim for dim, letter in enumerate(letters) if tensor.shape[dim] != 1}
        return [Shard(dims[letter]) if letter in dims else Replicate() for letter in self._chosen]

    def of_gradient(self, name: str, tensor: Tensor) -> list[Placement]:
        pairs = zip(self._chosen, self.of_input(name, tensor))
        return [Partial() if letter and placement.is_replicate() else placement for letter, placement in pairs]

    def wrap(self, local: Tensor, position: int) -> DTensor:
        """This rank's part of an output, as a DTensor."""
        if position in self._layout.fixed:
            return DTensor.from_local(local, self._mesh, [Shard(self._layout.fixed[position])])
        pattern = self._layout.outputs[min(position, len(self._layout.outputs) - 1)]
        if isinstance(pattern, str) and local.numel():
            shape, placements = self._of_output(_letters(pattern, local), list(local.shape))
        elif isinstance(pattern, Gradient) and (like := self._arguments[pattern.argument]) is not None:
            shape, placements = like.shape, self.of_gradient(pattern.argument, like)
        else:
            return DTensor.from_local(local, self._mesh)
        whole = torch.empty(shape, device="meta")
        return DTensor.from_local(local.contiguous(), self._mesh, placements, shape=whole.shape, stride=whole.stride())

    def _of_output(self, letters: str, shape: list[int]) -> tuple[list[int], list[Placement]]:
        for dim, letter in enumerate(letters):
            if letter in self._chosen:
                sizes = self._sizes(letter)
                shape[dim] = max(sizes) if len(sizes) == 1 else shape[dim] * self._parts(letter)
        options: dict[str | None, Placement] = dict.fromkeys(self._layout.summed, Partial())
        options.update({letter: Shard(dim) for dim, letter in enumerate(letters)})
        return shape, [options.get(letter, Replicate()) for letter in self._chosen]
