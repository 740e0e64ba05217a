"""Tells Dynamo about the device, its backends and how to trace `torch.npu`. Runs once Dynamo is loaded."""

import contextlib
import functools
import importlib
import pkgutil
from collections.abc import Callable
from typing import Any

import torch
from torch._dynamo import device_interface, trace_rules

import npusim
from npusim.integration.patches import compiler
from torch_npu import npu


class NpuInterface(device_interface.DeviceInterface):
    device, Event, Stream = npu.device, npu.Event, npu.Stream  # type: ignore[assignment]

    class Worker:
        set_device = staticmethod(npu.set_device)
        current_device = staticmethod(npu.current_device)
        get_device_properties = staticmethod(npu.get_device_properties)

    exchange_device = maybe_exchange_device = staticmethod(npu._exchange_device)  # type: ignore[assignment]
    get_compute_capability = staticmethod(npu.get_device_name)  # type: ignore[assignment]


def _register_device() -> None:
    for name in (
        *("current_device", "set_device", "device_count", "is_available", "get_device_properties", "is_bf16_supported"),
        *("stream", "current_stream", "set_stream", "synchronize", "memory_allocated"),
    ):
        setattr(NpuInterface, name, staticmethod(getattr(npu, name)))
    for device in ("npu", *(f"npu:{index}" for index in range(npu.device_count()))):
        device_interface.register_interface_for_device(device, NpuInterface)


def _compile_with(package: str, graph: torch.fx.GraphModule, inputs: list[Any], **settings: Any) -> Callable[..., Any]:
    return importlib.import_module(f"torch_npu.dynamo.{package}").get_npu_backend()(graph, inputs, **settings)


def _register_backends() -> None:
    torch._dynamo.register_backend(functools.partial(_compile_with, "torchair"), "npu")
    torch._dynamo.register_backend(functools.partial(_compile_with, "npugraph_ex"), "npugraph_ex")
    # Upstream's gives up on whatever it cannot capture, so it refuses nothing that eager mode accepts.
    torch._dynamo.register_backend(lambda graph, inputs: graph.forward, "npugraphs")


def _register_tracing() -> None:
    # After a graph break, Dynamo would compile the simulator itself. It must trace a Triton kernel's launcher.
    layers = (found.name for found in pkgutil.iter_modules(npusim.__path__, "npusim.") if found.ispkg)
    for package in {*layers, "torch_npu.npu"} - {"npusim.triton"}:
        trace_rules.add(package)
    for constant in (
        *(npu.is_available, npu.is_initialized, npu.device_count, npu.is_bf16_supported, npu.get_device_name),
        *(npu.get_device_properties, npu.get_device_capability, npu.get_soc_version, npu.is_jit_compile_false),
    ):
        torch.compiler.substitute_in_graph(constant, can_constant_fold_through=True)(constant)  # type: ignore[arg-type]
    equivalents: dict[Any, Callable[..., Any]] = {
        npu.current_device: lambda: torch.accelerator.current_device_index(),
        npu.current_stream: lambda device=None: torch.accelerator.current_stream(*_if_given(device)),
        npu.synchronize: lambda device=None: torch.accelerator.synchronize(*_if_given(device)),
        npu.stream: lambda stream: contextlib.nullcontext() if stream is None else stream,
        npu.super_kernel_scope_begin: lambda scope_name=None: torch.ops.npu.super_kernel_scope_begin(scope_name),
        npu.super_kernel_scope_end: lambda scope_name=None: torch.ops.npu.super_kernel_scope_end(scope_name),
    }
    for function, equivalent in equivalents.items():
        torch.compiler.substitute_in_graph(function)(equivalent)
    torch._dynamo.substitute_in_graph(npu.amp.autocast, is_embedded_type=True, skip_signature_check=True)(_autocast)


def _if_given(device: Any) -> tuple[Any, ...]:
    return () if device is None else (torch.device("npu", device) if isinstance(device, int) else device,)


def _autocast(enabled: bool = True, dtype: torch.dtype = torch.float16, cache_enabled: bool = True) -> Any:
    return torch.autocast("npu", dtype, enabled, cache_enabled)


_register_device()
_register_backends()
_register_tracing()
compiler.apply_to_dynamo(npu)
