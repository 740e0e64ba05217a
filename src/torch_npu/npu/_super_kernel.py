"""Super kernels fuse a graph's kernels on the chip and change no value, so their settings are only checked."""

from typing import Any

import torch

from npusim.target.errors import suffix

_OPTIMIZE = {
    **dict.fromkeys(("preload_code", "split_mode", "stream_fusion", "constant_codegen", "auto_op_parallel"), int),
    **dict.fromkeys(("dcci_before_kernel_start", "dcci_after_kernel_end", "dcci_disable_on_kernel"), list),
    "aggressive_opt_strategies": {f"{kind}_breaker_bypass": int for kind in ("event", "value", "task")},
    "early_start": int,
    "opt_extend": str,
    "ubuf_lock_ignore_kernel": list,
}
_DEBUG = {
    **{f"debug_{name}": int for name in ("sync_all", "op_exec_trace", "cross_core_sync_check", "per_op_max_core_num")},
    "debug_extend": str,
}


def _check(name: str, value: Any, expected: Any) -> None:
    kind = dict if isinstance(expected, dict) else expected
    if not isinstance(value, kind):
        raise RuntimeError(f"{name} must be {kind.__name__}, got {type(value).__name__}." + suffix())
    for position, item in enumerate(value if kind is list else ()):
        _check(f"{name}[{position}]", item, str)
    for key in value if kind is dict else ():
        if key not in expected:
            raise RuntimeError(f"Invalid {name} param key: {key!r}. Choose from {', '.join(expected)}." + suffix())
        _check(f"{name}[{key!r}]", value[key], expected[key])


def check_options(optimize_options: Any, debug_options: Any) -> None:
    _check("optimize_options", {} if optimize_options is None else optimize_options, _OPTIMIZE)
    _check("debug_options", {} if debug_options is None else debug_options, _DEBUG)


def super_kernel_scope_begin(scope_name: str | None = None) -> None:
    torch.ops.npu.super_kernel_scope_begin(scope_name)


def super_kernel_scope_end(scope_name: str | None = None) -> None:
    torch.ops.npu.super_kernel_scope_end(scope_name)
