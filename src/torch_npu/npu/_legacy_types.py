"""`torch.npu.FloatTensor`, `torch.npu.FloatStorage` and their kin."""

from typing import Any

import torch
from torch.storage import _LegacyStorage

from npusim.rules.notices import warn_once

_DTYPES = {
    "Byte": torch.uint8,
    "Char": torch.int8,
    "Short": torch.int16,
    "Int": torch.int32,
    "Long": torch.int64,
    "Half": torch.float16,
    "Float": torch.float32,
    "Double": torch.float64,
    "Bool": torch.bool,
    "BFloat16": torch.bfloat16,
}
__all__ = [f"{prefix}{kind}" for prefix in _DTYPES for kind in ("Tensor", "Storage")]


class _TensorType(type):
    dtype: torch.dtype
    layout = torch.strided
    is_npu = True
    is_cuda = is_sparse = False

    def __instancecheck__(cls, instance: Any) -> bool:
        return isinstance(instance, torch.Tensor) and instance.type() == cls.__name__

    def __call__(cls, *args: Any, device: Any = None) -> torch.Tensor:
        warn_once(
            "The torch.npu.*DtypeTensor constructors are no longer recommended. "
            "Use torch.tensor(data, dtype=..., device='npu')."
        )
        target = torch.device("npu", device) if isinstance(device, int) else torch.device(device or "npu")
        if target.type != "npu":
            raise RuntimeError(f"legacy constructor expects device type: npu but device type: {target.type} was passed")
        template = torch.empty(0, dtype=cls.dtype, device="cpu")
        if len(args) == 1 and isinstance(args[0], torch.Tensor):
            return args[0].to(target, cls.dtype)
        if len(args) == 1 and torch.is_storage(args[0]):
            return template.to(args[0].device).set_(args[0])
        return template.new(*args).to(target)


class _NPULegacyStorage(_LegacyStorage):
    pass


for _prefix, _dtype in _DTYPES.items():
    # `Tensor.type(cls)` reads the class's name, so the name has to be the dotted one.
    globals()[f"{_prefix}Tensor"] = _TensorType(
        f"torch.npu.{_prefix}Tensor",
        (),
        {"dtype": _dtype, "__qualname__": f"{_prefix}Tensor", "__module__": "torch.npu"},
    )
    globals()[f"{_prefix}Storage"] = type(
        f"{_prefix}Storage", (_NPULegacyStorage,), {"dtype": _dtype, "_dtype": _dtype, "__module__": "torch_npu.npu"}
    )
