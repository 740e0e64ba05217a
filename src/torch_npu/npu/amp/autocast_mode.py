from collections.abc import Callable
from typing import Any

import torch
from typing_extensions import deprecated

_DEPRECATED = "`torch_npu.npu.amp.{0}(args...)` is deprecated. Use `torch.amp.{0}(args..., device_type='npu')`."


class autocast(torch.amp.autocast_mode.autocast):
    def __init__(self, enabled: bool = True, dtype: torch.dtype = torch.float16, cache_enabled: bool = True) -> None:
        super().__init__("npu", enabled=enabled, dtype=dtype, cache_enabled=cache_enabled)


@deprecated(_DEPRECATED.format("custom_fwd"), category=FutureWarning)
def custom_fwd(fwd: Callable[..., Any] | None = None, *, cast_inputs: torch.dtype | None = None) -> Any:
    return torch.amp.custom_fwd(fwd, device_type="npu", cast_inputs=cast_inputs)


@deprecated(_DEPRECATED.format("custom_bwd"), category=FutureWarning)
def custom_bwd(bwd: Callable[..., Any]) -> Any:
    return torch.amp.custom_bwd(bwd, device_type="npu")
