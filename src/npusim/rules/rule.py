"""A rule: one thing that a chip refuses or warns about, and where that is known from."""

from dataclasses import dataclass
from typing import Literal

from npusim import check, machine
from npusim.chips import ALL_CHIPS, Family
from npusim.errors import Code, suffix, warn_once
from npusim.rules import switches

RULES: dict[str, "Rule"] = {}


@dataclass(frozen=True)
class Rule:
    """Creating a rule registers it. `source` is `REPOSITORY:PATH` (see `sources.py`) or `owner/repo#number`."""

    id: str
    summary: str
    cure: str
    source: str
    chips: tuple[Family, ...] = ALL_CHIPS
    severity: Literal["error", "warning"] = "error"
    error: type[Exception] = RuntimeError
    code: tuple[Code, str] = (Code.PARAM, "OPS")  # of the `[ERROR]` line

    def __post_init__(self) -> None:
        if RULES.setdefault(self.id, self) != self:
            raise ValueError(f"two different rules have the id {self.id!r}")

    @property
    def active(self) -> bool:
        return machine.chip().family in self.chips and not switches.all_off() and self.id not in switches.disabled()

    def broken(self, message: str, subject: str = "") -> None:
        """Raise or warn as the chip does. The caller must be able to go on: the rule may be off, or under `check`.

        `subject` tells apart findings of one rule on one line, such as the names of two operators.
        """
        if not self.active:
            return
        if check.journal:
            check.journal.record(self, message, subject)
            return
        advice = f"\nnpusim: {self.cure} [{self.id}]"
        if self.severity == "error":
            raise self.error(message + suffix(*self.code) + advice)
        warn_once(message + advice)

    def require(self, condition: object, message: str) -> None:
        if not condition:
            self.broken(message)
