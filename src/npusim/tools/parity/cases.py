"""The programs that go to the card: both of every rule, and every operator's sample calls."""

import base64
import hashlib
import itertools
import json
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from npusim.device.calls import tensors
from npusim.integration import catalogue
from npusim.ops.registry import OPERATORS
from npusim.rules.proof import Proof
from npusim.rules.rule import Rule
from npusim.tools.parity import card
from npusim.tools.parity.card import Record
from npusim.tools.proofs.derived import programs_of
from npusim.tools.proofs.programs import JOINING, Program, write_out
from npusim.tools.proofs.sample_text import Sample, reference, samples_of

_PATTERN = 2039  # elements that a larger tensor of measurements repeats; a prime, so that its rows differ
_STEERING = (torch.bool, torch.int32, torch.int64)  # masks and indices go whole
_SHAREABLE = r"^torch\.npu\.(?:config\.\w+ = \w+|set_compile_mode\(\S+\))$"
_LASTING = (
    r"npu\.(?!npu_|_npu_|Format|synchronize)[\w.]+ ?[(=]|torch\.(?:backends|use_|set_|compile)|os\.|_group\(|_window"
)


def case_of(name: str, program: Program, *, may_warn: bool = False, **more: Any) -> Record:
    """One that may change its process gets a new one, as does one that may warn: a warning comes only once."""
    text = program.source.replace(JOINING, "")
    rest = re.sub(r"torch\.ops\.\w+\.|" + _SHAREABLE, "", text, flags=re.MULTILINE)
    is_alone = may_warn or re.search(_LASTING, rest)
    settings = name if is_alone else " ".join(re.findall(_SHAREABLE, text, flags=re.MULTILINE))
    env = {variable: value for variable, value in program.env.items() if not variable.startswith("NPUSIM_")}
    optional = {"env": env, "ranks": program.ranks, "settings": settings}
    case = {"id": name, "program": text, **{key: value for key, value in optional.items() if value}, **more}
    return {"digest": hashlib.sha256(json.dumps(case).encode()).hexdigest()[:12], **case}


def _of_rule(rule: Rule) -> Iterator[Record]:
    for side, program in programs_of(rule).items():
        may_warn = side == "broken" and rule.severity == "warning" and not (rule.report_only or program.watched)
        yield case_of(f"{rule.id} {side}", program, may_warn=may_warn)


def _packed(tensor: torch.Tensor) -> list[Any]:
    dense = tensor.clone()  # keeps the order of the strides, and closes any gaps
    memory = torch.empty(0, dtype=torch.uint8).set_(dense.untyped_storage())
    kept = memory if tensor.dtype in _STEERING else memory[: _PATTERN * tensor.element_size()]
    data = base64.b64encode(zlib.compress(kept.numpy().tobytes(), 9)).decode()
    return [str(tensor.dtype).removeprefix("torch."), list(dense.shape), list(dense.stride()), data]


def _of_sample(sample: Sample) -> Record:
    """Its results are what it returns, then what it writes."""
    source, positions = sample.source, itertools.count()
    declared = source.operator

    def text(name: str, value: Any) -> str:
        if isinstance(value, list | tuple):
            return f"[{', '.join(text(name, item) for item in value)}]"
        moved = f"inputs[{next(positions)}]" + ".npu()" * (name not in declared.on_host)
        return f"nz({moved})" if getattr(value, "is_tiled", False) else moved

    given = {name: text(name, value) for name, value in sample.by_rank[0].items() if tensors(value)}
    written = {name: f"written_{name}" for name in declared.written if name in given}
    call = f"sample({reference(sample)}, {', '.join(f'{name}={value}' for name, value in (given | written).items())})"
    lines = [f"{variable} = {given[name]}" for name, variable in written.items()]
    lines.append(f"results = [{', '.join((call, *written.values()))}]")
    program = write_out(Proof("\n".join(lines), ranks=source.ranks), "twin")
    inputs = [list(map(_packed, tensors(arguments))) for arguments in sample.by_rank]
    name = f"{declared.qualified_name.removeprefix('npu::')} sample {sample.position}"
    return case_of(name, program, has_values=source.has_defined_values, inputs=inputs)


def _can_travel(sample: Sample) -> bool:
    """A tensor that was made on the device holds addresses there."""
    return all(tensor.is_cpu for tensor in tensors(sample.by_rank[0]))


def _every_case(patterns: list[str] | None) -> Iterator[Record]:
    def may_match(name: str) -> bool:
        return bool(card.chosen([{"id": name}], patterns and [pattern.partition(" ")[0] for pattern in patterns]))

    for rule_id, rule in sorted(catalogue.every_rule().items()):
        if may_match(rule_id):
            yield from _of_rule(rule)
    for name, declared in sorted(OPERATORS.items()):
        if may_match(name.removeprefix("npu::")):
            yield from map(_of_sample, filter(_can_travel, samples_of(declared)))


def cases(patterns: list[str] | None = None) -> list[Record]:
    catalogue.load_device()
    return card.chosen(list(_every_case(patterns)), patterns)


def script(included: list[Record]) -> str:
    """A case to a line, with its program readable and its tensors last."""
    lines = "".join(f"    {case!r},\n" for case in included)
    template, marker = Path(card.__file__).read_text(encoding="utf-8"), '\n\nif __name__ == "__main__":'
    return template.replace(marker, f"\n\nCASES += [\n{lines}]\n{marker}")
