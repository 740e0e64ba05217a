"""What the commands share: the options that describe a machine, and the program to start."""

import argparse
import os
import sys
from collections.abc import Callable
from pathlib import Path

from npusim.integration import catalogue, provided
from npusim.rules import switches
from npusim.target import machine
from npusim.target.chips import find_chip
from npusim.target.releases import DEFAULT_RELEASE, find_release
from npusim.tools import toolkit


def checked(parse: Callable[[str], object]) -> Callable[[str], str]:
    """An argparse type that keeps the text and reports `parse`'s own message."""

    def check(text: str) -> str:
        try:
            parse(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(str(error)) from None
        return text

    return check


def add_machine_options(parser: argparse.ArgumentParser, *, chip_action: str = "store") -> None:
    add = parser.add_argument
    add("--chip", type=checked(find_chip), action=chip_action, help="such as 910B, 910_93, 310P or 950")
    add("--cann", type=checked(find_release), metavar="RELEASE", help=f"the CANN release (default {DEFAULT_RELEASE})")
    add("--devices", type=checked(machine.parse_device_count), metavar="N", help="how many cards (default 8)")
    add("--memory", type=checked(machine.parse_size), metavar="SIZE", help="memory on each card, such as 2GiB")
    add("--disable", action="append", default=[], metavar="RULE", help="turn a rule off by its id; may be repeated")
    add(
        "--from-cuda", action="store_true", help="redirect the program's CUDA calls to the NPU, as transfer_to_npu does"
    )
    add("--triton", action="store_true", help="make `import triton` give npusim's Triton-Ascend")


def _rank_count(text: str) -> int:
    if text.isdecimal() and int(text) > 0:
        return int(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a number of ranks. Give a whole number from 1 up.")


def add_program(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--nproc", type=_rank_count, metavar="N", help="start N ranks on this machine, with torchrun")
    parser.add_argument("-m", dest="module", nargs=argparse.REMAINDER, help="MODULE [ARGS]: run a module")
    parser.add_argument("script", nargs=argparse.REMAINDER, help="SCRIPT [ARGS]")


def program(parser: argparse.ArgumentParser, arguments: argparse.Namespace) -> list[str]:
    """What follows `python` on the command line."""
    named = named_program(parser, arguments)
    if not arguments.nproc:
        return named
    cards = machine.parse_device_count(arguments.devices) if arguments.devices else machine.installed_devices()
    if arguments.nproc > cards:
        parser.error(f"each of {arguments.nproc} ranks needs a card, but there are {cards}; raise --devices")
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    options, rest = (named[:1], named[1:]) if arguments.module else ([], named)
    # Without the `--`, torchrun would take some of the program's options for abbreviations of its own.
    return [*torchrun, f"--nproc-per-node={arguments.nproc}", *options, "--", *rest]


def named_program(parser: argparse.ArgumentParser, arguments: argparse.Namespace) -> list[str]:
    if arguments.module:
        return ["-m", *arguments.module, *arguments.script]
    script = arguments.script[1:] if arguments.script[:1] == ["--"] else arguments.script
    if not script:
        parser.error("name a SCRIPT, or a module with -m")
    if not Path(script[0]).exists():
        parser.error(f"there is no file {script[0]!r}; for a module such as pytest, use -m")
    return script


def settings(
    chip: str | None = None, devices: str | None = None, memory: str | None = None, cann: str | None = None
) -> dict[str, str]:
    """The variables that put a program on that machine, where `import torch` is enough to get the device."""
    chosen = {"NPUSIM_CHIP": chip, "NPUSIM_DEVICES": devices, "NPUSIM_MEMORY": memory, "NPUSIM_CANN": cann}
    given = {name: value for name, value in chosen.items() if value is not None}
    return toolkit.variables(machine.cann() if cann is None else find_release(cann)) | given | {"NPUSIM_AUTOLOAD": "1"}


def disabled_rules(given: list[str], option: str, project: Path | None = None) -> str:
    """All the ids that are turned off, checked, for the environment: a child may start outside the project."""
    origins = {
        option: switches.split(",".join(given)),
        switches.BY_ID: switches.split(os.environ.get(switches.BY_ID, "")),
    }
    for path in (switches.project_file(), project and project / "pyproject.toml"):
        if path and path.is_file():
            origins[str(path)] = switches.read_project(path)
    for origin, ids in origins.items():
        if ids:
            switches.require_known(ids, catalogue.every_rule(), origin)
    return ",".join(sorted({rule for ids in origins.values() for rule in ids}))


def chosen_variables(arguments: argparse.Namespace, chip: str | None = None) -> dict[str, str]:
    chosen = settings(chip, arguments.devices, arguments.memory, getattr(arguments, "cann", None))
    if arguments.from_cuda:
        chosen["TORCH_TRANSFER_TO_NPU"] = "1"
    if getattr(arguments, "triton", False):
        chosen[provided.TRITON] = "1"
    return chosen | {switches.BY_ID: disabled_rules(arguments.disable, "--disable")}


def environment(arguments: argparse.Namespace, chip: str | None = None) -> dict[str, str]:
    return os.environ | chosen_variables(arguments, chip)


def python(arguments: list[str]) -> list[str]:
    return [sys.executable, *arguments]
