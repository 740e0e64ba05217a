"""A pytest session on the simulated machine. Under `--npu-check`, each step of a test takes the new findings."""

import argparse
import importlib
import os
import shutil
import sys
import tempfile
import textwrap
import warnings
from collections.abc import Callable, Generator

import pytest

from npusim.integration import catalogue, provided
from npusim.rules import switches
from npusim.rules.rule import RULES
from npusim.rules.running import HOST_SYNC
from npusim.target import machine
from npusim.target.chips import find_chip
from npusim.target.exits import fail_at_exit_if
from npusim.target.releases import find_release
from npusim.tools import check, launch
from npusim.tools.check.journals import read_adapters, take_findings
from npusim.tools.check.report import Finding, adapters_note, printable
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


def _require_running(wanted: str, running: Callable[[], str], option: str) -> None:
    if "torch_npu" in sys.modules and running() != wanted:
        raise ValueError(
            f"another plugin has already started {running()}. Use `npusim run {option} {wanted} -m pytest`."
        )


def prepare(config: pytest.Config, options: argparse.Namespace) -> None:
    patch = pytest.MonkeyPatch()
    config.add_cleanup(patch.undo)
    chip, cann = options.npu_chip, getattr(options, "npu_cann", None)
    try:
        if chip is not None:
            _require_running(find_chip(chip).name, lambda: machine.chip().name, "--chip")
        if cann is not None:
            _require_running(find_release(cann), machine.cann, "--cann")
        if options.npu_check and switches.all_off():
            raise ValueError(f"{switches.EVERYTHING}=off leaves --npu-check nothing to check; unset it.")
        for name, value in launch.settings(chip, cann=cann).items():
            patch.setenv(name, value)
        patch.syspath_prepend(provided.ACL_FOLDER)
        if options.npu_triton:
            provided.provide_triton()
            patch.setenv(provided.TRITON, "1")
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
        self._config, self._threshold = config, threshold
        # Under `npusim check`, the journals go inside its folder and stay there for its report.
        self._outer = os.environ.get(check.DIRECTORY)
        if self._outer:
            os.makedirs(self._outer, exist_ok=True)
        self._folder = tempfile.mkdtemp(prefix="npusim-check-", dir=self._outer or None)
        self._seen: set[str] = set()  # the rules that the running test has broken
        self._unshown: list[Finding] = []  # those that the step which has just run must fail for
        self._session: pytest.Session | None = None
        patch.setenv(check.DIRECTORY, self._folder)
        if check.journal:
            check.journal.move_to(self._folder)
        config.add_cleanup(self._end_session)
        fail_at_exit_if(self._end_process)

    def _take_findings(self, *, nested: bool = False) -> list[Finding]:
        """What this process and its descendants have found since the last call."""
        # Tests read results back in loops all the time.
        return [finding for finding in take_findings(self._folder, nested=nested) if finding.rule != HOST_SYNC.id]

    def _grave_findings(self, node: pytest.Item | pytest.Collector, threshold: str) -> list[Finding]:
        """The new ones that are grave enough. The rest are shown among pytest's warnings."""
        findings = self._take_findings()
        self._seen.update(finding.rule for finding in findings)
        expected = _expected(node) if isinstance(node, pytest.Item) else []
        unexpected = [finding for finding in findings if finding.rule not in expected]
        _warn(node, [finding for finding in unexpected if not _fails(finding, threshold)])
        return [finding for finding in unexpected if _fails(finding, threshold)]

    def _step(self, item: pytest.Item, when: str) -> Generator[None, object, object]:
        try:
            result = yield
        finally:
            self._unshown += self._grave_findings(item, self._threshold)
        complaints = list(map(describe, self._unshown))
        if when == "call":
            missing = (rule for rule in _expected(item) if rule not in self._seen and RULES[rule].active)
            complaints += [f"The test is marked {MARKER}({rule!r}), but did not break that rule." for rule in missing]
        if complaints:
            pytest.fail("\n\n".join(complaints), pytrace=False)
        return result

    def _leftovers(self) -> str:
        """Shows the findings that belong to no test, or gives their text if they must fail the run."""
        if self._outer and hasattr(self._config, "workerinput"):  # xdist's controller takes them
            return ""
        findings, self._unshown = self._unshown + self._take_findings(nested=True), []
        text = "\n\n".join(["npusim: found outside any test:", *map(describe, findings)])
        if any(_fails(finding, self._threshold) for finding in findings):
            return text
        if findings:
            print(text, file=sys.stderr)
        return ""

    def _end_session(self) -> None:
        if self._session and (text := self._leftovers()):
            print(text, file=sys.stderr)
            self._session.exitstatus = self._session.exitstatus or pytest.ExitCode.TESTS_FAILED

    def _end_process(self) -> str:
        text = self._leftovers()
        if not self._outer:
            shutil.rmtree(self._folder, ignore_errors=True)
        return text

    def pytest_report_header(self) -> str:
        return f"npusim: checking against {machine.chip().name}"

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        if adapters := read_adapters(self._folder):
            terminalreporter.write_line(f"npusim: {adapters_note(adapters)}")

    def pytest_sessionstart(self, session: pytest.Session) -> None:
        self._session = session

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(
        self, collector: pytest.Collector
    ) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
        """What the chip refuses while a module is imported would stop its collection there too."""
        report = yield
        _fail(report, self._grave_findings(collector, "error"))
        return report

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self, item: pytest.Item) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        """A step's own skip or failure must not hide its findings."""
        report = yield
        findings, self._unshown = self._unshown, []
        if hasattr(report, "wasxfail"):
            _warn(item, findings)
        else:
            _fail(report, findings)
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


def _fail(report: pytest.CollectReport | pytest.TestReport, findings: list[Finding]) -> None:
    text = "\n\n".join(map(describe, findings))
    if text and not report.failed:
        report.outcome, report.longrepr = "failed", text
    elif text and text not in report.longreprtext:
        report.sections.append(("npusim findings", text))


def _warn(node: pytest.Item | pytest.Collector, findings: list[Finding]) -> None:
    for finding in findings:
        warning = FindingWarning(f"{finding.message} {finding.cure} [{finding.rule}]")
        message = warnings.WarningMessage(warning, FindingWarning, finding.site.file, finding.site.line)
        details = {"warning_message": message, "when": "runtest", "nodeid": node.nodeid, "location": None}
        node.ihook.pytest_warning_recorded.call_historic(kwargs=details)


def _fails(finding: Finding, threshold: str) -> bool:
    """What the chip passes in silence, and is only worth a line in a report, fails no test."""
    return finding.fails(threshold) and not getattr(RULES.get(finding.rule), "report_only", False)


def _expected(item: pytest.Item) -> list[str]:
    return [rule for marker in item.iter_markers(MARKER) for rule in marker.args]
