"""Makes `npu` a PyTorch device. Everything that npusim registers is listed here, in order."""

import os
from collections.abc import Callable
from types import ModuleType

import torch

from npusim.device import dry_runs, formats, memory, plans, runtime, streams
from npusim.device.core import bridge
from npusim.graphs import capture, replay, segments, tasks
from npusim.hccl import backend as hccl_backend
from npusim.hccl import dispatch as hccl_dispatch
from npusim.integration import adapters, catalogue
from npusim.integration.imports import when_imported
from npusim.integration.patches import compiler, eager, extensions, groups
from npusim.ops import availability, defects, flops, optimiser_steps, registration, registry, repeats
from npusim.ops.aten import (
    accumulation,
    autocast,
    dispatch,
    half_precision,
    older_kernels,
    outlines,
    quantized,
    rescue,
    sparse,
    stand_ins,
    whole,
    zeros,
)
from npusim.ops.aten.rules import copies, fallbacks, float64, internal_formats, kernels, saturation, situations
from npusim.ops.aten.wrappers import declaration as wrappers
from npusim.ops.attention import arguments as attention_arguments
from npusim.ops.attention.atb import rank as atb_rank
from npusim.rules import switches
from npusim.target import errors, machine

# What sees a call before it runs. The first refusal is the one that the user gets.
_CHECKS: tuple[plans.CheckSource, ...] = (
    # Does the chip take it?
    float64.checks,
    wrappers.checks,
    atb_rank.checks,
    copies.checks,
    fallbacks.checks,
    availability.checks,
    kernels.checks,
    internal_formats.checks,
    attention_arguments.host_length_checks,
    defects.checks,
    # Does it take it now?
    streams.checks,
    replay.checks,
    capture.checks,
    runtime.checks,
    # What does it take besides its results?
    optimiser_steps.checks,
)

# No two of these set the same field for one operator, but `repeats` and the last wrap what others chose.
_PLANNERS: tuple[plans.Planner, ...] = (
    # What comes out?
    dispatch.edit_plan,
    registry.edit_plan,
    dry_runs.edit_plan,
    outlines.edit_plan,
    # What does it cost?
    flops.edit_plan,
    older_kernels.edit_plan,
    # What are the values?
    repeats.edit_plan,
    stand_ins.edit_plan,
    whole.edit_plan,
    accumulation.edit_plan,
    half_precision.edit_plan,
    rescue.edit_plan,
    saturation.edit_plan,
    zeros.edit_plan,
    # Where does upstream's wrapper differ from all that?
    wrappers.edit_plan,
)

# What the core asks of Python.
_CALLBACKS: dict[str, Callable[..., object]] = {
    "start": runtime.start,
    "plan": plans.make_plan,
    "check": plans.run_checks,
    "meter": plans.run_meter,
    "proxy": plans.declare_proxy,
    "consult": situations.consult,
    "stream_action": streams.stream_action,
    "is_capturing": streams.is_capturing,
    "allocation_stack": memory.allocation_stack,
    "drop_internal_format": formats.cast_in_place,
    "empty_in_format": formats.empty_like,
    "view_source": formats.view_source,
    "format_metadata": formats.saved_metadata,
    "restore_format": formats.restore,
    "allocate_slot": segments.allocate_slot,
    "copy_result": tasks.copy_result,
}


def _register_operators() -> None:
    catalogue.load()
    for declared in registry.OPERATORS.values():
        registration.register(declared)
    registry.on_declared = registration.register
    for module in (
        autocast,
        quantized,
        sparse,
        whole,
        wrappers,
        dispatch,
    ):  # `dispatch` takes the overloads that are left
        module.register()


def _add_to_fake_backend(module: ModuleType) -> None:
    torch.distributed.Backend.backend_capability["fake"].append("npu")


def start(device_module: ModuleType, distributed: ModuleType) -> None:
    """`device_module` becomes `torch.npu`, and `torch.distributed` gets some names of `distributed`."""
    machine.chip()  # a bad setting is reported at import
    machine.capacity()
    runtime.visible_devices()
    torch.version.cann = machine.cann()  # type: ignore[attr-defined]
    errors.current_device = runtime.device_in_use
    os.register_at_fork(after_in_child=runtime.after_fork)
    bridge.callbacks.update(_CALLBACKS)
    plans.check_sources[:0], plans.planners[:0] = _CHECKS, _PLANNERS
    torch.utils.rename_privateuse1_backend("npu")
    torch._register_device_module("npu", device_module)
    torch.utils.generate_methods_for_privateuse1_backend(for_storage=True)
    torch.distributed.Backend.register_backend("hccl", hccl_backend.create_backend, extended_api=True, devices=["npu"])
    _register_operators()
    eager.apply(distributed)
    compiler.apply()
    extensions.apply()
    when_imported("torch.testing._internal.distributed.fake_pg", _add_to_fake_backend)
    adapters.load_with_their_projects()
    hccl_backend.before_first_group.extend((hccl_dispatch.install, groups.apply_for_hccl))
    if switches.disabled():
        switches.validate(catalogue.every_rule())
