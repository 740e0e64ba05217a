"""How the chip serves each ATen overload. An overload with no traits is left to torch's decomposition.

kernel, fallback, unsupported: it has a kernel on the chip, is copied to the CPU and back, or fails.
custom: it is one of upstream's own operators, not ATen's.
aclnn-only, aclop-only: it has just one of CANN's two kinds of kernel.
structured: torch derives it from its `out=` overload.
takes-internal, internal-by-aclop, refuses-internal: what becomes of an input in an internal format.
same-device: even a CPU tensor with no dimensions is refused.
whole: torch would decompose it, but the chip has a kernel for all of it.
"""

from pathlib import Path


def _read() -> dict[str, frozenset[str]]:
    table: dict[str, frozenset[str]] = {}
    for section in Path(__file__).with_suffix(".txt").read_text().split("\n[")[1:]:
        heading, _, names = section.partition("]")
        table |= dict.fromkeys(
            (name if "::" in name else f"aten::{name}" for name in names.split()), frozenset(heading.split())
        )
    return table


_TRAITS = _read()


def traits(name: str) -> frozenset[str]:
    return _TRAITS.get(name, frozenset())


def having(trait: str) -> list[str]:
    return [name for name, found in _TRAITS.items() if trait in found]
