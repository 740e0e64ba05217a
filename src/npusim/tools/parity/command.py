"""The `parity` command."""

import argparse
import collections
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from npusim.integration import provided
from npusim.target import releases
from npusim.target.chips import find_chip
from npusim.tools import launch
from npusim.tools.check.report import printable
from npusim.tools.parity import card, results
from npusim.tools.parity.card import Record

_HEADINGS: dict[results.Kind, str] = {"refusal": "Refusals", "shape": "Shapes and dtypes", "value": "Values"}


def add_options(parser: argparse.ArgumentParser) -> None:
    action = parser.add_mutually_exclusive_group(required=True)
    action.add_argument("--export", type=Path, metavar="FILE", help="write the script to run on the card")
    action.add_argument("result", type=Path, nargs="?", metavar="RESULT", help="the JSON file that the script wrote")
    parser.add_argument("--only", action="append", metavar="PATTERN", help="such as 'npu_rms_norm*'; may be repeated")


def _cases(patterns: list[str] | None) -> list[Record]:
    from npusim.tools.parity.cases import cases

    return cases(patterns)


def _export(path: Path, patterns: list[str] | None) -> int:
    from npusim.tools.parity.cases import script

    try:
        if path.exists() and not (path.is_file() and path.read_bytes().startswith(f'"""{card.__doc__}'[:40].encode())):
            raise ValueError(f"{str(path)!r} exists, and is not an earlier export. Name another file.")
        if not (included := _cases(patterns)):
            raise ValueError("--only matches no rule and no operator. `npusim explain NAME` gives the nearest names.")
        path.write_text(script(included), encoding="utf-8")
    except OSError as error:
        raise ValueError(f"cannot write {str(path)!r}: {error.strerror}") from None
    print(f"Wrote {len(included):,} programs to {path}. On the card, run: python {path.name} result.json")
    return 0


def _release(version: str) -> str:
    """The last that npusim knows, at or before the card's."""
    if not version:
        return releases.DEFAULT_RELEASE
    earlier = [known for known in releases.ALL_RELEASES if releases.order(known) <= releases.order(version)]
    return earlier[-1] if earlier else releases.ALL_RELEASES[0]


def on_npusim(included: list[Record], settings: dict[str, str]) -> Record:
    """Outcomes by id, from the script that a card gets. Neither the user's settings nor their project's apply."""
    from npusim.tools.parity.cases import script

    ours = ("NPUSIM_CACHE_DIR", "NPUSIM_CXXFLAGS")
    kept = {k: v for k, v in os.environ.items() if k in ours or not k.startswith(("NPUSIM_", "ASCEND_RT_"))}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "programs.py").write_text(script(included), encoding="utf-8")
        command = launch.python(["programs.py", "result.json"])
        with subprocess.Popen(command, cwd=folder, env=kept | settings, stderr=subprocess.PIPE, text=True) as child:
            for line in child.stderr or ():
                if not line.startswith("Wrote "):
                    print(f"on npusim: {line}", end="", file=sys.stderr)
        if child.returncode:
            raise ValueError("the programs could not be run on npusim, for the reason above.")
        return results.read(Path(folder, "result.json"))["cases"]


def _compare(path: Path, patterns: list[str] | None) -> int:
    result = results.read(path)
    machine, theirs = result["machine"], result["cases"]
    chip, release = find_chip(machine["chip"]), _release(machine["cann"])
    wanted = [case["id"] for case in card.chosen([{"id": name} for name in theirs if name.strip()], patterns)]
    known = {case["id"]: case for case in _cases(patterns or (wanted if len(wanted) < 200 else None))} if wanted else {}
    same = [known[name] for name in wanted if name in known and known[name]["digest"] == theirs[name]["digest"]]
    if not same:
        raise ValueError(
            f"{str(path)!r} has no program to compare. Check --only, and use the npusim and torch that made the script."
        )
    settings = launch.settings(chip.name, str(machine["cards"]), cann=release)
    ours = on_npusim(same, settings | {provided.TRITON: str(int(machine["triton"]))})
    ran = [case for case in same if case["id"] in ours]
    absent = [case["id"] for case in ran if theirs[case["id"]]["outcome"] == "absent" != ours[case["id"]]["outcome"]]
    compared = [case for case in ran if case["id"] not in absent]
    by_kind = collections.defaultdict(list)
    for case in compared:
        if found := results.difference(case, theirs[case["id"]], ours[case["id"]]):
            by_kind[found.kind].append(found)

    origin = "Another npusim, not a card" if machine["simulated"] else "The card"
    lines = [
        f"{origin}: {machine['chip']}, CANN {machine['cann'] or 'unknown'}, torch_npu {machine['torch_npu']}",
        f"npusim: {chip.name}, CANN {release}",
    ]
    for kind, heading in _HEADINGS.items():
        lines += ["", heading] * bool(by_kind[kind])
        for found in by_kind[kind]:
            lines += [f"  {found.case}", f"    card:   {found.on_card}", f"    npusim: {found.on_npusim}"]
    count = sum(map(len, by_kind.values()))
    lines += ["", f"They disagree on {count:,} of {len(compared):,} programs."]
    if absent:
        names = ", ".join(sorted({name.split()[0].partition(".")[0] for name in absent}))
        lines.append(f"Not compared, since the card's torch_npu lacks a name that they use: {len(absent):,} ({names}).")
    if changed := len(wanted) - len(ran):
        lines.append(f"Not compared, since this npusim or torch does not have the same program: {changed:,}.")
    print("\n".join(map(printable, lines)))
    return int(count > 0)


def run(parser: argparse.ArgumentParser, arguments: argparse.Namespace) -> int:
    return _export(arguments.export, arguments.only) if arguments.export else _compare(arguments.result, arguments.only)
