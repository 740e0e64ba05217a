"""Record what each new rule says, for `npusim explain`. --all records every rule again; --check only looks for gaps."""

import argparse
import re
import sys

from npusim.integration import catalogue, provided
from npusim.rules.sources import Evidence, evidence_of
from npusim.tools import launch
from npusim.tools.explain import messages
from npusim.tools.parity.cases import case_of
from npusim.tools.parity.command import on_npusim
from npusim.tools.proofs import running
from npusim.tools.proofs.derived import programs_of

HEADER = "# Written by tools/record_messages.py: each rule's id, and its message when its own program breaks it.\n"


def record(ids: list[str]) -> dict[str, str]:
    """Programs that need a group or Triton run in processes of their own."""
    catalogue.load_device()
    found, apart = dict.fromkeys(ids, ""), []
    for rule in map(catalogue.every_rule().__getitem__, ids):
        program = programs_of(rule).get("broken")
        if not program:
            continue
        if program.ranks or program.needs_triton:
            machine = {"NPUSIM_CHIP": program.chip, "NPUSIM_CANN": program.cann}
            apart.append(case_of(rule.id, program) | {"env": program.env | machine})
        elif program.watched:  # without the watch, only what a card would raise is left
            found[rule.id] = str(running.run(program, collect=False).error or "")
        else:
            found[rule.id] = running.run_broken(rule, program).message_of(rule) or ""
    outcomes = on_npusim(apart, launch.settings() | {provided.TRITON: "1"}) if apart else {}
    for rule_id, outcome in outcomes.items():
        said = outcome.get("message", "").partition(": ")[2] or "".join(outcome.get("warnings", [])[-1:])
        found[rule_id] = "" if outcome.get("message", "").startswith("AssertionError") else said
    return {key: " ".join(re.split(r"\[ERROR\]|npusim: ", text)[0].split()) for key, text in found.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--all", action="store_true")
    parser.add_argument("--check", action="store_true")
    arguments = parser.parse_args()
    # What comes from CANN's repositories stays in its one place.
    ids = sorted(key for key, rule in catalogue.every_rule().items() if evidence_of(rule.source) is not Evidence.CANN)
    known = {} if arguments.all else messages.recorded()
    if not arguments.check:
        known = known | record([rule_id for rule_id in ids if rule_id not in known])
        messages.PATH.write_text(HEADER + "".join(f"{key}\t{known[key]}".rstrip() + "\n" for key in ids), "utf-8")
    elif sorted(known) != ids:
        sys.exit(f"{messages.PATH.name} is out of date. Run `make docs`.")


if __name__ == "__main__":
    main()
