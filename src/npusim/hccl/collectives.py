"""PyTorch's collectives on `npu` tensors: HCCL's checks, then the communicator on their CPU twins."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from npusim.device.core import native
from npusim.hccl import rules
from npusim.hccl.communicator import Communicator
from npusim.hccl.reduction import Reduction
from npusim.hccl.rules import check_reduction, check_tensors, require
from npusim.target.errors import Code

Tensors = Sequence[Tensor]


def twin(tensor: Tensor) -> Tensor:
    return native.to_host(tensor.detach())


def _twins(tensors: Tensors) -> list[Tensor]:
    return [twin(tensor) for tensor in tensors]


@contextmanager
def _filling(tensor: Tensor) -> Iterator[Tensor]:
    """A flat CPU tensor whose contents end up in `tensor`."""
    host = twin(tensor)
    staged = host.contiguous()
    yield staged.view(-1)
    if staged is not host:
        host.copy_(staged)


def _check_root(group: Communicator, root: int) -> None:
    require(0 <= root < group.size, f"ProcessGroupHCCL: invalid root rank: {root} of {group.size}", error=ValueError)


def _check_list(group: Communicator, tensors: Tensors, like: Tensor) -> None:
    require(
        len(tensors) == group.size,
        f"Tensor list input to scatter/gather must match number of collective participants: "
        f"{len(tensors)} tensors for {group.size} ranks",
    )
    _check_same_dtype(like, *tensors)


def _check_same_dtype(first: Tensor, *others: Tensor) -> None:
    for other in others:
        message = f"output tensor must have the same type as input tensor, not {first.dtype} and {other.dtype}"
        require(other.dtype == first.dtype, message, Code.TYPE)


def _split_counts(group: Communicator, tensor: Tensor, rows: Sequence[int]) -> list[int]:
    """Elements for each rank, from rows for each rank. No `rows` means equal parts."""
    require(tensor.dim() > 0, "Scalar tensors (0-dim tensors) are not supported in alltoall or uneven collectives")
    length = len(tensor)
    if not rows:
        message = f"Tensor's dim 0 does not divide equally across group size: {length} rows, {group.size} ranks"
        require(length % group.size == 0, message)
        rows = [length // group.size] * group.size
    require(len(rows) == group.size, f"Number of tensor splits not equal to group size: {rows}, {group.size} ranks")
    require(sum(rows) == length and min(rows) >= 0, f"Split sizes doesn't match total dim 0 size: {rows}, {length}")
    return [count * (tensor.numel() // max(length, 1)) for count in rows]


def all_reduce(group: Communicator, tensors: Tensors, reduction: Reduction, coalesced: bool = False) -> None:
    check_tensors(tensors, any_dense_layout=coalesced)
    for tensor in tensors:
        require(tensor.dtype == tensors[0].dtype, "Tensors must have identical type", Code.TYPE)
        check_reduction("allreduce", reduction.name, tensor.dtype)
    for tensor in tensors:
        group.all_reduce(twin(tensor), reduction)


def reduce(group: Communicator, tensor: Tensor, reduction: Reduction, root: int) -> None:
    _check_root(group, root)
    check_tensors([tensor])
    check_reduction("reduce", reduction.name, tensor.dtype)
    parts = group.only(root, twin(tensor))
    group.reduce_scatter(parts[group.rank], parts, reduction, f"reduce to {root} ")


def broadcast(group: Communicator, tensor: Tensor, root: int) -> None:
    _check_root(group, root)
    check_tensors([tensor])
    host = twin(tensor)
    nothing = host.new_empty(0)
    sends, receives = [nothing] * group.size, group.only(root, host)
    if group.rank == root:
        sends, receives = [nothing if rank == root else host for rank in range(group.size)], sends
    group.exchange(f"broadcast from {root}", sends, receives, like=host)


def all_gather(group: Communicator, outputs: Tensors, tensor: Tensor) -> None:
    check_tensors([tensor])
    check_tensors([tensor, *outputs], any_dense_layout=True)
    _check_list(group, outputs, tensor)
    even = all(output.shape == tensor.shape for output in outputs)
    group.exchange("all_gather", [twin(tensor)] * group.size, _twins(outputs), like=tensor if even else None)


def all_gather_tensor(
    group: Communicator, output: Tensor, tensor: Tensor, rows: Sequence[int] | None = None, coalesced: bool = False
) -> None:
    """`rows` selects the uneven form."""
    _check_same_dtype(tensor, output)
    if rows is None:
        require(
            output.numel() == tensor.numel() * group.size,
            f"output tensor size must be equal to world_size times input tensor size, "
            f"but {output.numel()} != {group.size} * {tensor.numel()}",
        )
    check_tensors([tensor, output], any_layout=coalesced)
    counts = [tensor.numel()] * group.size if rows is None else _split_counts(group, output, rows)
    with _filling(output) as flat:
        like = tensor if rows is None else None
        group.exchange("all_gather", [twin(tensor)] * group.size, flat.split(counts), like)


def reduce_scatter(group: Communicator, output: Tensor, inputs: Tensors, reduction: Reduction) -> None:
    require(inputs, "Tensor list must be nonempty")
    check_tensors([output])
    check_tensors([output, *inputs], any_dense_layout=True)
    _check_same_dtype(output, *inputs)
    check_reduction("reduce_scatter", reduction.name, output.dtype)
    parts = _twins(inputs)
    even = all(part.shape == parts[0].shape for part in parts)
    if even and (len(parts), parts[0].numel()) != (group.size, output.numel()):
        # The backend treats equal inputs as one buffer, which it cuts short or pads with zeros.
        flat = torch.cat([part.reshape(-1) for part in parts])
        flat = torch.nn.functional.pad(flat, (0, group.size * output.numel() - len(flat)))
        parts = list(flat.view(group.size, output.numel()))
    _check_list(group, parts, output)
    group.reduce_scatter(twin(output), parts, reduction)


def reduce_scatter_tensor(
    group: Communicator,
    output: Tensor,
    tensor: Tensor,
    reduction: Reduction,
    rows: Sequence[int] | None = None,
    coalesced: bool = False,
) -> None:
    """`rows` selects the uneven form."""
    check_tensors([tensor], any_dense_layout=coalesced)
    check_tensors([tensor, output], any_layout=True)
    require(tensor.dtype == output.dtype, "input tensor must be the same type as the output tensor.", Code.TYPE)
    if rows is None:
        require(
            tensor.numel() == output.numel() * group.size,
            f"input tensor must be the same size as output size times world size, "
            f"but {tensor.numel()} != {output.numel()} * {group.size}",
        )
    check_reduction("reduce_scatter", reduction.name, tensor.dtype)
    counts = [output.numel()] * group.size if rows is None else _split_counts(group, tensor, rows)
    group.reduce_scatter(twin(output), twin(tensor).reshape(-1).split(counts), reduction)


def gather(group: Communicator, outputs: Tensors, tensor: Tensor, root: int, emulated: bool) -> None:
    _check_root(group, root)
    check_tensors([tensor])
    host = twin(tensor)
    receives = [host.new_empty(0)] * group.size
    if group.rank == root:
        check_tensors([tensor, *outputs], any_dense_layout=True)
        _check_list(group, outputs, tensor)
        receives = _twins(outputs)
        if emulated:
            rules.GATHER.broken("HCCL doesn't support gather at the moment. Implemented with allgather instead.")
    group.exchange(f"gather to {root}", group.only(root, host), receives)


def scatter(group: Communicator, output: Tensor, inputs: Tensors, root: int) -> None:
    _check_root(group, root)
    check_tensors([output])
    host = twin(output)
    sends = [host.new_empty(0)] * group.size
    if group.rank == root:
        check_tensors([output, *inputs], any_layout=True)
        _check_list(group, inputs, output)
        problem = f"ProcessGroupHCCL::scatter: invalid tensor size: each must be {tuple(output.shape)}"
        require(all(tensor.shape == output.shape for tensor in inputs), problem, error=ValueError)
        sends = _twins(inputs)
    group.exchange(f"scatter from {root}", sends, group.only(root, host), like=host)


def all_to_all(group: Communicator, outputs: Tensors, inputs: Tensors) -> None:
    require(len(outputs) == group.size, "the size of output_tensors and worldsize must equal")
    require(len(inputs) == group.size, "the size of input_tensors and output_tensors must equal")
    check_tensors([*outputs, *inputs])
    _check_same_dtype(*inputs, *outputs)
    group.exchange("all_to_all", _twins(inputs), _twins(outputs))


def all_to_all_tensor(
    group: Communicator, output: Tensor, tensor: Tensor, output_rows: Sequence[int], input_rows: Sequence[int]
) -> None:
    check_tensors([output, tensor])
    if not output_rows and not input_rows:
        same = output.numel() == tensor.numel() and output.dtype == tensor.dtype
        require(same, "Tensors are not equal in size or data type")
    _check_same_dtype(tensor, output)
    received = _split_counts(group, output, output_rows)
    sent = _split_counts(group, tensor, input_rows) if input_rows or output_rows or not tensor.dim() else received
    with _filling(output) as flat:
        group.exchange("all_to_all", twin(tensor).reshape(-1).split(sent), flat.split(received))
