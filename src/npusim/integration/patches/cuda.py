"""The changes that make a CUDA program use the NPU: those of upstream's `transfer_to_npu`, and no more."""

import functools
import inspect
import re
from collections.abc import Callable, Iterable
from types import ModuleType
from typing import Any

import torch
import torch._dynamo  # it must see the real torch.cuda
import torch.distributed as dist
from torch.nn.parameter import UninitializedTensorMixin  # type: ignore[attr-defined]
from torch.utils import _triton
from torch.utils._device import DeviceContext, _device_constructors

from npusim.hccl.backend import ProcessGroupHCCL
from npusim.integration import porting
from npusim.integration.imports import when_imported
from npusim.integration.patches import Function

_DEVICE = re.compile(r"cuda(:\d+)?")
_DEVICE_KEYWORDS = ("device", "device_type", "device_id", "device_ids", "map_location")

# module: the callables in it whose device arguments are rewritten. A release of torch may lack some.
_TAKING_DEVICES = {
    "torch": """
        arange as_tensor bartlett_window blackman_window empty empty_like empty_quantized empty_strided eye from_file
        frombuffer full full_like hamming_window hann_window kaiser_window linspace logspace normal ones ones_like rand
        rand_like randint randint_like randn randn_like randperm range scalar_tensor sparse_compressed_tensor
        sparse_coo_tensor sparse_csr_tensor tensor tril_indices triu_indices zeros zeros_like fft.fftfreq fft.rfftfreq
        get_device_module load set_default_device UntypedStorage.__new__ autocast.__init__ Tensor.to Tensor.pin_memory
        Tensor.new_empty Tensor.new_empty_strided Tensor.new_full Tensor.new_ones Tensor.new_tensor Tensor.new_zeros
        nn.Module.to nn.Module.to_empty nn.parallel.DistributedDataParallel.__init__
        autograd.profiler_util.Kernel.__new__
    """,
    "torch.cuda": """
        caching_allocator_alloc can_device_access_peer current_stream default_stream device.__init__
        get_device_capability get_device_name get_device_properties max_memory_allocated max_memory_reserved
        mem_get_info memory_allocated memory_reserved memory_stats memory_summary reset_max_memory_allocated
        reset_max_memory_cached reset_peak_memory_stats set_device set_per_process_memory_fraction synchronize
        utilization memory._record_memory_history memory._snapshot
    """,
    "torch.distributed": "init_process_group ProcessGroup._get_backend",
    "torch.distributed.device_mesh": "DeviceMesh.__init__ init_device_mesh",
    "torch.distributed.fsdp": "FullyShardedDataParallel.__init__",
    "torch.distributed.pipelining.stage": "PipelineStage.__init__ build_stage",
    "torch.utils.cpp_extension": "include_paths",
}

# module: the callables in it that choose between CUDA and the NPU themselves, and so must be told the truth.
_KNOWING_NPUS = {
    "accelerate.commands.config.default": "write_basic_config",
    "accelerate.commands.env": "env_command",
    "accelerate.launchers": "notebook_launcher",
    "accelerate.state": "PartialState._prepare_backend",
    "accelerate.utils.bnb": "get_quantized_model_device_map load_and_quantize_model",
    "accelerate.utils.environment": "override_numa_affinity",
    "accelerate.utils.imports": "is_cuda_available",
    "accelerate.utils.megatron_lm": "initialize",
    "accelerate.utils.modeling": "get_max_memory",
    "peft.utils.other": "infer_device",
    "transformers.trainer": "Trainer._load_rng_state Trainer._save_rng_state",
    "transformers.trainer_utils": "TrainerMemoryTracker.start",
    "transformers.training_args": "TrainingArguments.__post_init__",
    "transformers.utils.import_utils": """
        is_bitsandbytes_available is_causal_conv1d_available is_flash_attn_2_available is_mamba_ssm_available
        is_torch_bf16_gpu_available is_torch_cuda_available is_torch_tf32_available
    """,
    "trl.import_utils": "is_bitsandbytes_available",
    "trl.trainer.utils": "get_kbit_device_map",
}

_cuda_is_available = torch.cuda.is_available


def _moved(value: Any) -> Any:
    """`value`, with the NPU wherever it names a CUDA device."""
    if isinstance(value, torch.device) and value.type == "cuda":
        return torch.device("npu", value.index)
    if isinstance(value, str) and value.startswith("cuda") and _DEVICE.fullmatch(value):
        return "npu" + value[4:]
    if type(value) is dict:
        return {_moved(key): _moved(item) for key, item in value.items()}
    return value


def _moved_arguments(args: Iterable[Any], kwargs: dict[str, Any]) -> tuple[list[Any], dict[str, Any]]:
    for name in _DEVICE_KEYWORDS:
        if name in kwargs:
            value = kwargs[name]
            kwargs[name] = [_moved(item) for item in value] if isinstance(value, (list, tuple)) else _moved(value)
    return [_moved(value) for value in args], kwargs


def _names_cuda(value: Any) -> bool:
    return isinstance(value, (str, torch.device)) and _moved(value) is not value


def _with_npu_devices(function: Function) -> Function:
    name = re.sub(r"^_VariableFunctionsClass|^TensorBase|\.__(init|new)__$", "", function.__qualname__).strip(".")

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if porting.sink and any(map(_names_cuda, (*args, *kwargs.values()))):
            porting.redirected(f'"cuda" -> "npu" in {name}')
        moved, kwargs = _moved_arguments(args, kwargs)
        return function(*moved, **kwargs)

    return call


def _with_hccl(function: Function) -> Function:
    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        bound = inspect.signature(function).bind(*args, **kwargs)
        if isinstance(backend := bound.arguments.get("backend"), str):
            if "nccl" in backend:
                porting.redirected("the backend nccl -> hccl")
            bound.arguments["backend"] = backend.replace("nccl", "hccl").replace("cuda", "npu")
        return function(*bound.args, **bound.kwargs)

    return call


def _with_real_cuda(function: Function) -> Function:
    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        redirected, torch.cuda.is_available = torch.cuda.is_available, _cuda_is_available
        try:
            return function(*args, **kwargs)
        finally:
            torch.cuda.is_available = redirected

    vars(call).update({name: getattr(function, name) for name in dir(function) if name.startswith("cache_")})
    return call


def _wrap(wrapper: Callable[[Function], Function], paths: str, module: ModuleType) -> None:
    for path in paths.split():
        *parents, name = path.split(".")
        owner: Any = module
        for parent in parents:
            owner = getattr(owner, parent, None)
        if hasattr(owner, name):
            setattr(owner, name, wrapper(getattr(owner, name)))


def _taking_cuda_devices(base: type) -> type:
    """A stand-in for a C++ class, whose constructor cannot be wrapped in place."""

    class Transparent(type(base)):  # type: ignore[misc]
        def __instancecheck__(cls, instance: object) -> bool:
            return isinstance(instance, base) if cls is stand_in else super().__instancecheck__(instance)

    def construct(cls: type, *args: Any, **kwargs: Any) -> Any:
        return _with_npu_devices(base.__new__)(base if cls is stand_in else cls, *args, **kwargs)

    stand_in = Transparent(base.__name__, (base,), {"__new__": construct, "__module__": "torch"})
    return stand_in


def _copy(names: Iterable[str], source: ModuleType, target: ModuleType) -> None:
    for name in names:
        setattr(target, name, getattr(source, name))


def settle_triton_probes() -> None:
    """torch caches these answers. Later they would ask the NPU for a compute capability."""
    for name in dir(_triton):
        if name.startswith("has_triton"):
            getattr(_triton, name)()


def _redirect_cuda(npu: Any) -> None:
    settle_triton_probes()
    shared = (name for name in (*torch.cuda.__all__, *dir(npu)) if not name.startswith("_") and hasattr(npu, name))
    _copy([name for name in shared if not inspect.ismodule(getattr(npu, name))], npu, torch.cuda)
    _copy(("_record_memory_history", "_snapshot", "_dump_snapshot"), npu.memory, torch.cuda.memory)
    _copy(npu.random.__all__, npu.random, torch.cuda.random)
    _copy((*npu.amp.__all__, "autocast_mode", "common", "grad_scaler"), npu.amp, torch.cuda.amp)
    vars(torch.cuda).update(CUDAGraph=npu.NPUGraph, DoubleTensor=npu.FloatTensor)
    npu._lazy_call(lambda: vars(torch.cuda).update(default_generators=npu.default_generators))
    vars(torch).update(Generator=_taking_cuda_devices(torch.Generator), Event=_taking_cuda_devices(torch.Event))
    owner: Any
    for owner in (torch.Tensor, torch.nn.Module):
        owner.cuda = owner.npu
    for owner in (torch.Tensor, torch.storage.TypedStorage):
        owner.is_cuda = owner.is_npu


def _redirect_devices() -> None:
    _device_constructors()  # torch caches this set, and it must hold the originals
    _wrap(_with_npu_devices, "__init__", DeviceContext)  # type: ignore[arg-type]
    for wrapper, table in ((_with_npu_devices, _TAKING_DEVICES), (_with_real_cuda, _KNOWING_NPUS)):
        for module, paths in table.items():
            when_imported(module, functools.partial(_wrap, wrapper, paths))
    UninitializedTensorMixin._allowed_methods.extend([torch.Tensor.to, torch.Tensor.cuda])


def _redirect_nccl() -> None:
    _wrap(_with_hccl, "init_process_group distributed_c10d._new_group_with_tag", dist)
    dist.Backend.default_device_backend_map.pop("cuda", None)
    vars(dist).update(is_nccl_available=dist.is_hccl_available, ProcessGroupNCCL=ProcessGroupHCCL)  # type: ignore[attr-defined]


def _redirect_profiler(profiler: Any) -> None:
    _copy(("profile", "schedule", "tensorboard_trace_handler", "ProfilerAction"), profiler, torch.profiler)
    profiler.ProfilerActivity.CUDA = profiler.ProfilerActivity.PrivateUse1


def _unscripted(obj: Any, *args: Any, **kwargs: Any) -> Any:
    return obj


def apply(npu: ModuleType, profiler: ModuleType) -> None:
    _redirect_cuda(npu)
    _redirect_devices()
    _redirect_nccl()
    _redirect_profiler(profiler)
    vars(torch.jit).update(script=_unscripted, script_method=_unscripted)
