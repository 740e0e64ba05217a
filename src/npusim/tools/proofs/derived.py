"""Finds each rule's proof: its own, or one that follows from its row of a table or its operator's declaration."""

import dataclasses
import functools
import re
import warnings
from collections.abc import Iterable, Iterator

import torch

from npusim.device.calls import tensors
from npusim.ops import samples
from npusim.ops.aten.rules.kernels import JUDGED, KERNELS, Kernel
from npusim.ops.registry import OPERATORS
from npusim.rules.proof import SIDES, Proof, Side
from npusim.rules.rule import Rule
from npusim.target.chips import BEFORE_A2, DEFAULT_CHIP, Family, find_chip
from npusim.target.releases import DEFAULT_RELEASE
from npusim.tools.proofs.kernel_calls import call_for, make_call
from npusim.tools.proofs.programs import Program, write_out
from npusim.tools.proofs.sample_text import Sample, reference, samples_of

_WIDE = (torch.float32, torch.float16, torch.bfloat16, torch.float64)
_INTEGERS = (torch.int64, torch.int32, torch.int8, torch.int16)


def _by_preference(families: Iterable[Family]) -> list[Family]:
    order = (DEFAULT_CHIP.family, Family.A5, Family.A3, Family.P310, Family.GEN1, Family.B310)
    return sorted(families, key=order.index)


def _runs_on_the_cpu(label: str, dtype: torch.dtype) -> bool:
    try:
        with warnings.catch_warnings(record=True):
            make_call(label, torch.ones(4, 4, dtype=dtype))
    except RuntimeError:
        return False
    return True


def _of_kernel(kernel: Kernel) -> Proof:
    """A dtype that the CPU takes comes first: only that shows that the refusal is the chip's and not torch's."""
    label, families = kernel.rule.id.removesuffix(".dtype"), _by_preference(kernel.rule.chips)
    refusals = [(family, dtype) for family in families for dtype in JUDGED if dtype not in kernel.accepted(family)]
    family, refused = next((each for each in refusals if _runs_on_the_cpu(label, each[1])), refusals[0])
    taken = next(dtype for dtype in kernel.accepted(family) if _runs_on_the_cpu(label, dtype))
    setting = "torch.npu.set_compile_mode(jit_compile=False)\n" * (family in BEFORE_A2)
    return Proof(f"{setting}x = torch.ones(4, 4, dtype=<<{refused}|{taken}>>).npu()\n{call_for(label)}", family.value)


def _others(dtype: torch.dtype) -> Iterator[torch.dtype]:
    """The likeliest mistakes first."""
    return (each for each in ((*_WIDE, *_INTEGERS) if dtype.is_floating_point else _INTEGERS + _WIDE) if each != dtype)


def _with_dtype(sample: Sample, names: Iterable[str], dtype: torch.dtype) -> Proof:
    changes = ", ".join(f"{name}=<<{sample.text_of(name, dtype)}|{sample.text_of(name)}>>" for name in names)
    return Proof(f"sample({reference(sample)}, {changes})", sample.source.chip, ranks=sample.source.ranks)


def _of_sample(rule: Rule, kind: str, sample: Sample) -> Iterator[Proof]:
    declared, source = sample.source.operator, sample.source
    given = {name: found[0].dtype for name, value in sample.by_rank[0].items() if (found := tensors(value))}
    if kind == "chip":
        chips = f"<<{_by_preference(rule.chips)[0].value}|{source.chip}>>"
        yield Proof(f"sample({reference(sample)})", chips, ranks=source.ranks)
    elif kind == "dtype":
        for name in (name for name in declared.dtypes if name in given):
            # Floats of one dtype change together, or a card might refuse the call only because they differ.
            names = [each for each in given if given[each] == given[name]] if given[name].is_floating_point else [name]
            yield from (_with_dtype(sample, names, d) for d in _others(given[name]) if d not in declared.dtypes[name])
    elif kind == "same_dtype" and find_chip(source.chip).family in rule.chips:
        sharing = [name for name in re.findall(r"`(\w+)`", rule.summary) if name in given]
        for name in sharing[1:]:
            allowed = declared.dtypes.get(name, _WIDE + _INTEGERS)
            yield from (_with_dtype(sample, [name], d) for d in _others(given[name]) if d in allowed)


def _derived(rule: Rule) -> Proof | None:
    if kernel := next((kernel for kernel in KERNELS if kernel.rule is rule), None):
        return _of_kernel(kernel)
    name, _, kind = rule.id.partition(".")
    calls = (sample for each in OPERATORS.values() if each.name == name for sample in samples_of(each))
    return next((proof for sample in calls for proof in _of_sample(rule, kind, sample)), None)


def _home(rule: Rule) -> str:
    """A chip that has the rule, and if possible one that takes the samples of the operator that it is named for."""
    sources = samples.load().get(f"npu::{rule.id.partition('.')[0]}", [])
    taking = {find_chip(source.chip).family for source in sources}
    return _by_preference(taking.intersection(rule.chips) or rule.chips)[0].value


@functools.cache
def proof_of(rule: Rule) -> Proof | None:
    proof = Proof(rule.proof) if isinstance(rule.proof, str) else rule.proof or _derived(rule)
    release = DEFAULT_RELEASE if DEFAULT_RELEASE in rule.releases else rule.releases[-1]
    return proof and dataclasses.replace(proof, chip=proof.chip or _home(rule), cann=proof.cann or release)


def programs_of(rule: Rule) -> dict[Side, Program]:
    proof = proof_of(rule)
    return {side: write_out(proof, side) for side in SIDES} if proof else {}
