"""Options. Those that steer only CANN's compiler or the chip's arithmetic units are checked and stored."""

import warnings
from enum import IntEnum
from typing import Any

from npusim.device import options, runtime
from npusim.target.errors import Code, suffix
from torch_npu.npu._core_limits import *  # noqa: F403

__all__ = [
    "are_compatible_impl_enabled",
    "get_mm_bmm_format_nd",
    "is_jit_compile_false",
    "set_compile_mode",
    "set_mm_bmm_format_nd",
    "set_option",
    "use_compatible_impl",
]

_SWITCH = ("enable", "disable")
_ANY_VALUE = ()
_OPTIONS: dict[str, tuple[str, ...]] = {
    options.INTERNAL_FORMAT: _SWITCH,
    options.JIT_COMPILE: _SWITCH,
    options.MATMUL_IN_ND: _SWITCH,
    "ALLOW_MATMUL_HF32": _SWITCH,
    "ALLOW_CONV_HF32": _SWITCH,
    "ACL_PRECISION_MODE": ("allow_fp32_to_fp16", "must_keep_origin_dtype"),
    "ACL_OP_SELECT_IMPL_MODE": ("high_performance", "high_precision"),
    "ACL_AICORE_NUM": tuple(map(str, range(1, 33))),
    "ACL_OP_DEBUG_LEVEL": tuple("01234"),
    "ACL_OP_COMPILER_CACHE_MODE": ("disable", "enable", "force"),
    "CUBE_MATH_TYPE": tuple("01234"),
    **dict.fromkeys(
        """ACL_OPTYPELIST_FOR_IMPLMODE ACL_DEBUG_DIR ACL_OP_COMPILER_CACHE_DIR ACL_OP_DEBUG_OPTION FORCE_ACLNN_OP_LIST
        NPU_FUZZY_COMPILE_BLACKLIST OP_HOOK_ENABLE autotune autotunegraphdumppath deliverswitch profilerResultPath
        profiling mdldumpswitch mdldumpconfigpath jitCompileInit""".split(),  # noqa: SIM905
        _ANY_VALUE,
    ),
}
_DEPRECATED = ("ACL_OP_SELECT_IMPL_MODE", "ACL_OPTYPELIST_FOR_IMPLMODE")


def set_option(option: dict[str, Any]) -> None:
    if not isinstance(option, dict):
        raise TypeError("npu option must be a dict." + suffix())
    for name, value in option.items():
        if name not in _OPTIONS:
            raise RuntimeError(f"invalid npu option name: {name}. Choose from {', '.join(_OPTIONS)}." + suffix())
        if _OPTIONS[name] and str(value) not in _OPTIONS[name]:
            raise ValueError(f"value of {name} should be in {list(_OPTIONS[name])} but got {value}" + suffix())
        if name in _DEPRECATED:
            warnings.warn(f"{name} will be deprecated in a future version.", stacklevel=2)
    for name, value in option.items():
        options.store(name, str(value))


def set_compile_mode(jit_compile: bool = False) -> None:
    options.switch(options.JIT_COMPILE, jit_compile)


def is_jit_compile_false() -> bool:
    runtime.start()
    return not options.compiles_just_in_time()


def set_mm_bmm_format_nd(is_nd: bool = True) -> None:
    options.switch(options.MATMUL_IN_ND, is_nd)


def get_mm_bmm_format_nd() -> bool:
    return options.is_enabled(options.MATMUL_IN_ND, True)


def use_compatible_impl(is_enable: bool) -> None:
    options.switch(options.COMPATIBLE_IMPL, is_enable)


def are_compatible_impl_enabled() -> bool:
    return options.uses_compatible_impl()


class _Config:
    """As on the chip, the flag cannot be read back, and any other name is dropped."""

    def __setattr__(self, name: str, value: object) -> None:
        if name == "allow_internal_format":
            options.switch(options.INTERNAL_FORMAT, value)


class CubeMathType(IntEnum):
    KEEP_DTYPE = 0
    ALLOW_FP32_DOWN_PRECISION = 1
    USE_FP16 = 2
    USE_HF32 = 3
    FORCE_GRP_ACC_FOR_FP32 = 4
    USE_FP32_ADD = 4


class _Hf32Flag:
    def __init__(self, option: str, default: bool) -> None:
        self._option, self._default = option, default

    @property
    def allow_hf32(self) -> bool:
        return options.is_enabled(self._option, self._default)

    @allow_hf32.setter
    def allow_hf32(self, value: bool) -> None:
        if not isinstance(value, bool):
            raise TypeError(f"allow_hf32 must be a bool, but got {type(value).__name__}" + suffix(Code.TYPE))
        options.switch(self._option, value)


class _MatmulFlags(_Hf32Flag):
    @property
    def cube_math_type(self) -> CubeMathType | None:
        return CubeMathType(int(stored)) if (stored := options.values.get("CUBE_MATH_TYPE")) else None

    @cube_math_type.setter
    def cube_math_type(self, value: CubeMathType) -> None:
        if not isinstance(value, CubeMathType):
            raise TypeError(f"cube_math_type must be a torch.npu.CubeMathType, but got {type(value)}")
        options.store("CUBE_MATH_TYPE", str(value.value))


config = _Config()
matmul = _MatmulFlags("ALLOW_MATMUL_HF32", False)
conv = _Hf32Flag("ALLOW_CONV_HF32", True)
