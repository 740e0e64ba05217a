"""Finding an operator's communicator, and the limits on its size."""

from collections.abc import Sequence

from torch import Tensor

from npusim.hccl.backend import communicator_named
from npusim.hccl.communicator import Communicator, Unconnected
from npusim.numerics.preconditions import has_values, require_choice
from npusim.rules.rule import Rule
from npusim.target.chips import ALL_CHIPS, Family
from npusim.target.errors import require

COMM_MODES = (None, "ai_cpu", "aiv", "ccu")


def kernel_file(name: str) -> str:
    return f"op-plugin:op_plugin/ops/opapi/{name}.cpp"


def mc2_page(kernel: str) -> str:
    return f"hicann/ops-transformer:mc2/{kernel}/README.md"


class GroupSizes:
    """The rule that an operator, or a family, runs only in groups of some sizes."""

    def __init__(
        self, rule_id: str, subject: str, sizes: Sequence[int], source: str, chips: tuple[Family, ...] = ALL_CHIPS
    ) -> None:
        self._sizes = list(sizes)
        summary = f"Groups for {subject} must have {', '.join(map(str, sizes[:-1]))} or {sizes[-1]} ranks"
        cure = "Use a group of one of those sizes, or call the product and the collective apart."
        self._rule = Rule(rule_id, summary, cure, source, chips)

    def check(self, size: int) -> None:
        if size not in self._sizes:
            self._rule.broken(f"world_size should be in {self._sizes}, but the actual value is {size}")


def find_group(name: str, size: int | None, like: Tensor, comm_mode: str | None = None) -> Communicator:
    """While shapes are inferred from `like`, a group that moves nothing. `size` is what the caller says it has."""
    require_choice("comm_mode", comm_mode, *COMM_MODES)
    if not has_values(like):
        return Unconnected(size or 1)
    group = communicator_named(name)
    require(size in (None, group.size), f"the world size is given as {size}, but {name!r} has {group.size} ranks")
    return group
