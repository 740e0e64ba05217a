"""What goes wrong in silence with the fused optimisers."""

from npusim.rules.rule import Rule

STALE_GRADIENTS = Rule(
    "optim.stale_gradients",
    "A fused optimiser steps with the gradient tensors that it found first, and never sees later ones",
    "Call optimizer.zero_grad(), not model.zero_grad(), and give every parameter a gradient before the first step.",
    "pytorch:torch_npu/optim/npu_fused_optim_base.py",
    severity="warning",
)
