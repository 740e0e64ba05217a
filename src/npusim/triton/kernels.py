"""`@triton.jit`, and the decorators that choose a kernel's constants. Dynamo traces all of a launch's Python here."""

import functools
import inspect
import operator
import types as python_types
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from npusim.triton import launch, types
from npusim.triton.errors import CompileTimeAssertionFailure
from npusim.triton.frontend import survey_call
from npusim.triton.state import state
from npusim.triton.syntax import Source, is_constant

# They tune the chip's compiler. A launch takes them, and they change no value.
OPTIONS = frozenset(
    """
    add_auto_scheduling allow_fp8e4nv allowed_dot_input_precisions arch auto_blockify_size auto_tile_and_bind_subblock
    auto_vectorize_v2_max_fused_ops_num bisheng_options cluster_dims compile_mode compile_on_910_95 debug
    default_dot_input_precision deprecated_fp8_dtypes disable_auto_inject_block_sync disable_fma
    disable_size_align_for_cast disable_tightly_coupled_buffer_reuse enable_auto_bind_sub_block enable_auto_vectorize_v2
    enable_bishengir_simt_optimization enable_cce_vf_auto_sync enable_cce_vf_remove_membar enable_drop_unit_dims
    enable_flatten enable_fp_fusion enable_hivm_auto_cv_balance enable_mask_fallback_conversion enable_mixed_cv
    enable_nd2nz_on_vector enable_persistent enable_select_analysis enable_simt_reorder_instruction
    enable_sync_block_lock enable_ubuf_saving enable_vf_fusion enable_warp_specialization extern_libs force_simt_only
    force_simt_template hfusion_enable_multiple_consumer_fusion inject_barrier_all inject_block_all kernel_name
    limit_auto_multi_buffer_of_local_buffer limit_auto_multi_buffer_only_for_local_buffer llvm_version
    max_num_imprecise_acc_default maxnreg mix_mode multibuffer num_buffers_warp_spec num_consumer_groups num_ctas
    num_stages num_warps optimize_dynamic_offset optimize_epilogue parallel_mode prevec_max_fused_ops_num
    reg_dec_producer reg_inc_consumer sanitize_overflow set_workspace_multibuffer shared_mem_dynamic_size
    simt_stack_limit stream supported_fp8_dtypes sync_solver tile_mix_cube_loop tile_mix_vector_loop unit_flag
    use_bytecode vf_merge_level warp_size
    """.split()  # noqa: SIM905
)

_functions: list["JITFunction"] = []
_forms: dict[Any, int] = {}


def _constant_result(function: Callable[..., Any]) -> Callable[..., Any]:
    """`torch.compiler.assume_constant_result`, which would import Dynamo."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


@_constant_result
def _form_number(number: int, parts: tuple[launch.Part, ...], options: tuple[tuple[str, Any], ...]) -> int:
    key = number, parts, options
    if key not in _forms:
        kernel = _functions[number]
        named = dict(zip(kernel.arg_names, parts))
        settings = {"debug": kernel.debug, **dict(options)}
        launch.FORMS.append(launch.Form(kernel.source, named, kernel.annotated, kernel.unspecialised, settings))
        _forms[key] = len(launch.FORMS) - 1
    return _forms[key]


@_constant_result
def _compiles(number: int, dtypes: tuple[torch.dtype, ...], integers: int, floats: int) -> bool:
    form, tensors = launch.FORMS[number], [python_types.SimpleNamespace(dtype=dtype) for dtype in dtypes]
    try:
        survey = launch.survey_of(form, tensors, [2] * integers, [0.0] * floats)
    except CompileTimeAssertionFailure:
        return False
    return not any(rule.active for rule, _ in launch.refusals(form, survey))


def _part(name: str, value: Any, is_fixed: bool, lists: tuple[list[Any], list[Any], list[Any]]) -> launch.Part:
    """Describes an argument, and puts what is not constant in the list of tensors, integers or floats."""
    value = value.item() if isinstance(value, np.generic) else value
    if isinstance(value, types.constexpr):
        value, is_fixed = value.value, True
    if isinstance(value, (tuple, list)):
        return "tuple", tuple([_part(name, each, is_fixed, lists) for each in value])
    if isinstance(value, torch.Tensor):
        lists[0].append(value)
        return ("tensor",)
    if is_fixed or value is None or isinstance(value, (str, types.dtype, JITFunction)):
        if isinstance(value, bool):
            return "constant", "bool", bool(value)
        return ("constant", "int", operator.index(value)) if isinstance(value, int) else ("constant", "other", value)
    if not isinstance(value, (int, float)):
        raise TypeError(f"Unsupported type {type(value)} for the argument {name}. Pass a tensor or a number.")
    if isinstance(value, float):
        lists[2].append(value)
        return ("float",)
    is_huge = not torch.compiler.is_compiling() and value >= 2**63
    lists[1].append(value - 2**64 if is_huge else int(value))
    return ("bool" if isinstance(value, bool) else "uint64" if is_huge else "int",)


class KernelInterface:
    """`kernel[grid](...)` launches it."""

    arg_names: list[str]

    def run(self, *args: Any, grid: Any, warmup: bool = False, **kwargs: Any) -> Any:
        raise NotImplementedError

    def accepts(self, *args: Any, **kwargs: Any) -> bool:
        """Whether the chip's compiler takes the kernel with these arguments."""
        raise NotImplementedError

    def __getitem__(self, grid: Any) -> Callable[..., Any]:
        return lambda *args, **kwargs: self.run(*args, grid=grid, **kwargs)

    def warmup(self, *args: Any, grid: Any, **kwargs: Any) -> Any:
        """Compile and do not launch. A dtype may stand for a tensor."""
        given = [torch.empty(0, dtype=each, device="npu") if isinstance(each, torch.dtype) else each for each in args]
        return self.run(*given, grid=grid, warmup=True, **kwargs)


class CompiledKernel:
    """What a launch returns. It can be launched again, with or without its constants."""

    def __init__(self, kernel: "JITFunction", constants: dict[str, Any]) -> None:
        self.name, self._kernel, self._constants = kernel.name, kernel, constants

    def _init_handles(self) -> None:
        """There is no binary to load."""

    def __getitem__(self, grid: Any) -> Callable[..., Any]:
        def run(*args: Any) -> None:
            names = self._kernel.arg_names
            names = names if len(args) == len(names) else [name for name in names if name not in self._constants]
            self._kernel.run(grid=grid, **self._constants | dict(zip(names, args, strict=True)))

        return run

    @property
    def asm(self) -> None:
        raise NotImplementedError("npusim does not simulate the compiler's intermediate forms: it compiles nothing.")


def _annotated_type(annotation: Any) -> types.dtype | None:
    if isinstance(annotation, str):
        name = annotation.rpartition(".")[2]
        name = {"i": "int", "u": "uint"}[name[0]] + name[1:] if name[1:].isdigit() and name[0] in "iu" else name
        return types.SCALARS.get(name) or types.BY_NAME.get(name)
    return annotation if type(annotation) is types.dtype else None


class JITFunction(KernelInterface):
    """`do_not_specialize_on_alignment`, `noinline` and the names for the profiler change only the chip's code."""

    def __init__(
        self,
        fn: Callable[..., Any],
        version: Any = None,
        do_not_specialize: Sequence[int | str] | None = None,
        do_not_specialize_on_alignment: Sequence[int | str] | None = None,
        debug: bool | None = None,
        noinline: bool | None = None,
        repr: Any = None,
        launch_metadata: Any = None,
    ) -> None:
        functools.update_wrapper(self, fn, updated=())
        self.fn, self.name, self.debug, self.source = fn, fn.__name__, debug, Source(fn)
        self.src, self.signature = self.source.text, inspect.signature(fn)
        parameters = self.signature.parameters
        self.arg_names = list(parameters)
        self.constants = [name for name, each in parameters.items() if is_constant(each.annotation)]
        self.defaults = {name: each.default for name, each in parameters.items() if each.default is not each.empty}
        self.annotated = {name: kind for name, each in parameters.items() if (kind := _annotated_type(each.annotation))}
        self.unspecialised = frozenset(
            self.arg_names[at] if isinstance(at, int) else at for at in do_not_specialize or ()
        )
        self.number = len(_functions)
        _functions.append(self)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if state.survey:
            return survey_call(self.source, args, kwargs)
        if not state.execution:
            raise RuntimeError(
                f"Cannot call @triton.jit'd outside of the scope of a kernel. Launch it: {self.name}[grid](...)"
            )
        return launch.runnable(self.source)(*args, **kwargs)

    def __repr__(self) -> str:
        return f"JITFunction({self.fn.__module__}:{self.fn.__qualname__})"

    def _bind(self, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[dict[str, Any], int, Any]:
        """The arguments by name, the number of their form, and the lists that the operator takes."""
        given = dict(zip(self.arg_names, args))
        if len(args) > len(self.arg_names) or [name for name in kwargs if name in given]:
            raise TypeError(f"{self.name} takes {self.arg_names}, but got {len(args)} arguments and {list(kwargs)}")
        given = {**self.defaults, **given, **kwargs}
        for name in self.arg_names:
            if name not in given:
                raise TypeError(f"{self.name} is missing the argument {name!r}")
        for name in kwargs:
            if name not in self.arg_names and name not in OPTIONS:
                raise KeyError(f"Keyword argument {name} was specified but unrecognised")
        arguments = {name: given[name] for name in self.arg_names}
        lists: tuple[list[Any], list[Any], list[Any]] = [], [], []
        parts = tuple([_part(name, value, name in self.constants, lists) for name, value in arguments.items()])
        read = ("debug", "force_simt_only", "compile_mode")
        options = tuple([(name, given[name]) for name in read if name in given and name not in arguments])
        return arguments, _form_number(self.number, parts, options), lists

    def accepts(self, *args: Any, **kwargs: Any) -> bool:
        _, form, (tensors, integers, floats) = self._bind(args, kwargs)
        return _compiles(form, tuple([each.dtype for each in tensors]), len(integers), len(floats))

    def run(self, *args: Any, grid: Any, warmup: bool = False, **kwargs: Any) -> CompiledKernel:
        arguments, form, (tensors, integers, floats) = self._bind(args, kwargs)
        if warmup:
            launch.survey_of(launch.FORMS[form], tensors, integers, floats)
        else:
            sizes = grid(arguments) if callable(grid) else grid
            if not isinstance(sizes, (tuple, list)) or not 0 < len(sizes) <= 3:
                raise TypeError(f"the grid of {self.name} must be a tuple of one to three sizes, but is {sizes!r}")
            if not [each for each in tensors if not each.is_cpu]:  # the dispatcher needs one to find the device
                tensors.append(torch.empty(0, device="npu"))
            sizes = [int(size) if isinstance(size, torch.Tensor) else size for size in (*sizes, 1, 1)[:3]]
            torch.ops.npusim.triton_launch(form, tensors, integers, floats, sizes)
        return CompiledKernel(self, {name: arguments[name] for name in self.constants})


def jit(fn: Callable[..., Any] | None = None, **options: Any) -> Any:
    return JITFunction(fn, **options) if fn else functools.partial(JITFunction, **options)


def constexpr_function(fn: Callable[..., Any]) -> Callable[..., Any]:
    """A Python function that kernels may call on constants."""
    fn.source = None  # type: ignore[attr-defined]
    return fn
