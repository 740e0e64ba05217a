"""The `npusim size` command: choose the ranks to play, run them, and report."""

import argparse
import dataclasses
import functools
import json
import os
import re
import sys

from npusim.target import machine
from npusim.target.chips import find_chip
from npusim.target.rates import rates_of
from npusim.tools import launch, size
from npusim.tools.check import command as check_command
from npusim.tools.check.journals import read_findings
from npusim.tools.check.report import Finding, Run
from npusim.tools.size import MOST_PROCESSES, MOST_RANKS, Settings, report
from npusim.tools.size.clock import estimate, schedule, trace
from npusim.tools.size.watcher import Watcher, host_memory

ALL_PLAYED_UP_TO = 8


def _count(text: str) -> int:
    if match := re.fullmatch(r"0*([1-9]\d{0,11})([KMG]?)", text.strip().upper(), re.ASCII):
        return min(int(match[1]) << 10 * " KMG".index(match[2] or " "), 1 << 50)
    raise argparse.ArgumentTypeError(f"{text!r} is not a count. Give a whole number from 1 up, such as 3 or 16M.")


def _rank_list(text: str) -> list[int]:
    if re.fullmatch(r"\d{1,9}(,\d{1,9})*", listed := text.replace(" ", ""), re.ASCII):
        return sorted(set(map(int, listed.split(","))))
    raise argparse.ArgumentTypeError(f"{text!r} is not a list of ranks. Give numbers with commas, such as 0,8,16.")


def add_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--ranks", type=_count, metavar="N", help="play a job of N ranks, as torchrun would start it on many machines")
    add("--play", type=_rank_list, metavar="RANKS", help="the ranks that get a process, such as 0,8; others stand in")
    add("--steps", type=_count, metavar="N", help="stop after N optimiser steps; the second often peaks highest")
    keep = "tensors with fewer elements than this keep their values (default 1M)"
    add("--keep", type=_count, default=size.KEPT_ELEMENTS, metavar="ELEMENTS", help=keep)
    most = "stop if the program takes more of the host's memory (default: half)"
    add("--host-memory", type=launch.checked(machine.parse_size), metavar="SIZE", help=most)
    add("--trace", type=check_command.output_file, metavar="FILE", help="also write the estimated step, for Perfetto")
    check_command.add_options(parser)


def _cards(arguments: argparse.Namespace) -> int:
    return machine.parse_device_count(arguments.devices) if arguments.devices else machine.installed_devices()


def _first_played(parser: argparse.ArgumentParser, arguments: argparse.Namespace) -> list[int]:
    ranks, played = arguments.ranks, arguments.play
    if ranks and arguments.nproc:
        parser.error("give --ranks or --nproc, not both")
    if max(arguments.nproc or 0, len(played or ())) > MOST_PROCESSES:
        parser.error(f"at most {MOST_PROCESSES} ranks can have a process; with --ranks N, the others stand in")
    if not ranks:
        if played:
            parser.error("--play chooses among the ranks of a job; give --ranks too")
        return []
    if ranks > MOST_RANKS:
        parser.error(f"a job can have at most {MOST_RANKS} ranks, not {ranks}")
    if not _cards(arguments):
        parser.error("the machine has no cards; raise --devices")
    if played and played[-1] >= ranks:
        parser.error(f"a job of {ranks} ranks has no rank {played[-1]}")
    return played or list(range(ranks if ranks <= ALL_PLAYED_UP_TO else 1))


def _assumptions(ran: report.SizedRun, records: list[report.Record], arguments: argparse.Namespace) -> list[str]:
    found = list(dict.fromkeys(text for record in records for text in record.assumptions))
    if ran.ranks and len(ran.played) < ran.ranks:
        found.append(
            f"Of {ran.ranks} ranks, only {report.ranks_text(ran.played)} ran. The others are taken to do the same."
        )
    if not (find_chip(ran.chip).memory or arguments.memory or os.environ.get("NPUSIM_MEMORY")):
        found.append(f"No public source gives the memory of {ran.chip}, so the default chip's is used. Give --memory.")
    if ran.steps == 1 and not ran.failed:
        found.append(
            "Only one optimiser step ran. The second often needs more, as the optimiser's state exists by then."
        )
    if arguments.steps and not ran.steps and not ran.failed:
        found.append("No torch.optim.Optimizer took a step on the card, so --steps had nothing to count.")
    return found


def _sized(
    arguments: argparse.Namespace, ran: Run, directory: str, played: list[int], stop: report.Stop | None
) -> report.SizedRun:
    records = report.read_records(directory)
    if stop:
        ran.exit_status = 0 if stop.reason == report.STEPS else 2
        for use in ran.memory:
            use.peak_is_lower_bound = False  # until the new run has been judged
    sized = report.SizedRun(**vars(ran), ranks=arguments.ranks, played=played, stop=stop)
    sized.steps = max((record.steps for record in records), default=0)
    sized.cards, sized.reads = report.cards_of(sized.memory, records), report.merged_reads(records)
    sized.assumptions = _assumptions(sized, records, arguments)
    return sized


def _run_on(
    arguments: argparse.Namespace,
    program: list[str],
    played: list[int],
    timed: dict[str, list[schedule.Process]],
    chip: str,
    environment: dict[str, str],
) -> tuple[report.SizedRun, list[Finding]]:
    """Starts again, with more ranks, whenever one needs data that only another has."""
    most_memory = machine.parse_size(arguments.host_memory) if arguments.host_memory else host_memory() // 2
    while True:
        has_stand_ins = len(played) < (arguments.ranks or 0)
        settings = Settings(arguments.keep, arguments.steps, played if has_stand_ins else None, not arguments.play)
        ranks = [str(arguments.ranks), str(_cards(arguments)), ",".join(map(str, played))]
        command = launch.python(["-m", "npusim.tools.size.ranks", *ranks, *program] if played else program)
        variables = {"PYTHONUNBUFFERED": "1", size.SETTINGS: json.dumps(dataclasses.asdict(settings))}
        watcher = Watcher(arguments.steps, most_memory)
        with check_command.supervised(command, chip, environment | variables, watcher.of) as (ran, directory):
            stop = watcher.stop
            more = sorted({*played, *(stop.ranks if stop else ())})
            if stop and len(more) > MOST_PROCESSES:
                stop.reason, stop.message = (
                    report.LIMIT,
                    (
                        f"This call needs {len(more)} ranks to run, but at most {MOST_PROCESSES} can. "
                        "Choose one of each kind with --play."
                    ),
                )
            if not stop or stop.reason != report.PEERS or ran.interrupted:
                sized, rates = _sized(arguments, ran, directory, played, stop), rates_of(find_chip(chip))
                timed[chip] = schedule.play(directory, rates)
                sized.time = estimate.summarise(timed[chip], rates, is_complete=not sized.failed)
                return sized, read_findings(directory)
        played = more
        print(f"npusim: the ranks differ, so the job starts again with {report.ranks_text(played)}", file=sys.stderr)


def run(parser: argparse.ArgumentParser, arguments: argparse.Namespace) -> int:
    from npusim.tools.size import page, terminal

    played = _first_played(parser, arguments)
    timed: dict[str, list[schedule.Process]] = {}  # by chip
    run_on = functools.partial(_run_on, arguments, launch.program(parser, arguments), played, timed)
    forms = {"json": report.SizeReport.to_json, "html": page.render, "trace": lambda _: trace.render(timed)}
    return check_command.run_and_report(parser, arguments, report.SizeReport, run_on, forms, terminal.show)
