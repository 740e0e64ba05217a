"""The `npusim check` command: run the program once for each chip, then report."""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from types import FrameType

from npusim.rules import switches
from npusim.target import machine
from npusim.target.chips import find_chip
from npusim.tools import check, launch
from npusim.tools.check.journals import read_findings
from npusim.tools.check.report import SEVERITIES, Report, Run
from npusim.tools.check.timeline import read_memory

_STOPS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_GRACE_SECONDS = 1.0


def _output_file(text: str) -> Path:
    """Checked before the run, which may be long."""
    path = Path(text).expanduser()
    if path.suffix == ".py":
        raise argparse.ArgumentTypeError(
            f"{text!r} looks like a script. Name the report's file first, then the script."
        )
    if os.path.isdir(path) or not os.access(path if os.path.exists(path) else os.path.join(path.parent, ""), os.W_OK):
        raise argparse.ArgumentTypeError(f"cannot write {text!r}. Name a file in a folder that you can write to.")
    return path


def add_options(parser: argparse.ArgumentParser) -> None:
    launch.add_machine_options(parser, chip_action="append")
    add = parser.add_argument
    add("--json", type=_output_file, metavar="FILE", help="also write the report as JSON")
    add("--html", type=_output_file, metavar="FILE", help="also write it as one page, with a memory timeline")
    add("--fail-on", choices=SEVERITIES, default="error", help="the mildest finding that gives exit status 1")
    launch.add_program(parser)


def _has_keyboard() -> bool:
    """Whether Ctrl-C reaches the program by itself. A second one from us could break off its saving of a checkpoint."""
    try:
        with open(os.ctermid(), "rb", buffering=0) as terminal:
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return False


def _supervise(command: list[str], environment: dict[str, str]) -> tuple[int, bool]:
    """Run the program, and outlive it. Gives its exit status, and whether someone asked us to stop it."""
    stops: list[int] = []

    def pass_on(number: int, frame: FrameType | None) -> None:
        if number == signal.SIGALRM:
            child.send_signal(signal.SIGINT)
            return
        stops.append(number)
        if len(stops) > 1:
            child.kill()
        elif number != signal.SIGINT:
            child.send_signal(number)
        elif not _has_keyboard():  # it may still have gone to the whole group, so give that time to work
            signal.setitimer(signal.ITIMER_REAL, _GRACE_SECONDS)

    child = subprocess.Popen(command, env=environment)
    heeded = [number for number in _STOPS if signal.getsignal(number) != signal.SIG_IGN]  # such as under nohup
    previous = {number: signal.signal(number, pass_on) for number in (*heeded, signal.SIGALRM)}
    try:
        return child.wait(), bool(stops)
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        for number, handler in previous.items():
            signal.signal(number, handler)


def run(parser: argparse.ArgumentParser, arguments: argparse.Namespace) -> int:
    from npusim.tools.check import page, terminal

    command = launch.python(launch.program(parser, arguments))
    if arguments.json and arguments.html and arguments.json.resolve() == arguments.html.resolve():
        parser.error("--json and --html name the same file")
    if switches.all_off():
        parser.error(f"{switches.EVERYTHING}=off leaves nothing to check; unset it")
    chips = list(dict.fromkeys(find_chip(name).name for name in arguments.chip or [machine.chip().name]))
    environment = launch.environment(arguments)
    report = Report(launch.named_program(parser, arguments), switches.split(environment.get(switches.BY_ID, "")))
    for chip in chips:
        if len(chips) > 1:
            print(f"npusim: running on {chip}", file=sys.stderr)
        with tempfile.TemporaryDirectory(prefix="npusim-check-", ignore_cleanup_errors=True) as directory:
            start = time.monotonic()
            status, interrupted = _supervise(command, environment | {"NPUSIM_CHIP": chip, check.DIRECTORY: directory})
            seconds = round(time.monotonic() - start, 3)
            report.add(Run(chip, status, interrupted, seconds, read_memory(directory)), read_findings(directory))
        if interrupted:
            break
    try:
        for path, render in ((arguments.json, Report.to_json), (arguments.html, page.render)):
            if path:
                path.write_text(render(report), encoding="utf-8")
    except OSError as error:
        raise ValueError(f"cannot write {path}: {error.strerror}") from None
    finally:
        terminal.show(report)
    return report.exit_status(arguments.fail_on)
