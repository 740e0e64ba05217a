"""The `npusim check` command: run the program once for each chip, then report."""

import argparse
import contextlib
import itertools
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import TypeVar

from npusim.rules import switches
from npusim.target import machine
from npusim.target.chips import find_chip
from npusim.tools import check, launch
from npusim.tools.check import outputs
from npusim.tools.check.journals import read_adapters, read_findings, read_porting
from npusim.tools.check.report import SEVERITIES, Finding, Report, Run
from npusim.tools.check.supervisor import Watcher, supervise
from npusim.tools.check.timeline import read_memory

Kind = TypeVar("Kind", bound=Report)


def output_file(text: str) -> str:
    """Checked before the run, which may be long."""
    return launch.checked(outputs.require_writable)(os.path.expanduser(text))


def add_options(parser: argparse.ArgumentParser) -> None:
    launch.add_machine_options(parser, chip_action="append")
    add = parser.add_argument
    add("--json", type=output_file, metavar="FILE", help="also write the report as JSON")
    add("--html", type=output_file, metavar="FILE", help="also write it as one page, with a memory timeline")
    add("--fail-on", choices=SEVERITIES, default="error", help="the mildest finding that gives exit status 1")
    launch.add_program(parser)


def _refuse_shared_files(parser: argparse.ArgumentParser, reports: dict[str, str], program: list[str]) -> None:
    for first, second in itertools.combinations(reports, 2):
        if outputs.is_among(reports[first], [reports[second]]):
            parser.error(f"--{first} and --{second} name the same file")
    words = program[2:] if program[0] == "-m" else program
    named = [os.path.expanduser(name) for word in words for name in (word, word.partition("=")[2]) if name]
    for path in reports.values():
        if outputs.is_among(path, named) and not outputs.is_device(path):
            parser.error(f"{path!r} is the program, or one of its arguments. Name another file for the report.")


# Runs the program on a chip, with this environment, and gives what happened.
RunOnChip = Callable[[str, dict[str, str]], tuple[Run, list[Finding]]]


@contextlib.contextmanager
def supervised(
    command: list[str], chip: str, environment: dict[str, str], watch: Callable[[str], Watcher] | None = None
) -> Iterator[tuple[Run, str]]:
    """Gives the run, and the folder in which its processes have left their records."""
    with tempfile.TemporaryDirectory(prefix="npusim-check-", ignore_cleanup_errors=True) as directory:
        start, environment = time.monotonic(), environment | {"NPUSIM_CHIP": chip, check.DIRECTORY: directory}
        status, interrupted, left = supervise(command, environment, watch and watch(directory))
        seconds = round(time.monotonic() - start, 3)
        run = Run(chip, status, interrupted, seconds, read_memory(directory), left, read_adapters(directory))
        run.porting = read_porting(directory)
        yield run, directory


def run_and_report(
    parser: argparse.ArgumentParser,
    arguments: argparse.Namespace,
    kind: type[Kind],
    run_on: RunOnChip,
    forms: dict[str, Callable[[Kind], str]],
    show: Callable[[Kind], None],
) -> int:
    """`forms` are the files that can be written, by their options."""
    program = launch.named_program(parser, arguments)
    paths = {option: path for option in forms if (path := getattr(arguments, option))}
    _refuse_shared_files(parser, paths, program)
    if switches.all_off():
        parser.error(f"{switches.EVERYTHING}=off leaves nothing to check; unset it")
    chips = list(dict.fromkeys(find_chip(name).name for name in arguments.chip or [machine.chip().name]))
    environment = launch.environment(arguments)
    report = kind(program, switches.split(environment.get(switches.BY_ID, "")))
    for chip in chips:
        if len(chips) > 1:
            print(f"npusim: running on {chip}", file=sys.stderr)
        report.add(*run_on(chip, environment))
        if report.runs[-1].interrupted:
            break
    exit_status = report.exit_status(arguments.fail_on)
    for option, path in paths.items():
        try:
            outputs.write(path, forms[option](report))
        except ValueError as error:
            print(f"npusim: {error}", file=sys.stderr)
            exit_status = 2
    show(report)
    return exit_status


def run(parser: argparse.ArgumentParser, arguments: argparse.Namespace) -> int:
    from npusim.tools.check import page, terminal

    command = launch.python(launch.program(parser, arguments))

    def run_on(chip: str, environment: dict[str, str]) -> tuple[Run, list[Finding]]:
        with supervised(command, chip, environment) as (ran, directory):
            return ran, read_findings(directory)

    forms: dict[str, Callable[[Report], str]] = {"json": Report.to_json, "html": page.render}
    return run_and_report(parser, arguments, Report, run_on, forms, terminal.show)
