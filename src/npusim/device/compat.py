"""Differences between the supported releases of torch."""

from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from npusim.device.core import native

TORCH = tuple(int(part) for part in torch.__version__.split(".")[:2])
PARALLEL_APPLY_NEEDS_CUDA = PIPELINES_NEED_MENDING = DTENSORS_CANNOT_DETACH = MATMUL_FIXES_SIZES = TORCH < (2, 13)


def define(library: torch.library.Library, name: str, schema: str, fake: Callable[..., Any]) -> None:
    """With `torch.library.register_fake`, less its look at the caller's source, which is slow for 400 operators."""
    entry = torch._library.simple_registry.singleton.find(name)  # first, or it searches the schema for script objects
    library.define(schema)
    entry.fake_impl.register(fake, "npusim", library)


def reduce_op_code(boxed: Any) -> int:
    """The `RedOpType` of a `ReduceOp` as the dispatcher passes it."""
    return boxed.op() if boxed._has_method("op") else native.reduce_op_code(boxed)


def idle_gloo_arguments(rank: int, size: int, timeout: timedelta) -> tuple[Any, ...]:
    """For a `ProcessGroupGloo` that meets nobody. From 2.14, a group takes its rank and size from this object."""
    if TORCH < (2, 14):
        return dist.HashStore(), 0, 1, timeout
    gloo: Any = dist.ProcessGroupGloo
    options = gloo._Options()
    options._devices, options._timeout = [gloo.create_device(hostname="127.0.0.1", lazy_init=True)], timeout
    return dist.HashStore(), rank, size, options


def has_native_arithmetic(dtype: torch.dtype) -> bool:
    """Whether this CPU multiplies matrices of a half dtype with instructions made for it."""
    if not torch.backends.mkldnn.is_available():
        return False
    if dtype == torch.float16:
        return torch.ops.mkldnn._is_mkldnn_fp16_supported()
    # oneDNN also claims bfloat16 where it only emulates it with AVX-512.
    emulated = torch.cpu._is_avx512_supported() and not torch.cpu._is_avx512_bf16_supported()
    return torch.ops.mkldnn._is_mkldnn_bf16_supported() and not emulated
