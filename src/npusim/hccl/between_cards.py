"""Copies among the cards of one process, for `nn.DataParallel` and `torch.nn.parallel.comm`. A device is an index."""

import contextlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from npusim.hccl.rules import require

Tensors = Sequence[Tensor]
Streams = Sequence[torch.Stream | None] | None


def _like(tensor: Tensor, device: int) -> Tensor:
    """The tensor itself if it is on that card, and otherwise room for a copy."""
    return tensor if tensor.get_device() == device else torch.empty_like(tensor, device=torch.device("npu", device))


def _fill(targets: Tensors, sources: Tensors, streams: Streams = None) -> Tensors:
    for target, source, stream in zip(targets, sources, streams or [None] * len(targets), strict=True):
        require(target.shape == source.shape, f"Expected an output of {list(source.shape)}, not {list(target.shape)}")
        if target is not source:
            with stream or contextlib.nullcontext():
                target.copy_(source, non_blocking=True)
    return targets


def _broadcast_out(tensor: Tensor, out: Tensors) -> Tensors:
    return _fill(list(out), [tensor] * len(out))


def _broadcast(tensor: Tensor, devices: Sequence[int]) -> Tensors:
    return _broadcast_out(tensor, [_like(tensor, device) for device in devices])


def _broadcast_coalesced(tensors: Tensors, devices: Sequence[int], buffer_size: int) -> list[Tensors]:
    """`buffer_size` only tunes the chip's transfers."""
    require(all(tensor.get_device() == devices[0] for tensor in tensors), "All tensors must be on devices[0]")
    return [_fill([_like(tensor, device) for tensor in tensors], tensors) for device in devices]


def _scatter_out(tensor: Tensor, out: Tensors, dim: int, streams: Streams) -> Tensors:
    return _fill(out, tensor.split([target.shape[dim] for target in out], dim), streams)


def _scatter(
    tensor: Tensor, devices: Sequence[int], chunk_sizes: Sequence[int] | None, dim: int, streams: Streams
) -> Tensors:
    if chunk_sizes is not None:
        require(len(chunk_sizes) == len(devices), f"Got {len(chunk_sizes)} chunk_sizes for {len(devices)} devices")
    chunks = tensor.chunk(len(devices), dim) if chunk_sizes is None else tensor.split(list(chunk_sizes), dim)
    targets = []
    for chunk, device, stream in zip(chunks, devices, streams or [None] * len(chunks)):
        with stream or contextlib.nullcontext():
            targets.append(chunk.to(torch.device("npu", device), non_blocking=True))
    return targets


def _gather(tensors: Tensors, dim: int, destination: int) -> Tensor:
    device = torch.device("cpu") if destination == -1 else torch.device("npu", destination)
    return torch.cat([tensor.to(device) for tensor in tensors], dim)


def _gather_out(tensors: Tensors, out: Tensor, dim: int) -> Tensor:
    return _fill([out], [_gather(tensors, dim, out.get_device())])[0]


def run_replicas(modules: Sequence[Any], inputs: Sequence[Any], keywords: Any, devices: Sequence[Any]) -> list[Any]:
    """`parallel_apply`: a thread for each card, with the caller's streams, gradient mode and autocast."""
    from concurrent.futures import ThreadPoolExecutor

    has_grad, has_autocast = torch.is_grad_enabled(), torch.is_autocast_enabled("npu")
    dtype = torch.get_autocast_dtype("npu")

    def run(module: Any, args: Any, kwargs: dict[str, Any], stream: torch.Stream) -> Any:
        torch.accelerator.set_stream(stream)  # and its card
        with torch.set_grad_enabled(has_grad), torch.autocast("npu", dtype, has_autocast):
            return module(*(args if isinstance(args, (list, tuple)) else [args]), **kwargs)

    streams = map(torch.accelerator.current_stream, devices)
    replicas = list(zip(modules, inputs, keywords or [{}] * len(modules), streams, strict=True))
    with ThreadPoolExecutor(len(replicas)) as threads:
        return list(threads.map(lambda replica: run(*replica), replicas))


BINDINGS = {
    function.__name__: function
    for function in (_broadcast, _broadcast_out, _broadcast_coalesced, _scatter, _scatter_out, _gather, _gather_out)
}
