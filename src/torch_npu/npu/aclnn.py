"""`torch.npu.aclnn`: another name for `torch.npu.conv.allow_hf32`."""

import contextlib
import sys
from collections.abc import Iterator
from types import ModuleType

from torch_npu.npu.npu_config import conv


def set_flags(_allow_hf32: bool | None = None) -> tuple[bool]:
    previous = conv.allow_hf32
    if _allow_hf32 is not None:
        conv.allow_hf32 = bool(_allow_hf32)
    return (previous,)


@contextlib.contextmanager
def flags(allow_hf32: bool = True) -> Iterator[None]:
    previous = set_flags(allow_hf32)
    try:
        yield
    finally:
        set_flags(*previous)


class _Module(ModuleType):
    allow_hf32 = property(lambda self: conv.allow_hf32, lambda self, value: set_flags(value) and None)


sys.modules[__name__].__class__ = _Module
