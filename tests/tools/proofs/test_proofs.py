"""Every rule from both sides. `-k 'npu_ffn.'` or `-k rank-limit` picks some of those that run in this process."""

import sys

import pytest
import torch
from ranks import on_ranks

from npusim.integration.catalogue import every_rule
from npusim.ops import samples
from npusim.rules.proof import SIDES, Proof, choose
from npusim.target.releases import DEFAULT_RELEASE
from npusim.tools.proofs.derived import programs_of, proof_of
from npusim.tools.proofs.programs import write_out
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


OTHER_CLAUSES = [
    ("abs.dtype", "310P", "torch.npu.set_compile_mode(jit_compile=False); <<bf16|f16>>(2).abs()"),
    ("im2col.dtype", "<<910B|950>>", "F.unfold(f64(1, 1, 4, 4), 2)"),
    ("npu_grouped_matmul.activation", "910B", "sample(npu_grouped_matmul[1], act_type=<<3|2>>)"),
    ("npu_grouped_matmul.transposed", "910B", "sample(npu_grouped_matmul, x=[<<f16(16, 6).T|f16(6, 16)>>])"),
    (
        "npu_moe_init_routing_v2.padding",
        "910B",
        "sample(npu_moe_init_routing_v2[2], active_expert_range=[<<1|0>>, 4])",
    ),
    ("npu_dynamic_block_quant.block_size", "910B", "sample(npu_dynamic_block_quant, row_block_size=<<128|1>>)"),
    (
        "npu_dynamic_mx_quant.block_multiple",
        "950",
        "torch_npu.npu_dynamic_mx_quant(f16(2, 64), block_size=<<1056|1024>>)",
    ),
    ("npu_quant_matmul.dtypes", "910B", "sample(npu_quant_matmul, scale=<<bf16|f32>>(8))"),
    ("npu_quant_matmul.dtypes", "910B", "sample(npu_quant_matmul, output_dtype=torch.<<float16|int8>>)"),
    ("npu_quant_matmul.width", "910B", "torch_npu.npu_quant_matmul(i8(2, 8), <<i8(8, 65536)|i8(65536, 8).T>>, f32(1))"),
    ("npu_transpose_batchmatmul.operands", "950", "sample(npu_transpose_batchmatmul, weight=<<i8|f16>>(2, 6, 4))"),
    (
        "_scaled_mm.dtypes",
        "950",
        "x = e4m3(16, 16); torch._scaled_mm(x, x, f32(), f32(), <<f32|f16>>(16), None, torch.half)",
    ),
]


@pytest.mark.parametrize("side", SIDES)
@pytest.mark.parametrize(("rule_id", "chip", "text"), OTHER_CLAUSES, ids=[case[0] for case in OTHER_CLAUSES])
def test_a_clause_that_the_rule_s_own_proof_leaves_out(rule_id, chip, text, side):
    assert fault(every_rule()[rule_id], side, write_out(Proof(text, chip, DEFAULT_RELEASE), side)) is None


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
