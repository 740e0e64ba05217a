import pickle
from typing import Any

import torch
from torch import load

from npusim.target.errors import suffix

__all__ = ["load", "save_async"]


def save_async(
    obj: object,
    f: Any,
    pickle_module: Any = pickle,
    pickle_protocol: int = 2,
    _use_new_zipfile_serialization: bool = True,
    _disable_byteorder_record: bool = False,
    model: torch.nn.Module | None = None,
) -> None:
    """The file is complete on return, so `model`'s next backward has nothing to wait for."""
    if not _use_new_zipfile_serialization:
        raise RuntimeError("save_async needs _use_new_zipfile_serialization=True; or use torch.save." + suffix())
    torch.save(obj, f, pickle_module, pickle_protocol, _disable_byteorder_record=_disable_byteorder_record)
