"""The limit on rank that every ATB operator shares, whatever its family."""

from npusim.core.plans import Judge, Plan, planner
from npusim.ops.registry import Arguments, tensors_in
from npusim.rules.rule import Rule

_MOST = 8
_RANK = Rule(
    "atb.rank",
    f"ATB's operators take tensors of at most {_MOST} dimensions",
    "Merge the leading dimensions.",
    "op-plugin:test/test_custom_ops/test_atb_quant_per_tensor.py",
)


def _refuse(arguments: Arguments) -> None:
    rank = max(tensor.dim() for tensor in tensors_in(list(arguments.values())))
    _RANK.broken(f"ATB tensor supports at most {_MOST} dimensions, but got {rank}")


@planner
def _plan_rank(name: str, plan: Plan) -> None:
    if name.startswith("atb::"):
        plan.judges.append(Judge(_refuse, above_rank=_MOST))
