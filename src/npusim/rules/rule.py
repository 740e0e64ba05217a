"""A rule: one thing that a chip refuses or warns about, and where that is known from."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Literal

from npusim.rules import switches
from npusim.rules.notices import note_occasion, warn_once
from npusim.rules.proof import Proof
from npusim.target import machine
from npusim.target.chips import ALL_CHIPS, Family
from npusim.target.errors import CALL_FAILED, Code, kernel_failure, suffix
from npusim.target.releases import ALL_RELEASES

RULES: dict[str, "Rule"] = {}

# While this slot is filled, a broken rule goes there with its message and subject, and the program carries on.
sink: Callable[["Rule", str, str], None] | None = None


class _Thread(threading.local):
    is_muted = False
    kernel = ""


_thread = _Thread()


@contextlib.contextmanager
def muted() -> Iterator[None]:
    """No rule applies to what this thread does in here."""
    outer, _thread.is_muted = _thread.is_muted, True
    try:
        yield
    finally:
        _thread.is_muted = outer


def is_muted() -> bool:
    return _thread.is_muted


def exchange_kernel(kernel: str) -> str:
    """Name the kernel of the chip's that this thread now stands in for, or "" for none. Gives the one before."""
    outer, _thread.kernel = _thread.kernel, kernel
    return outer


@dataclass(frozen=True)
class Rule:
    """Every rule is in `RULES`. `sources.py` has the forms of a `source`, and `proof.py` that of a `proof`."""

    id: str
    summary: str
    cure: str
    source: str
    chips: tuple[Family, ...] = ALL_CHIPS
    severity: Literal["error", "warning"] = "error"
    error: type[Exception] = RuntimeError
    code: tuple[Code, str] = (Code.PARAM, "OPS")  # of the `[ERROR]` line
    reads_values: bool = False  # so a call without values cannot break it
    releases: tuple[str, ...] = ALL_RELEASES  # of CANN
    report_only: bool = False  # a warning that the chip does not give, and that is only worth a line in a report
    proof: Proof | str | None = None  # if it does not follow from a table or an operator's declaration
    status: int = 0  # the kernel's error code, where a source shows it
    further_sources: tuple[str, ...] = ()  # for the chips that `source` says nothing about

    def __post_init__(self) -> None:
        if RULES.setdefault(self.id, self) != self:
            raise ValueError(f"two different rules have the id {self.id!r}")

    @property
    def active(self) -> bool:
        if machine.chip().family not in self.chips or machine.cann() not in self.releases:
            return False
        note_occasion()  # the switches may change at any time
        return not (switches.all_off() or self.id in switches.disabled() or (self.report_only and not sink))

    @property
    def _is_left_to_kernel(self) -> bool:
        """Upstream's own code refuses a call before any kernel sees it, and in its own words."""
        return self.severity == "error" and not self.source.startswith(("op-plugin:op_plugin/", "pytorch:torch_npu/"))

    def broken(self, message: str, subject: str = "") -> None:
        """Raise or warn as the chip does. The caller must be able to go on: the rule may be off, or under `check`.

        `subject` tells apart findings of one rule on one line, such as the names of two operators.
        """
        if _thread.is_muted or not self.active:
            return
        code = self.code
        if _thread.kernel and self._is_left_to_kernel and not message.startswith(("call ", _thread.kernel)):
            message, code = kernel_failure(_thread.kernel, message, self.status), CALL_FAILED
        if sink:
            sink(self, message, subject)
            return
        advice = f"\nnpusim: {self.cure} [{self.id}]"
        if self.severity == "error":
            raise self.error(message + suffix(*code) + advice)
        warn_once(message + advice)

    def require(self, condition: object, message: str) -> None:
        if not (_thread.is_muted or condition):  # in this order, so that a symbolic size gets no guard
            self.broken(message)

    def check(self, condition: object, found: object) -> None:
        """`require`, with the summary and then what was found as the message."""
        if not (_thread.is_muted or condition):
            self.broken(f"{self.summary.replace('`', '')}, but got {found}")
