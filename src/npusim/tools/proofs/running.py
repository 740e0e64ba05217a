"""Runs a rule's programs in this process, and says whether they prove it."""

import contextlib
import linecache
import os
import tempfile
import traceback
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field
from unittest import mock

import torch

from npusim.device import options
from npusim.device.plans import replan
from npusim.rules import rule as rules
from npusim.rules import switches
from npusim.rules.proof import Side
from npusim.rules.rule import Rule
from npusim.target import machine
from npusim.tools.proofs.programs import JOINING, Program

_FILE = "proof.py"


@dataclass
class Outcome:
    findings: list[tuple[Rule, str]] = field(default_factory=list)
    error: Exception | None = None

    def message_of(self, rule: Rule) -> str | None:
        """What the user reads when this rule is broken, if it was."""
        if f"[{rule.id}]" in str(self.error):
            return str(self.error).partition("\nnpusim: ")[0].partition("\n[ERROR]")[0]
        return next((message for found, message in self.findings if found is rule), None)


class Recorder:
    """Takes the place of the journal of `npusim check`."""

    outcome = Outcome()

    def record(self, rule: Rule, message: str, subject: str = "", **where: object) -> None:
        self.outcome.findings.append((rule, message))

    def note_adapter(self, *details: object) -> None:
        """A proof is about its rule alone."""

    def create(self, suffix: str) -> int:
        with tempfile.TemporaryFile() as file:
            return os.dup(file.fileno())


recorder = Recorder()


def _read_settings() -> None:
    for cached in vars(machine).values():
        getattr(cached, "cache_clear", bool)()
    replan()


@contextlib.contextmanager
def _machine(env: dict[str, str]) -> Iterator[None]:
    torch.get_device_module("npu").init()
    outer = {name: os.environ[name] for name in env if name in os.environ}
    try:
        os.environ.update(env)
        with mock.patch.dict(options.values, clear=True):
            _read_settings()
            yield
    finally:
        for name in env:
            del os.environ[name]
        os.environ.update(outer)
        _read_settings()


def run(program: Program, *, collect: bool, disable: str = "") -> Outcome:
    """With `collect`, broken rules are recorded and passed over, as under `npusim check`.

    A program with ranks needs its group to exist, and a watched one needs `watch.start(recorder)`.
    """
    recorder.outcome = outcome = Outcome()
    source = program.source.replace(JOINING, "rank = dist.get_rank()\n")
    if "_window_register" in source:  # a group registers only one
        source = source.replace("dist.group.WORLD", "dist.new_group()")
    linecache.cache[_FILE] = (len(source), None, source.splitlines(keepends=True), _FILE)  # Triton reads the text
    env = {"NPUSIM_CHIP": program.chip, "NPUSIM_CANN": program.cann, **program.env}
    env |= {switches.EVERYTHING: "on", switches.BY_ID: disable}
    sink = mock.patch.object(rules, "sink", recorder.record if collect else None)
    with _machine(env), sink, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            exec(compile(source, _FILE, "exec"), {"__name__": "__main__"})
        except Exception as error:
            traceback.clear_frames(error.__traceback__)  # they hold device memory
            outcome.error = error
    return outcome


def run_broken(rule: Rule, program: Program) -> Outcome:
    return run(program, collect=rule.severity == "warning" or program.watched)


def fault(rule: Rule, side: Side, program: Program) -> str | None:
    """Why the program does not show its side of the rule, if it does not."""
    if side == "twin":
        outcome = run(program, collect=True)
        unwanted = [(found.id, text) for found, text in outcome.findings if found is rule or found.severity == "error"]
        return f"the twin fails: {unwanted or repr(outcome.error)}" if unwanted or outcome.error else None
    outcome = run_broken(rule, program)
    if isinstance(outcome.error, AssertionError):  # the chip goes wrong in silence, so the program checks its result
        error = run(program, collect=False, disable=rule.id).error
        return f"it fails without the rule too: {error!r}" if error else None
    if outcome.message_of(rule) is None:
        return f"the rule is not broken: {outcome.error!r}"
    if outcome.error and (rule.severity == "warning" or not isinstance(outcome.error, rule.error)):
        return f"it ends in another error: {outcome.error!r}"
    return None
