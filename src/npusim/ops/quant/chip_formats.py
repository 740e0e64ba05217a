"""The narrow number formats that a call names, as far as this chip has them."""

from collections.abc import Sequence

import torch

from npusim.numerics.quant.number_formats import INT8, NumberFormat, TypeCode, format_named, named_type, values_of
from npusim.ops.limits import page
from npusim.rules.proof import Proof
from npusim.rules.rule import Rule
from npusim.target import machine
from npusim.target.chips import BEFORE_950
from npusim.target.errors import require

NEEDS_950 = Rule(
    "dtype.narrow_float",
    "Operators compute with float8, HiFloat8, float4 and MX scales only on the 950",
    "Quantise to int8 or int4 on this chip, or target the 950.",
    page("npu_grouped_matmul_swiglu_quant_v2"),
    BEFORE_950,
    proof=Proof("torch_npu.npu_dynamic_quant(f16(2, 32), dst_type=torch.float8_e4m3fn)", chip="<<910B|950>>"),
)


def find_format(code: TypeCode) -> NumberFormat | None:
    """The narrow format that a dtype or code names, if this chip has it. None for float16 and other plain types."""
    found = format_named(code)
    if found and not found.is_integer:
        NEEDS_950.broken(f"the dtype {found} is not supported on {machine.chip().name}")
    return found


def number_format(
    code: TypeCode | None, allowed: Sequence[NumberFormat], name: str = "dst_type", default: NumberFormat = INT8
) -> NumberFormat:
    """The format that the argument `name` asks for."""
    found = default if code is None else find_format(code)
    if found not in allowed:
        require(False, f"{name} must be one of {list(allowed)}, but is {found or named_type(code or 0)}")
    assert found
    return found


def decode(stored: torch.Tensor, kind: NumberFormat | TypeCode | None = None, dim: int = -1) -> torch.Tensor:
    """The float32 values of a tensor that holds `kind` (by default its own dtype), packed along `dim` if four-bit."""
    if not isinstance(kind, NumberFormat):
        kind = find_format(stored.dtype if kind is None else kind)
    return values_of(stored, kind, dim)
