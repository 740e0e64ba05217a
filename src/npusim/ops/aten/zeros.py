"""Large zeros cost the host nothing until they are written, so a cache may fill a card that is larger than the host."""

import torch

from npusim.device.plans import Plan


def edit_plan(name: str, plan: Plan) -> None:
    if name == "aten::zero_":
        plan.stand_in = torch.ops.npusim.zero_pages_.default
