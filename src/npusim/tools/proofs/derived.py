"""Finds each rule's proof: its own, or one that follows from its declaration."""

import dataclasses

from npusim.rules.proof import SIDES, Proof, Side
from npusim.rules.rule import Rule
from npusim.target.chips import DEFAULT_CHIP
from npusim.target.releases import DEFAULT_RELEASE
from npusim.tools.proofs.programs import Program, write_out


def proof_of(rule: Rule) -> Proof | None:
    proof = Proof(rule.proof) if isinstance(rule.proof, str) else rule.proof
    home = DEFAULT_CHIP.family if DEFAULT_CHIP.family in rule.chips else rule.chips[-1]
    release = DEFAULT_RELEASE if DEFAULT_RELEASE in rule.releases else rule.releases[-1]
    return proof and dataclasses.replace(proof, chip=proof.chip or home.value, cann=proof.cann or release)


def programs_of(rule: Rule) -> dict[Side, Program]:
    proof = proof_of(rule)
    return {side: write_out(proof, side) for side in SIDES} if proof else {}
