"""The changes to torch under `npusim size`. None of these functions goes through an operator, or has a hook."""

import io
import os
import zipfile
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils._pytree import tree_leaves

from npusim.device import absence
from npusim.device.absence import Absence
from npusim.hccl import backend, dispatch, rules
from npusim.integration.imports import when_imported
from npusim.integration.patches import wrap

NOT_SAVED = "Checkpoints were not written, because their tensors have no values."
_LONGEST_LIST = 1 << 24


def _read_directly(original: Callable[..., Any], tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
    if not torch.compiler.is_compiling() and (level := absence.of([tensor])):
        if level >= Absence.ABSENT and original.__name__ == "tolist" and tensor.numel() >= _LONGEST_LIST:
            absence.on_need(f"A list of {tensor.numel():,} placeholders would fill the host's memory.")
        absence.on_read("zeros" if level >= Absence.ABSENT else "placeholders")
    return original(tensor, *args, **kwargs)


def _load_without_reading(original: Callable[..., Any], f: Any, *args: Any, **kwargs: Any) -> Any:
    """A mapped file is read only where it is touched."""
    path = f if isinstance(f, (str, os.PathLike)) else getattr(f, "name", None)
    is_whole_file = isinstance(path, (str, os.PathLike)) and os.path.isfile(path) and (path is f or not f.tell())
    if is_whole_file and zipfile.is_zipfile(path):  # type: ignore[arg-type]
        f, kwargs["mmap"] = path, True
    return original(f, *args, **kwargs)


def _map_safetensors(module: Any) -> None:
    original = module.safe_open

    class safe_open:  # a class, as the original is
        def __new__(cls, *args: Any, **kwargs: Any) -> Any:
            return original(*args, **kwargs | ({"backend": "mmap"} if kwargs.get("backend") == "pread" else {}))

    module.safe_open = safe_open


def local_parts(tensor: Any) -> list[Tensor]:
    """The memory behind a tensor, which may be a DTensor or one that DeepSpeed has partitioned."""
    if not isinstance(tensor, Tensor):
        return []
    parts = getattr(tensor, "_local_tensor", tensor), getattr(tensor, "ds_tensor", None)
    return [part for part in parts if isinstance(part, Tensor)]


def lacks_values(saved: Any) -> bool:
    leaves = tree_leaves(saved.state_dict() if isinstance(saved, torch.nn.Module) else saved)
    tensors = [part for leaf in leaves for part in local_parts(leaf)]
    if lacking := absence.of(tensors) >= Absence.ABSENT:
        absence.on_assumption(NOT_SAVED)
    return lacking


def _save_only_values(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Gigabytes of zeros would replace a real checkpoint."""
    given = [*args, *kwargs.values()]
    to_memory = any(isinstance(each, io.BytesIO) for each in given)
    return None if not to_memory and any(map(lacks_values, given)) else original(*args, **kwargs)


class _HostGroup(backend.ProcessGroupHCCL):
    """Takes the place of Gloo, which would wait for the ranks that have no process."""

    def __init__(self, store: dist.Store, rank: int, size: int, timeout: timedelta, **ignored: Any) -> None:
        super().__init__(store, rank, size, timeout=timeout)


def apply(*, has_stand_ins: bool) -> None:
    for name in ("tolist", "numpy"):
        wrap(Tensor, name, _read_directly)
    wrap(torch, "load", _load_without_reading)
    wrap(torch, "save", _save_only_values)
    when_imported("safetensors", _map_safetensors)
    when_imported("safetensors.torch", lambda module: wrap(module, "save_file", _save_only_values))
    when_imported("torch.distributed.checkpoint", lambda module: wrap(module, "save", _save_only_values))
    if has_stand_ins:
        dist.distributed_c10d.ProcessGroupGloo = _HostGroup  # type: ignore[misc, assignment]
        rules.device_types.add("cpu")
        backend.before_first_group.append(lambda: dispatch.install("CPU"))
