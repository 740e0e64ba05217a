"""The `npusim check` command: run the program once for each chip, then report."""

import argparse
import os
import sys
import tempfile
import time

from npusim.rules import switches
from npusim.target import machine
from npusim.target.chips import find_chip
from npusim.tools import check, launch
from npusim.tools.check import outputs
from npusim.tools.check.journals import read_adapters, read_findings
from npusim.tools.check.report import SEVERITIES, Report, Run
from npusim.tools.check.supervisor import supervise
from npusim.tools.check.timeline import read_memory


def _output_file(text: str) -> str:
    """Checked before the run, which may be long."""
    return launch.checked(outputs.require_writable)(os.path.expanduser(text))


def add_options(parser: argparse.ArgumentParser) -> None:
    launch.add_machine_options(parser, chip_action="append")
    add = parser.add_argument
    add("--json", type=_output_file, metavar="FILE", help="also write the report as JSON")
    add("--html", type=_output_file, metavar="FILE", help="also write it as one page, with a memory timeline")
    add("--fail-on", choices=SEVERITIES, default="error", help="the mildest finding that gives exit status 1")
    launch.add_program(parser)


def _refuse_shared_files(parser: argparse.ArgumentParser, reports: list[str], program: list[str]) -> None:
    if len(reports) == 2 and outputs.is_among(reports[0], reports[1:]):
        parser.error("--json and --html name the same file")
    words = program[2:] if program[0] == "-m" else program
    named = [os.path.expanduser(name) for word in words for name in (word, word.partition("=")[2]) if name]
    for path in reports:
        if outputs.is_among(path, named) and not outputs.is_device(path):
            parser.error(f"{path!r} is the program, or one of its arguments. Name another file for the report.")


def run(parser: argparse.ArgumentParser, arguments: argparse.Namespace) -> int:
    from npusim.tools.check import page, terminal

    command = launch.python(launch.program(parser, arguments))
    program = launch.named_program(parser, arguments)
    forms = [form for form in ((arguments.json, Report.to_json), (arguments.html, page.render)) if form[0]]
    _refuse_shared_files(parser, [path for path, _ in forms], program)
    if switches.all_off():
        parser.error(f"{switches.EVERYTHING}=off leaves nothing to check; unset it")
    chips = list(dict.fromkeys(find_chip(name).name for name in arguments.chip or [machine.chip().name]))
    environment = launch.environment(arguments)
    report = Report(program, switches.split(environment.get(switches.BY_ID, "")))
    for chip in chips:
        if len(chips) > 1:
            print(f"npusim: running on {chip}", file=sys.stderr)
        with tempfile.TemporaryDirectory(prefix="npusim-check-", ignore_cleanup_errors=True) as directory:
            start = time.monotonic()
            status, interrupted, left = supervise(
                command, environment | {"NPUSIM_CHIP": chip, check.DIRECTORY: directory}
            )
            seconds = round(time.monotonic() - start, 3)
            ran = Run(chip, status, interrupted, seconds, read_memory(directory), left, read_adapters(directory))
            report.add(ran, read_findings(directory))
        if interrupted:
            break
    exit_status = report.exit_status(arguments.fail_on)
    for path, render in forms:
        try:
            outputs.write(path, render(report))
        except ValueError as error:
            print(f"npusim: {error}", file=sys.stderr)
            exit_status = 2
    terminal.show(report)
    return exit_status
