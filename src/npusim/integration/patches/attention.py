"""The changes to torch's own attention layers."""

import functools
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from npusim.integration.imports import when_imported
from npusim.integration.patches import wrap

_AUTOCAST = torch._C.DispatchKey.AutocastPrivateUse1  # type: ignore[attr-defined]


def _fast_path_is_enabled() -> bool:
    """That of `nn.TransformerEncoder` builds nested tensors, which the device lacks, and its switch knows no device."""
    if not torch.jit.is_scripting():  # TorchScript compiles this function
        if torch.compiler.is_compiling():
            return torch.backends.mha._is_fastpath_enabled
        forward = sys._getframe(1).f_locals
        is_nested = isinstance(forward.get("self"), nn.TransformerEncoder) and forward["src"].is_npu
        return torch.backends.mha._is_fastpath_enabled and not is_nested
    return True


def _flex_on_npu(original: Callable[..., None], query: Tensor, key: Tensor, value: Tensor) -> None:
    """`flex_attention` has a fixed list of devices (pytorch:torch_npu/utils/patch_flexattention.py)."""
    if query.device.type != "npu":
        original(query, key, value)


def _autocast_flex(operator: Any, cast: int, *args: Any, **kwargs: Any) -> Any:
    dtype = torch.get_autocast_dtype("npu")
    narrow = (tensor if tensor.dtype == torch.float64 else tensor.to(dtype) for tensor in args[:cast])
    with torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(_AUTOCAST)):
        return operator(*narrow, *args[cast:], **kwargs)


def _enable_flex(module: ModuleType) -> None:
    wrap(module, "_validate_device", _flex_on_npu)
    operators = torch.ops.higher_order
    for operator, cast in ((operators.flex_attention, 3), (operators.flex_attention_backward, 0)):
        if not operator.has_kernel_for_dispatch_key(_AUTOCAST):
            operator.py_impl(_AUTOCAST)(functools.partial(_autocast_flex, operator, cast))


def apply() -> None:
    torch.backends.mha.get_fastpath_enabled = _fast_path_is_enabled
    when_imported("torch.nn.attention.flex_attention", _enable_flex)
