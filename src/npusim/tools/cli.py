"""The `npusim` command."""

import argparse
import os
import shlex
import sys

import npusim
from npusim.target import machine
from npusim.target.chips import GIB
from npusim.target.installation import require_sole_owner
from npusim.tools import launch, provide, toolkit
from npusim.tools.check import command as check_command
from npusim.tools.explain import command as explain_command
from npusim.tools.parity import command as parity_command
from npusim.tools.size import command as size_command


def _run(parser: argparse.ArgumentParser, arguments: argparse.Namespace) -> int:
    command = launch.python(launch.program(parser, arguments))
    os.execve(command[0], command, launch.environment(arguments, arguments.chip))


def _env(parser: argparse.ArgumentParser, arguments: argparse.Namespace) -> int:
    for name, value in launch.chosen_variables(arguments, arguments.chip).items():
        print(f"export {name}={shlex.quote(value)}")
    return 0


def _build(parser: argparse.ArgumentParser, arguments: argparse.Namespace) -> int:
    from npusim.device.core.build import build

    toolkit.home(machine.cann())
    print(build())
    return 0


def _info(parser: argparse.ArgumentParser, arguments: argparse.Namespace) -> int:
    import torch

    from npusim.device.core.build import is_whole, library_path

    chip, core = machine.chip(), library_path()
    borrowed = "" if chip.memory or os.environ.get("NPUSIM_MEMORY") else " (no public figure; the default chip's)"
    facts = {
        "npusim": npusim.__version__,
        "torch": torch.__version__,
        "chip": f"{chip.name} (simulated, as on CANN {machine.cann()})",
        "devices": f"{len(machine.visible_devices())} visible of {machine.installed_devices()}",
        "memory": f"{machine.capacity() / GIB:.2f} GiB each{borrowed}",
        "core": core if is_whole(core) else "not built yet, or damaged; `npusim build` or the first import builds it",
    }
    for name, value in facts.items():
        print(f"{name:<8} {value}")
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="npusim", description="A software Ascend NPU for PyTorch.")
    parser.add_argument("--version", action="version", version=f"npusim {npusim.__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    run = commands.add_parser("run", help="run a program on a simulated machine", allow_abbrev=False)
    launch.add_machine_options(run)
    launch.add_program(run)
    run.set_defaults(command=_run, parser=run)

    check = commands.add_parser(
        "check",
        help="run a program, and report all that the chip would refuse or do badly",
        description="Run a program past each thing that the chip would refuse, and report them all by line. "
        "Repeat --chip to compare chips.",
        epilog="Exit status: 0 if clean, 1 if errors were found, 2 for bad usage or if the program itself failed.",
        allow_abbrev=False,
    )
    check_command.add_options(check)
    check.set_defaults(command=check_command.run, parser=check)

    size = commands.add_parser(
        "size",
        help="run a job at full scale without its values, and report whether it fits",
        description="Run a program as `check` does, but with no values in large tensors. Report whether it fits on "
        "the card, what fills the card, and what the chip would refuse at these shapes.",
        epilog="Exit status: 0 if clean, 1 if it does not fit or has other errors, 2 for bad usage or if the program "
        "failed or could not go on.",
        allow_abbrev=False,
    )
    size_command.add_options(size)
    size.set_defaults(command=size_command.run, parser=size)

    explain = commands.add_parser(
        "explain",
        help="describe a rule or an operator, or find the rules behind an error from a real card",
        epilog="Exit status: 0 if something was found, 1 if no rule matches the error, 2 for an unknown name.",
    )
    explain_command.add_options(explain)
    explain.set_defaults(command=explain_command.run, parser=explain)

    parity = commands.add_parser(
        "parity",
        help="compare npusim with a real card",
        description="Export a script to run on a card, or compare what it recorded there with what npusim does.",
        epilog="Exit status: 0 if they agree, 1 if they disagree, 2 for bad usage.",
        allow_abbrev=False,
    )
    parity_command.add_options(parity)
    parity.set_defaults(command=parity_command.run, parser=parity)

    env = commands.add_parser(
        "env", help='print the settings of `run` for a shell: eval "$(npusim env)"', allow_abbrev=False
    )
    launch.add_machine_options(env)
    env.set_defaults(command=_env, parser=env)

    stand_in = commands.add_parser("provide", help="make pip take torch-npu or triton-ascend for installed")
    stand_in.add_argument("requirements", nargs="+", metavar="NAME[==VERSION]", help="torch-npu or triton-ascend")
    stand_in.set_defaults(command=provide.run, parser=stand_in)

    for name, command, summary in (
        ("build", _build, "compile the core now, not at the first import"),
        ("info", _info, "show the simulated machine and the state of the core"),
    ):
        subparser = commands.add_parser(name, help=summary)
        subparser.set_defaults(command=command, parser=subparser)
    return parser


def main(argv: list[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    try:
        require_sole_owner()
        return arguments.command(arguments.parser, arguments)
    except (ValueError, ImportError) as error:  # a bad setting, or a core that cannot be built
        print(f"npusim: {error}", file=sys.stderr)
        return 2
