"""What goes wrong in silence with the fused optimisers."""

from npusim.rules.rule import Rule

STALE_GRADIENTS = Rule(
    "optim.stale_gradients",
    "A fused optimiser steps with the gradient tensors that it found first, and never sees later ones",
    "Call optimizer.zero_grad(), not model.zero_grad(), and give every parameter a gradient before the first step.",
    "pytorch:torch_npu/optim/npu_fused_optim_base.py",
    severity="warning",
    proof="""
        model = torch.nn.Linear(4, 4).npu()
        optimizer = torch_npu.optim.NpuFusedSGD(model.parameters(), lr=0.1)
        for step in range(2):
            <<model|optimizer>>.zero_grad()
            model(f32(4)).sum().backward()
            optimizer.step()
    """,
)
