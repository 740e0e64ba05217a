"""A rule: one thing that a chip refuses or warns about, and where that is known from."""

import os
from dataclasses import dataclass
from typing import Literal

from npusim import machine
from npusim.chips import ALL_CHIPS, Family
from npusim.errors import Code, suffix, warn_once

RULES: dict[str, "Rule"] = {}


@dataclass(frozen=True)
class Rule:
    """Creating a rule registers it. `source` is `op-plugin:PATH`, `pytorch:PATH` or `owner/repo#number`."""

    id: str
    summary: str
    cure: str
    source: str
    chips: tuple[Family, ...] = ALL_CHIPS
    severity: Literal["error", "warning"] = "error"
    error: type[Exception] = RuntimeError

    def __post_init__(self) -> None:
        if RULES.setdefault(self.id, self) != self:
            raise ValueError(f"two different rules have the id {self.id!r}")

    @property
    def active(self) -> bool:
        return machine.chip().family in self.chips and os.environ.get("NPUSIM_RULES") != "off"

    def broken(self, message: str) -> None:
        """Raise or warn as the chip does. This returns when the rule is off, so the caller must be able to go on."""
        if not self.active:
            return
        advice = f"\nnpusim: {self.cure} [{self.id}]"
        if self.severity == "error":
            raise self.error(message + suffix(Code.PARAM, "OPS") + advice)
        warn_once(message + advice)

    def require(self, condition: object, message: str) -> None:
        if not condition:
            self.broken(message)
