"""Steps that only we take, to differentiate an operator which the chip runs whole. No rule applies to them."""

import torch

OPERATORS = (
    "aten::_scaled_dot_product_flash_attention_for_cpu",
    "aten::_scaled_dot_product_flash_attention_for_cpu_backward",
    "aten::_weight_norm_interface_backward",
)
# Of slogdet and fftshift. Where a program makes these nodes by itself, its forward call has been checked already.
_NODES = ("LinalgSlogdetBackward0", "RollBackward0")


def under_way() -> bool:
    node = torch._C._current_autograd_node()
    return node is not None and node.name() in _NODES
