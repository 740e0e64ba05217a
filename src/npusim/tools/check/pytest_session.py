"""A pytest session on the simulated machine. Under `--npu-check`, each step of each test gets a journal of its own."""

import argparse
import importlib
import itertools
import os
import sys
import tempfile
import textwrap
import warnings
from collections.abc import Generator

import pytest

from npusim.integration import catalogue
from npusim.rules import switches
from npusim.rules.rule import RULES
from npusim.rules.running import HOST_SYNC
from npusim.target import machine
from npusim.target.chips import find_chip
from npusim.tools import check, launch
from npusim.tools.check.journals import read_findings
from npusim.tools.check.report import Finding, printable
from npusim.tools.pytest_plugin import MARKER


class FindingWarning(UserWarning):
    """A finding that failed no test."""


def describe(finding: Finding) -> str:
    details = [
        *([f"> {finding.site.source}"] if finding.site.source else []),
        *finding.message.strip().split("\n"),
        *(f"{label} {site}  {site.source}" for label, site in finding.related),
        f"Fix: {finding.cure}",
    ]
    head = printable(f"{finding.site}: {finding.severity} [{finding.rule}] {finding.tally()}")
    return f"{head}\n{textwrap.indent(os.linesep.join(map(printable, details)), '    ')}"


def prepare(config: pytest.Config, options: argparse.Namespace) -> None:
    patch = pytest.MonkeyPatch()
    config.add_cleanup(patch.undo)
    running = machine.chip() if "torch_npu" in sys.modules else None
    try:
        if options.npu_chip is not None and (running or find_chip(options.npu_chip)) != find_chip(options.npu_chip):
            raise ValueError(
                f"another plugin has already started {machine.chip().name}. "
                f"Use `npusim run --chip {options.npu_chip} -m pytest`."
            )
        if options.npu_check and switches.all_off():
            raise ValueError(f"{switches.EVERYTHING}=off leaves --npu-check nothing to check; unset it.")
        for name, value in launch.settings(chip=options.npu_chip).items():
            patch.setenv(name, value)
        if options.npu_check:
            config.pluginmanager.register(Checker(config, options.npu_fail_on, patch), "npusim-check")
        importlib.import_module("torch_npu")
        patch.setenv(switches.BY_ID, launch.disabled_rules(options.npu_disable, "--npu-disable", config.rootpath))
    except (ValueError, ImportError) as error:
        raise pytest.UsageError(f"npusim: {error}") from None
    importlib.import_module("npusim.device.plans").replan()
    check.start_if_asked()


class Checker:
    def __init__(self, config: pytest.Config, threshold: str, patch: pytest.MonkeyPatch) -> None:
        self._threshold = threshold
        # Under `npusim check`, the journals go inside its folder and stay there for its report.
        outer = os.environ.get(check.DIRECTORY)
        if not outer:
            folder = tempfile.TemporaryDirectory(prefix="npusim-check-", ignore_cleanup_errors=True)
            config.add_cleanup(folder.cleanup)
            outer = folder.name
        os.makedirs(outer, exist_ok=True)
        root = tempfile.mkdtemp(dir=outer)
        self._folders = (os.path.join(root, str(step)) for step in itertools.count())
        self._folder = next(self._folders)
        self._seen: set[str] = set()  # the rules that the running test has broken
        patch.setenv(check.DIRECTORY, self._folder)

    def _take_findings(self) -> list[Finding]:
        """What this process and its children have found since the last call."""
        finished, self._folder = self._folder, next(self._folders)
        os.environ[check.DIRECTORY] = self._folder
        if check.journal:
            check.journal.move_to(self._folder)
        # Tests read results back in loops all the time.
        return [finding for finding in read_findings(finished) if finding.rule != HOST_SYNC.id]

    def _complaints(self, node: pytest.Item | pytest.Collector, threshold: str) -> list[str]:
        """Describe the new findings that are grave enough, and show the rest among pytest's warnings."""
        findings = self._take_findings()
        self._seen.update(finding.rule for finding in findings)
        expected = _expected(node) if isinstance(node, pytest.Item) else []
        complaints = []
        for finding in (finding for finding in findings if finding.rule not in expected):
            if finding.fails(threshold):
                complaints.append(describe(finding))
                continue
            warning = FindingWarning(f"{finding.message} {finding.cure} [{finding.rule}]")
            message = warnings.WarningMessage(warning, FindingWarning, finding.site.file, finding.site.line)
            details = {"warning_message": message, "when": "runtest", "nodeid": node.nodeid, "location": None}
            node.ihook.pytest_warning_recorded.call_historic(kwargs=details)
        return complaints

    def _step(self, item: pytest.Item, when: str) -> Generator[None, object, object]:
        try:
            result = yield
        except BaseException:
            item.add_report_section(when, "npusim findings", "\n\n".join(self._complaints(item, self._threshold)))
            raise
        complaints = self._complaints(item, self._threshold)
        if when == "call":
            missing = (rule for rule in _expected(item) if rule not in self._seen and RULES[rule].active)
            complaints += [f"The test is marked {MARKER}({rule!r}), but did not break that rule." for rule in missing]
        if complaints:
            pytest.fail("\n\n".join(complaints), pytrace=False)
        return result

    def pytest_report_header(self) -> str:
        return f"npusim: checking against {machine.chip().name}"

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(
        self, collector: pytest.Collector
    ) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
        """What the chip refuses while a module is imported would stop its collection there too."""
        report = yield
        if (complaints := self._complaints(collector, "error")) and not report.failed:
            report.outcome, report.longrepr = "failed", "\n\n".join(complaints)
        return report

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> Generator[None, object, object]:
        self._seen.clear()
        result = yield from self._step(item, "setup")
        for marker in item.iter_markers(MARKER):
            try:
                if marker.kwargs or not marker.args or not all(isinstance(rule, str) for rule in marker.args):
                    raise ValueError(f'{MARKER} takes rule ids, as in {MARKER}("float64-cast").')
                switches.require_known(marker.args, catalogue.every_rule(), MARKER)
            except ValueError as error:
                raise pytest.fail.Exception(str(error), pytrace=False) from None
        return result

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, object, object]:
        return (yield from self._step(item, "call"))

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_teardown(self, item: pytest.Item) -> Generator[None, object, object]:
        return (yield from self._step(item, "teardown"))


def _expected(item: pytest.Item) -> list[str]:
    return [rule for marker in item.iter_markers(MARKER) for rule in marker.args]
