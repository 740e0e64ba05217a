"""The operators whose repeated calls the core makes without Python, as device/recipes.py describes."""

from npusim.device.plans import Plan
from npusim.device.recipes import Repeatable
from npusim.ops.registry import OPERATORS

# What every layer of a model calls. None of their bodies communicates, keeps state or reads a setting.
FAMILIES = ("activations", "attention", "caches", "matmul", "moe", "norms", "quant", "rotary")


def edit_plan(name: str, plan: Plan) -> None:
    if (declared := OPERATORS.get(name)) and (declared.repeatable or declared.family in FAMILIES):
        plan.stand_in = Repeatable(declared.run)
