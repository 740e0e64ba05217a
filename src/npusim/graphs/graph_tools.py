"""Operators that look inside a graph without making the host wait, and the marks around a super kernel."""

import collections
import os
from collections.abc import Callable
from datetime import datetime
from typing import Any

import torch
from torch import Tensor

from npusim.device import dry_runs
from npusim.device.calls import mapped, tensors_in
from npusim.device.core import native
from npusim.graphs import capture
from npusim.graphs.tasks import Action
from npusim.ops.registry import operator
from npusim.target.errors import require

_saved: collections.Counter[str] = collections.Counter()
_HOST_CODE: dict[str, Any] = {"on_device": True, "shape": lambda: None, "takes_cpu": True, "has_side_effect": True}
_MARKS = "marks kernels to fuse, which changes no value"


def _host_copy(tensor: Tensor) -> Tensor:
    return (tensor if tensor.is_cpu else native.to_host(tensor)).detach().clone(memory_format=torch.contiguous_format)


def _in_stream_order(name: str, work: Callable[[], object], tensors: list[Tensor]) -> None:
    if tensors[0].is_cpu:
        work()
    elif run := dry_runs.of_call(tensors):
        run.postponed(name, work, tensors)
    else:
        capture.submit(Action(name, work), dry_runs.stream_of(tensors))


@operator("npu::print_npugraph_tensor(Tensor input, *, str? tensor_name=None) -> ()", **_HOST_CODE)
def print_npugraph_tensor(input: Tensor, tensor_name: str | None) -> None:
    """Print a tensor when its stream gets there, and again at every replay of a graph."""

    def show() -> None:
        label = "" if tensor_name is None else f"{tensor_name}="
        print(f"{label}{_host_copy(input)!r}, shape={tuple(input.shape)}, dtype={input.dtype}", flush=True)

    _in_stream_order("print tensor", show, [input])


def _file_name(save_path: str | None, device: torch.device, overwrite: bool) -> str:
    """`x.pt` becomes `x_device_0_N.pt`, where N counts this process's calls, or with `overwrite` `x_device_0.pt`."""
    stem, extension = os.path.splitext(f"tensor_{datetime.now():%Y%m%d_%H%M%S_%f}" if save_path is None else save_path)
    require(os.path.basename(stem), f"save_path must include a file name, but is {save_path!r}.", error=ValueError)
    stem, extension = stem if device.type == "cpu" else f"{stem}_device_{device.index}", extension or ".pt"
    if overwrite:
        return stem + extension
    _saved[stem + extension] += 1
    return f"{stem}_{_saved[stem + extension] - 1}{extension}"


@operator("npu::save_npugraph_tensor(Tensor input, *, str? save_path=None, bool overwrite=False) -> ()", **_HOST_CODE)
@operator(
    "npu::save_npugraph_tensor.tensor_list(Tensor[] input, *, str? save_path=None, bool overwrite=False) -> ()",
    **_HOST_CODE,
)
def save_npugraph_tensor(input: Tensor | list[Tensor], save_path: str | None, overwrite: bool) -> None:
    """Save tensors to a file when their stream gets there.
    The file is named when the call is issued, so every replay of a graph writes the same one.
    """
    tensors = tensors_in(input)
    devices = sorted({str(tensor.device) for tensor in tensors})
    require(len(devices) == 1, f"input must be on the same device, but is on {devices}.", error=ValueError)
    path = _file_name(save_path, tensors[0].device, overwrite)
    _in_stream_order("save tensor", lambda: torch.save(mapped(_host_copy, Tensor, input), path), tensors)


@operator("npu::super_kernel_scope_begin(str? scope_name=None) -> ()", limits=_MARKS, **_HOST_CODE)
@operator("npu::super_kernel_scope_end(str? scope_name=None) -> ()", limits=_MARKS, **_HOST_CODE)
def super_kernel_scope(scope_name: str | None) -> None:
    """Mark one end of a run of kernels that the chip may fuse."""
    require(scope_name is None or scope_name.strip(), "scope_name should be None or a non-empty string.")
