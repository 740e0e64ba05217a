"""Finding an operator's communicator, and the limits on its size."""

from collections.abc import Sequence

from torch import Tensor

from npusim.device.dry_runs import is_outlining
from npusim.hccl.backend import communicator_named
from npusim.hccl.communicator import Communicator, Unconnected
from npusim.numerics.preconditions import has_values, require_choice
from npusim.rules.proof import Proof
from npusim.rules.rule import Rule
from npusim.target.chips import ALL_CHIPS, Family
from npusim.target.errors import require

COMM_MODES = (None, "ai_cpu", "aiv", "ccu")

_sizes_by_rule: dict[str, list[int]] = {}


def kernel_file(name: str) -> str:
    return f"op-plugin:op_plugin/ops/opapi/{name}.cpp"


def group_sizes(
    rule_id: str,
    subject: str,
    sizes: Sequence[int],
    source: str,
    chips: tuple[Family, ...] = ALL_CHIPS,
    *,
    proof: Proof,
) -> Rule:
    """The rule that an operator, or a family, runs only in groups of some sizes."""
    _sizes_by_rule[rule_id] = list(sizes)
    summary = f"Groups for {subject} must have {', '.join(map(str, sizes[:-1]))} or {sizes[-1]} ranks"
    advice = "Use a group of one of those sizes, or call the product and the collective apart."
    return Rule(rule_id, summary, advice, source, chips, proof=proof)


def check_group_size(rule: Rule, size: int) -> None:
    if size not in (sizes := _sizes_by_rule[rule.id]):
        rule.broken(f"world_size should be in {sizes}, but the actual value is {size}")


def find_group(
    name: str, size: int | None, like: Tensor, comm_mode: str | None = None, rank: int | None = None, prefix: str = ""
) -> Communicator:
    """The group of a call on `like`; without values, one that moves nothing.

    `size` and `rank` are what the caller says, in the arguments `{prefix}world_size` and `{prefix}rank_id`.
    """
    require_choice("comm_mode", comm_mode, *COMM_MODES)
    if not (has_values(like) or is_outlining()):  # fake tensors may be traced before any group exists
        return Unconnected(size or 1)
    group = communicator_named(name)
    require(size in (None, group.size), f"{prefix}world_size is given as {size}, but {name!r} has {group.size} ranks")
    require(rank in (None, group.rank), f"{prefix}rank_id is {rank}, but this process is rank {group.rank} of {name!r}")
    return Unconnected(group.size, group.rank, group.window) if is_outlining() else group
