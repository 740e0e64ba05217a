"""The rules that come from an operator's own page."""

import torch

from npusim.numerics.dtypes import short_name
from npusim.rules.notices import warn_once
from npusim.rules.proof import Proof
from npusim.rules.rule import Rule
from npusim.target.chips import ALL_CHIPS, Family
from npusim.target.releases import ALL_RELEASES

_BETA = "\N{FULLWIDTH LEFT PARENTHESIS}beta\N{FULLWIDTH RIGHT PARENTHESIS}"
DOCSTRINGS = "op-plugin:codegen/templates/_op_plugin_docs.py"


def page(name: str, *, beta: bool = False) -> str:
    """The source string of op-plugin's page for an operator."""
    return f"op-plugin:docs/zh/custom_APIs/torch_npu/{_BETA if beta else ''}torch_npu-{name}.md"


def limit(
    rule_id: str,
    allowed: str,
    cure: str,
    chips: tuple[Family, ...] = ALL_CHIPS,
    source: str = "",
    *,
    releases: tuple[str, ...] = ALL_RELEASES,
    proof: Proof | str | None = None,
    status: int = 0,
) -> Rule:
    """`limit("npu_x.size", "needs ...", ...)` is a rule that the page of `npu_x` states."""
    name = rule_id.partition(".")[0]
    return Rule(
        rule_id, f"`{name}` {allowed}", cure, source or page(name), chips, releases=releases, proof=proof, status=status
    )


def same_dtype(name: str, *arguments: str, source: str = "", chips: tuple[Family, ...] = ALL_CHIPS) -> Rule:
    """The rule that some arguments of an operator share one dtype."""
    allowed = f"needs one dtype for {', '.join(f'`{argument}`' for argument in arguments)}"
    return limit(f"{name}.same_dtype", allowed, "Cast them to one dtype.", chips, source)


def check_same_dtype(rule: Rule, *tensors: torch.Tensor | None) -> None:
    dtypes = [tensor.dtype for tensor in tensors if tensor is not None]
    if len(set(dtypes)) > 1:
        rule.check(False, ", ".join(map(short_name, dtypes)))


def warn_unread(when: str, /, **arguments: object) -> None:
    """The chip is known to take these arguments in this call and to ignore them, so a refusal would be a false alarm.

    Each is its value, or whether it differs from its default.
    """
    for name, value in arguments.items():
        if value is not None and value is not False:
            warn_once(f"{name} has no effect {when}, on the chip as here.")
