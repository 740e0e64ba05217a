"""Checks the range of indices that have values, as token ids do, where the tensor that they index has none."""

from torch import Tensor

from npusim.device import absence, dry_runs
from npusim.device.calls import Arguments
from npusim.device.core import native

# operator: (the argument that is indexed, the indices, the dimension unless `dim` gives it)
_INDEXING = {
    "aten::embedding": ("weight", "indices", 0),
    "aten::nll_loss_forward": ("self", "target", -1),
    **{
        f"aten::{name}": ("self", "index", 0)
        for name in ("index_select", "gather", "scatter", "scatter_", "index_add", "index_add_", "index_copy_")
    },
}


def check_range(packet: str, arguments: Arguments) -> None:
    if packet not in _INDEXING:
        return
    source, index, dim = _INDEXING[packet]
    indices: Tensor = arguments[index]
    if absence.of([indices]) or not absence.is_index(indices) or not arguments[source].dim():
        return
    size = arguments[source].size(arguments.get("dim", dim))
    with dry_runs.on(dry_runs.Engine.CPU):
        values = native.to_host(indices)
        wrong = values[(values >= size) & (values != arguments.get("ignore_index", -100))].tolist()
    if wrong:
        raise IndexError(f"{packet}: index {wrong[0]} is out of bounds for a dimension of size {size}")
