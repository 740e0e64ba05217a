"""C++ extensions that need CANN. torch has no hook in its builder, nor for a name that `torch.ops` lacks."""

import re
from pathlib import Path
from typing import Any

import torch

from npusim.integration import adapters, imports
from npusim.integration.patches import Function, wrap

_DIRECTIVE = re.compile(rb"^[ \t]*#[ \t]*(if|endif|include)(.*)", re.MULTILINE)
_CANN_HEADER = re.compile(rb"\b(torch_npu/|acl/|aclnn|atb/|hccl/)")


def _needs_cann(source: str) -> bool:
    """An include under a condition does not count: such a file may well build without."""
    depth = 0
    for directive, rest in _DIRECTIVE.findall(Path(source).read_bytes()):
        depth += (directive == b"if") - (directive == b"endif")
        if directive == b"include" and not depth and _CANN_HEADER.search(rest):
            return True
    return False


def _build_or_adapt(original: Function, name: str, sources: list[str], *args: Any, **kwargs: Any) -> Any:
    if adapters.is_adapted(name) or any(map(_needs_cann, sources)):
        return adapters.Extension(name)
    return original(name, sources, *args, **kwargs)


class _AdaptedNamespace(torch._ops._OpNamespace):
    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:  # still that type, because projects ask `hasattr`
            raise AttributeError(adapters.missing(self.name, name)) from None


def explain_missing(namespace: str) -> None:
    getattr(torch.ops, namespace).__class__ = _AdaptedNamespace


def apply() -> None:
    # Below `load` and `load_inline`, which a project may have imported by name before the device started.
    imports.when_imported("torch.utils.cpp_extension", lambda module: wrap(module, "_jit_compile", _build_or_adapt))
