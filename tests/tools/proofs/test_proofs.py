"""Every rule from both sides. `-k 'npu_ffn.'` or `-k rank-limit` picks some of those that run in this process."""

import functools
import sys

import pytest
import torch
from ranks import on_ranks

from npusim.integration.catalogue import every_rule
from npusim.rules.proof import SIDES, choose
from npusim.tools.proofs.derived import programs_of, proof_of
from npusim.tools.proofs.running import fault

PROOFS = {rule.id: proof for rule in every_rule().values() if (proof := proof_of(rule))}


def place_of(proof, side):
    """Where a program runs: in a group of so many ranks, "apart", or "here"."""
    is_apart = proof.watched or "triton" in proof.program
    return int(choose(str(proof.ranks), side)) or ("apart" if is_apart else "here")


@functools.cache
def at(place):
    return [(rule_id, side) for rule_id, proof in PROOFS.items() for side in SIDES if place_of(proof, side) == place]


def assert_proved(cases):
    faults = []
    for rule_id, side in cases:
        rule = every_rule()[rule_id]
        programs = programs_of(rule)
        assert programs["broken"] != programs["twin"], f"the proof of {rule_id} has no <<broken|twin>>"
        if found := fault(rule, side, programs[side]):
            faults.append(f"{rule_id} on the {programs[side].chip}: {found}\n{programs[side].source}")
    assert not faults, "\n".join(faults)


def test_every_rule_has_a_proof():
    assert [rule_id for rule_id in every_rule() if rule_id not in PROOFS] == [], "see `Add a rule` in CONTRIBUTING.md"


@pytest.mark.parametrize("rule_id", dict(at("here")))
def test_rule(rule_id):
    if rule_id.startswith("_scaled") and not hasattr(torch, rule_id.partition(".")[0]):
        pytest.skip("newer than this torch")
    assert_proved(case for case in at("here") if case[0] == rule_id)


@on_ranks(*sorted({place_of(proof, side) for proof in PROOFS.values() for side in SIDES} - {"here", "apart"}))
def test_rules_of_groups(rank, size):
    assert_proved(at(size))


def test_rules_of_triton_and_of_the_watch(run_python):
    """Neither can be taken out of a process again."""
    run_python(f"""
        from npusim.integration.provided import provide_triton
        provide_triton()
        import runpy, sys, torch_npu
        from npusim.tools.check import watch
        from npusim.tools.proofs.running import recorder
        sys.path += {sys.path}
        tests = runpy.run_path({__file__!r})
        watch.start(recorder)
        tests["assert_proved"](tests["at"]("apart"))
    """)
