"""`npu-smi info` for the simulated machine, in the layouts that scripts parse. What only a card can measure is NA."""

import argparse
import os
import sys

import npusim
from npusim.target import machine
from npusim.target.chips import MIB, Chip

_VERSION = f"npusim-{npusim.__version__} (simulated)"
_WIDTHS = (27, 15, 52)


def _rule(fill: str) -> str:
    return "+" + "+".join(fill * width for width in _WIDTHS) + "+"


def _row(*cells: str) -> str:
    widths = _WIDTHS if len(cells) > 1 else [sum(_WIDTHS) + 2]
    return "|" + "|".join(f" {cell}".ljust(width) for cell, width in zip(cells, widths)) + "|"


def _overview(cards: range, name: str) -> list[str]:
    memory = f"0    / {machine.capacity() // MIB}"  # processes do not share a simulated card
    lines = [
        _rule("-").replace("-+-", "---"),
        _row(f"npu-smi {npusim.__version__:<24} Version: {_VERSION}"),
        _rule("-"),
    ]
    lines.append(_row("NPU   Name", "Health", f"{'Power(W)':<12}{'Temp(C)':<18}Hugepages-Usage(page)"))
    lines += [_row("Chip", "Bus-Id", f"{'AICore(%)':<12}{'Memory-Usage(MB)':<18}HBM-Usage(MB)"), _rule("=")]
    for card in cards:
        lines.append(_row(f"{card:<6}{name}", "OK", f"{'NA':<12}{'NA':<18}0    / 0"))
        lines += [_row("0", "NA", f"{'NA':<12}{'0    / 0':<18}{memory}"), _rule("=")]
    return lines


def _columns(*cells: object) -> str:
    return "\t" + "".join(f"{cell!s:<31}" for cell in cells).rstrip()


def _field(name: str, value: object) -> str:
    return f"\t{name:<31}: {value}"


def _topology(cards: range) -> list[str]:
    """Any card reaches any other, and is no nearer to one CPU than to the rest."""
    cpus = f"0-{(os.cpu_count() or 1) - 1}"
    rows = [["", *(f"NPU{card}" for card in cards), "CPU Affinity"]]
    rows += [[f"NPU{card}", *("X" if other == card else "HCCS" for other in cards), cpus] for card in cards]
    return ["".join(f"{cell:<11}" for cell in row).rstrip() for row in rows]


def _board(chip: Chip) -> dict[str, str]:
    """The newer chips give their name in two parts, which vllm-ascend's setup.py joins."""
    series, _, part = chip.name.partition("_")
    whole = {"Chip Type": "Ascend", "Chip Name": series.removeprefix("Ascend")}
    return ({"Chip Name": series, "NPU Name": part} if part else whole) | {"Software Version": _VERSION}


def _report(arguments: argparse.Namespace) -> list[str]:
    cards, name = range(machine.installed_devices()), machine.chip().name.removeprefix("Ascend")
    if arguments.m:
        rows = (_columns(card, 0, card, f"Ascend {name}") for card in cards)
        return [_columns("NPU ID", "Chip ID", "Chip Logic ID", "Chip Name"), *rows]
    if arguments.l:
        entries = (line for card in cards for line in ("", _field("NPU ID", card), _field("Chip Count", 1)))
        return [_field("Total Count", len(cards)), *entries]
    if not arguments.t:
        return _overview(cards, name)
    if arguments.t == "topo":
        return _topology(cards)
    if arguments.i not in cards:
        raise ValueError(f"-t {arguments.t} needs -i with a card id below {len(cards)}, but got {arguments.i}")
    fields = {"Health Status": "OK"} if arguments.t == "health" else _board(machine.chip())
    return [_field(*field) for field in ({"NPU ID": arguments.i, "Chip ID": 0} | fields).items()]


def main() -> int:
    parser = argparse.ArgumentParser(prog="npu-smi", description="Describes the machine that npusim simulates.")
    parser.add_argument("-v", action="version", version=f"npu-smi version: {_VERSION}")
    parser.add_argument("command", choices=["info"])
    views = parser.add_mutually_exclusive_group()
    views.add_argument("-l", action="store_true", help="list the cards")
    views.add_argument("-m", action="store_true", help="map cards to logical ids")
    views.add_argument("-t", choices=["board", "health", "topo"], help="one card, its health, or the links")
    parser.add_argument("-i", type=int, help="the card, for -t")
    parser.add_argument("-c", type=int, choices=[0], help="the chip on that card")
    try:
        print(*_report(parser.parse_args()), sep="\n")
    except ValueError as error:
        parser.error(str(error))
    return 0


if __name__ == "__main__":
    sys.exit(main())
