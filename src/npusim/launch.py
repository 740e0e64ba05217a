"""What `npusim run` and `npusim check` share: the options that describe a machine, and the program to start."""

import argparse
import os
import sys
from collections.abc import Callable
from pathlib import Path

from npusim import machine
from npusim.chips import find_chip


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
    add("--devices", type=checked(machine.parse_device_count), metavar="N", help="how many cards (default 8)")
    add("--memory", type=checked(machine.parse_size), metavar="SIZE", help="memory on each card, such as 2GiB")


def add_program(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-m", dest="module", nargs=argparse.REMAINDER, help="MODULE [ARGS]: run a module")
    parser.add_argument("script", nargs=argparse.REMAINDER, help="SCRIPT [ARGS]")


def program(parser: argparse.ArgumentParser, arguments: argparse.Namespace) -> list[str]:
    """What follows `python` on the command line."""
    if arguments.module:
        return ["-m", *arguments.module, *arguments.script]
    script = arguments.script[1:] if arguments.script[:1] == ["--"] else arguments.script
    if not script:
        parser.error("name a SCRIPT, or a module with -m")
    if not Path(script[0]).exists():
        parser.error(f"there is no file {script[0]!r}; for a module such as pytest, use -m")
    return script


def environment(chip: str | None, devices: str | None, memory: str | None) -> dict[str, str]:
    """The environment of a program on that machine, in which `import torch` is enough to get the device."""
    settings = {"NPUSIM_CHIP": chip, "NPUSIM_DEVICES": devices, "NPUSIM_MEMORY": memory, "NPUSIM_AUTOLOAD": "1"}
    return os.environ | {name: value for name, value in settings.items() if value is not None}


def python(arguments: list[str]) -> list[str]:
    return [sys.executable, *arguments]
