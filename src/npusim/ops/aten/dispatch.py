"""Which ATen operators reach the boxed kernel, where their tensors may be, and how their results are laid out."""

import torch

from npusim.device.calls import find_schema
from npusim.device.core import native
from npusim.device.plans import DeviceCheck, Plan
from npusim.ops.aten import support
from npusim.ops.aten.stand_ins import STAND_INS
from npusim.rules import switches


def _names(overloads: str) -> list[str]:
    return [f"aten::{overload}" for overload in overloads.split()]


# Their CPU kernels only arrange sizes, strides and storages, so they serve device tensors as they are.
_GEOMETRY = _names("unfold view_as_real view_as_complex set_.source_Storage set_.source_Tensor is_set_to")

# Composites that would otherwise look for a kernel of the backend's own, or dispatch many times.
_ALWAYS_BOXED = _names("copy_ convolution _convolution convolution_backward")

# Composites about placement or about the tensor itself, not its values.
_NEVER_BOXED = _names("_lazy_clone _pin_memory is_pinned resize_as_ _pack_padded_sequence")

_HOST_ARGUMENTS = {
    "indices": _names("index.Tensor index.Tensor_out index_put index_put_ _index_put_impl_ _unsafe_index.Tensor"),
    "scalars": _names(
        "_foreach_addcdiv.Tensor _foreach_addcdiv_.Tensor _foreach_addcmul.Tensor _foreach_addcmul_.Tensor"
    ),
    "input_lengths": _names("_ctc_loss.Tensor _ctc_loss_backward.Tensor"),
    "target_lengths": _names("_ctc_loss.Tensor _ctc_loss_backward.Tensor"),
}

# A list may span devices, and is then taken a tensor at a time. A CPU tensor may be written at indices on a card.
_MAY_LEAVE_CARD = ("aten::_foreach_", "aten::index_put", "aten::_index_put_impl_")

# Results of these keep the strides of an input on the chip too, or are read by strides in torch's own code.
_KEEP_STRIDES = ("aten::linalg_", "aten::_linalg_", "aten::_fft_", "aten::_foreach_copy")

# It runs where the chip runs its fused attention.
_FUSED_ATTENTION = "aten::_scaled_dot_product_flash_attention_for_cpu"


def _is_boxable(name: str) -> bool:
    """Whether a composite is the same on twins: it is no view, no factory, and draws no hidden random numbers."""
    schema = find_schema(name)
    kinds = [str(argument.type) for argument in schema.arguments]
    is_view = any(result.alias_info and not result.alias_info.is_write for result in schema.returns)
    if is_view or name in _NEVER_BOXED or "Optional[Device]" in kinds:
        return False
    packet, _, overload = name.partition(".")
    tags = torch._C._get_operation_overload(packet, overload)[2]
    hidden_randomness = torch.Tag.nondeterministic_seeded in tags and "Optional[Generator]" not in kinds
    return not hidden_randomness and torch.Tag.inplace_view not in tags


def register() -> None:
    composites = set(torch._C._dispatch_get_registrations_for_dispatch_key("CompositeExplicitAutograd"))
    whole = [name for name in support.having("kernel") if name in composites and _is_boxable(name)]
    native.borrow_kernels(_GEOMETRY, "PrivateUse1", "CPU")
    native.box_operators([*whole, *_ALWAYS_BOXED, *STAND_INS])
    native.check_composites(support.having("whole"))


def _has_contiguous_results(name: str) -> bool:
    """Upstream's wrappers allocate their results so. Those of a structured operator, such as `gelu`, torch lays out."""
    if name.startswith(_FUSED_ATTENTION):
        return not switches.all_off()
    traits = support.traits(name)
    return "kernel" in traits and "structured" not in traits and not name.startswith(_KEEP_STRIDES)


def edit_plan(name: str, plan: Plan) -> None:
    if not name.startswith("aten::"):
        return
    traits = support.traits(name)
    if name == "aten::copy_" or name.startswith("aten::_foreach_copy") or traits == {"fallback"}:
        plan.device_check = DeviceCheck.NONE
    elif "same-device" in traits:
        plan.device_check = DeviceCheck.STRICT
    plan.host_arguments = tuple(argument for argument, names in _HOST_ARGUMENTS.items() if name in names)
    plan.may_leave_card = name.startswith(_MAY_LEAVE_CARD)
    plan.contiguous_results = _has_contiguous_results(name)
    plan.fresh_results = not find_schema(name).returns  # torch bumps no versions for these
