"""Scopes that tell the chip where and how to schedule operators. They change no value, so they are only checked."""

from contextlib import nullcontext

from torch import Tensor

__all__ = ["limit_core_num", "npu_stream_switch", "npu_wait_tensor", "op_never_timeout", "super_kernel"]


def _scope(*settings: tuple[str, object, type]) -> nullcontext:
    for name, value, kind in settings:
        if not isinstance(value, kind):
            raise TypeError(f"{name} must be {kind.__name__}, but is {value!r}.")
    return nullcontext()


def npu_stream_switch(stream_tag: str, stream_priority: int = 0, enable_inner_parallel: bool = True) -> nullcontext:
    return _scope(
        ("stream_tag", stream_tag, str),
        ("stream_priority", stream_priority, int),
        ("enable_inner_parallel", enable_inner_parallel, bool),
    )


def npu_wait_tensor(self: Tensor, dependency: Tensor) -> Tensor:
    """Operators run in the order issued, so `dependency` is ready."""
    _scope(("dependency", dependency, Tensor))
    return self


def super_kernel(scope: str | None, options: str = "") -> nullcontext:
    return _scope(("scope", scope or "", str), ("options", options, str))


def limit_core_num(op_aicore_num: int, op_vectorcore_num: int, stream: object = None) -> nullcontext:
    return _scope(("op_aicore_num", op_aicore_num, int), ("op_vectorcore_num", op_vectorcore_num, int))


def op_never_timeout(enable: bool = True) -> nullcontext:
    return _scope(("enable", enable, bool))
