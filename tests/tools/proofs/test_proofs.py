"""Every rule from both sides. `-k 'npu_ffn.'` or `-k rank-limit` picks some of those that run in this process."""

import sys

import pytest
import torch
from ranks import on_ranks

from npusim.integration.catalogue import every_rule
from npusim.ops import samples
from npusim.rules.proof import SIDES, choose
from npusim.tools.proofs.derived import programs_of, proof_of
from npusim.tools.proofs.running import fault, run

# Calls that we cannot compute either. Any other that a limit refuses is computed once its rule is passed over.
BEYOND_US = {"npu_lightning_indexer.key_heads", "npu_quant_lightning_indexer.key_heads"}


def place_of(rule, side):
    """Where a program runs: in a group of so many ranks, "apart", or "here"."""
    sources = samples.load().get(f"npu::{rule.id.partition('.')[0]}", [])
    if not (rule.proof or any(source.ranks for source in sources)):
        return "here"  # no rank need spend time on deriving it
    proof = proof_of(rule)
    is_apart = proof and (proof.watched or "triton" in proof.program)
    return (proof and int(choose(str(proof.ranks), side))) or ("apart" if is_apart else "here")


PLACES = {(rule.id, side): place_of(rule, side) for rule in every_rule().values() for side in SIDES}


def at(place):
    return [case for case, found in PLACES.items() if found == place]


def assert_proved(cases):
    faults = []
    for rule_id, side in cases:
        rule = every_rule()[rule_id]
        programs = programs_of(rule)
        assert programs, f"{rule_id} has no proof: see `Add a rule` in CONTRIBUTING.md"
        assert programs["broken"] != programs["twin"], f"the proof of {rule_id} has no <<broken|twin>>"
        if found := fault(rule, side, programs[side]):
            faults.append(f"{rule_id} on the {programs[side].chip}: {found}\n{programs[side].source}")
    assert not faults, "\n".join(faults)


@pytest.mark.parametrize("rule_id", dict(at("here")))
def test_rule(rule_id):
    if rule_id.startswith("_scaled") and not hasattr(torch, rule_id.partition(".")[0]):
        pytest.skip("newer than this torch")
    assert_proved((rule_id, side) for side in SIDES if PLACES[rule_id, side] == "here")
    rule = every_rule()[rule_id]
    is_limit = rule_id.startswith(("npu_", "_npu_")) and (rule.proof or rule_id.endswith(".same_dtype"))
    if is_limit and rule.severity == "error" and rule_id not in BEYOND_US:
        assert run(programs_of(rule)["broken"], collect=True).error is None


@on_ranks(*sorted(set(PLACES.values()) - {"here", "apart"}))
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
