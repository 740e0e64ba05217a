"""Triton-Ascend's names, served by npusim. This folder is on the path only under `NPUSIM_TRITON=1`."""

import importlib
import sys
from types import ModuleType
from typing import Any

import torch_npu
from npusim.triton import control, errors, extensions, functions, kernels, memory, random, reductions, tuning, types
from npusim.triton.errors import CompilationError, OutOfResources, TritonError
from npusim.triton.kernels import JITFunction, KernelInterface, constexpr_function, jit
from npusim.triton.tuning import Config, autotune, heuristics
from npusim.triton.values import LANGUAGE, tensor

from ._driver import Backend, Driver, GPUTarget, do_bench

__version__ = "3.2.0"
__all__ = [
    *("CompilationError", "Config", "JITFunction", "KernelInterface", "OutOfResources", "TritonError", "autotune"),
    *("cdiv", "constexpr_function", "heuristics", "jit", "next_power_of_2"),
]


@constexpr_function
def cdiv(x: int, y: int) -> int:
    return (x + y - 1) // y


@constexpr_function
def next_power_of_2(n: int) -> int:
    power = 1 if n > 0 else 0
    while power < n:  # Dynamo can trace this for a symbolic size
        power *= 2
    return power


def set_allocator(allocator: Any) -> None:
    """Descriptors need no scratch memory here."""


compile = control.not_simulated("compiling a kernel ahead of its launch")


def _module(name: str, names: dict[str, Any]) -> None:
    module = sys.modules[f"{__name__}.{name}"] = ModuleType(f"{__name__}.{name}")
    vars(module).update(names, __path__=[])
    parent, _, leaf = module.__name__.rpartition(".")
    setattr(sys.modules[parent], leaf, module)


def _public(module: ModuleType) -> dict[str, Any]:
    return {name: value for name, value in vars(module).items() if getattr(value, "__module__", "") == module.__name__}


_TYPES = {each.__name__: each for each in (types.dtype, types.pointer_type, types.block_type, types.constexpr, tensor)}
_CORE = LANGUAGE | types.SCALARS | _TYPES | {"PropagateNan": functions.PropagateNan}
del _CORE["to"]
_LIBDEVICE = functions.LIBDEVICE | {"flip": LANGUAGE["flip"]}
_ERRORS = _public(errors)
_RUNTIME = _public(kernels) | _public(tuning) | _ERRORS

# Release 3.2.0 has the extensions in `tl` and `extra.ascend`, and later ones in `extra.cann`.
for _name, _names in {
    "language": extensions.EXTENSIONS | _CORE,
    **dict.fromkeys(("language.core", "language.standard", "language.random"), _CORE),
    "language.math": _LIBDEVICE | {"cdiv": LANGUAGE["cdiv"]},
    **{f"language.extra{vendor}": {} for vendor in ("", ".ascend", ".cann")},
    **{f"language.extra{vendor}.libdevice": _LIBDEVICE for vendor in ("", ".ascend", ".cann")},
    "language.extra.cann.extension": extensions.EXTENSIONS,
    "runtime": _RUNTIME,
    "runtime.jit": _public(kernels),
    "runtime.autotuner": _public(tuning) | _ERRORS,
    "runtime.errors": _ERRORS,
    "runtime.driver": {"active": Driver()},
    "runtime.libentry": {"libentry": lambda: lambda kernel: kernel},  # it only makes the launch quicker
    "errors": _ERRORS,
    "compiler": _ERRORS | {"CompiledKernel": kernels.CompiledKernel, "compile": compile},
    "compiler.errors": _ERRORS,
    "compiler.compiler": {"CompiledKernel": kernels.CompiledKernel, "triton_key": lambda: f"npusim-{__version__}"},
    "backends": {"backends": {"ascend": Backend(compile, Driver)}},
    "backends.compiler": {"GPUTarget": GPUTarget, "AttrsDescriptor": compile},  # Inductor imports it
    "experimental": {},  # vllm-ascend puts its own `gluon` in it
    "testing": {"do_bench": do_bench},
}.items():
    _module(_name, _names)
vars(sys.modules[f"{__name__}.runtime.driver"])["driver"] = sys.modules[f"{__name__}.runtime.driver"]
_module("language.extra.kernels", {"gather_2d_simd": importlib.import_module(f"{__name__}._kernels").gather_2d_simd})
