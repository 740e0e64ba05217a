"""The operators' sample calls as text, in the short forms of `programs.py`."""

import functools
import re
from dataclasses import dataclass
from typing import Any

import torch

from npusim.ops import samples
from npusim.ops.registry import OPERATORS, Operator

DTYPES = {
    "f16": torch.float16,
    "bf16": torch.bfloat16,
    "f32": torch.float32,
    "f64": torch.float64,
    "c64": torch.complex64,
    "e4m3": torch.float8_e4m3fn,
    "e5m2": torch.float8_e5m2,
    "e8m0": torch.float8_e8m0fnu,
    "i8": torch.int8,
    "i16": torch.int16,
    "i32": torch.int32,
    "i64": torch.int64,
    "u8": torch.uint8,
    "bools": torch.bool,
}
_WORDS = {dtype: word for word, dtype in DTYPES.items()}
_MOST_LISTED = 32
_LARGEST_INDEX = 1 << 20  # a larger integer is a packed scale, or several small values


@dataclass(frozen=True)
class Sample:
    source: samples.Source
    position: int  # among those of its overload
    by_rank: tuple[dict[str, Any], ...]  # the arguments

    def text_of(self, name: str, dtype: torch.dtype | None = None) -> str:
        """An argument, with its tensors in another dtype if one is given."""
        values = [arguments[name] for arguments in self.by_rank]
        texts = [_text(value, dtype, name in self.source.operator.on_host) for value in values]
        if len(set(texts)) == 1:
            return texts[0]
        return "rank" if texts == list(map(str, range(len(texts)))) else f"[{', '.join(texts)}][rank]"


def _swapped_dimension(tensor: torch.Tensor) -> int | None:
    """The first of two neighbouring dimensions, if the tensor is a contiguous one with those transposed."""
    candidates = () if tensor.is_contiguous() else reversed(range(tensor.dim() - 1))
    return next((dim for dim in candidates if tensor.transpose(dim, dim + 1).is_contiguous()), None)


def _tensor_text(tensor: torch.Tensor, dtype: torch.dtype, on_host: bool) -> str:
    """Indices and lengths keep their values. Other values hardly ever decide whether the chip takes a call."""
    if on_host:
        return f"torch.tensor({tensor.tolist()}, dtype={dtype})"
    has_numbers = tensor.dtype in (torch.int32, torch.int64) and bool(tensor.any())
    is_packed = has_numbers and bool(tensor.abs().max() > _LARGEST_INDEX)
    is_short = 0 < tensor.numel() <= _MOST_LISTED and tensor.dim()
    swapped = _swapped_dimension(tensor)
    shape = list((tensor if swapped is None else tensor.transpose(swapped, swapped + 1)).shape)
    if is_short and not is_packed and (has_numbers or tensor.dtype == torch.bool):
        text, swapped = f"{_WORDS[dtype]}({tensor.tolist()})", None
    elif has_numbers and tensor.min() > 0 and dtype == tensor.dtype:
        text = f"torch.full({shape}, {int(tensor.min()):{'#x' if is_packed else 'd'}}, dtype={dtype}).npu()"
    elif has_numbers and not is_packed and tensor.dim() == 1 and tensor.count_nonzero() <= _MOST_LISTED // 4:
        found = {place: number for place, number in enumerate(tensor.tolist()) if number}
        text = f"{_WORDS[dtype]}([{found}.get(i, 0) for i in range({len(tensor)})])"
    elif dtype in _WORDS:
        text = f"{_WORDS[dtype]}({str(shape)[1:-1]})"
    else:
        text = f"torch.zeros({shape}, dtype={dtype}).npu()"
    if swapped is not None:
        text += ".mT" if swapped == tensor.dim() - 2 else f".transpose({swapped}, {swapped + 1})"
    return f"nz({text})" if getattr(tensor, "is_tiled", False) else text


def _text(value: Any, dtype: torch.dtype | None, on_host: bool) -> str:
    if isinstance(value, torch.Tensor):
        return _tensor_text(value, dtype or value.dtype, on_host)
    if isinstance(value, list | tuple):
        return f"[{', '.join(_text(item, dtype, on_host) for item in value)}]"
    if isinstance(value, torch.device):
        return f"torch.{value!r}"
    if isinstance(value, float):
        return re.sub(r"(inf|nan)", r"torch.\1", repr(value))
    return "hcom" if value == samples.UNNAMED_GROUP else repr(value)


@functools.cache
def samples_of(declared: Operator) -> list[Sample]:
    found: list[Sample] = []
    for source in samples.load().get(declared.qualified_name, []):
        by_rank = [source.make(samples.UNNAMED_GROUP, rank) for rank in range(source.ranks)] or [source.make()]
        found += [Sample(source, position, calls) for position, calls in enumerate(zip(*by_rank), len(found))]
    return found


def path_of(declared: Operator) -> str:
    return f"torch.ops.{declared.namespace}.{declared.overload_name}"


def reference(sample: Sample) -> str:
    """What `sample(...)` takes first."""
    return f"{path_of(sample.source.operator).removeprefix('torch.ops.').removeprefix('npu.')}[{sample.position}]"


def find(text: str) -> Sample:
    """From `npu_x`, `npu_x.out[1]` or `atb.npu_x`."""
    name, _, position = text.rstrip("]").partition("[")
    declared = OPERATORS.get(name.replace(".", "::", 1)) or OPERATORS[f"npu::{name}"]
    return samples_of(declared)[int(position or 0)]


def changed_call(text: str, changes: dict[str, str]) -> str:
    sample = find(text)
    declared = sample.source.operator
    parts: list[str] = []
    if unknown := changes.keys() - declared.defaults.keys():
        raise ValueError(f"{declared.name} has no argument {min(unknown)!r}; it has {', '.join(declared.defaults)}")
    for name, argument in zip(declared.defaults, declared.overload._schema.arguments):
        value = changes.get(name) or sample.text_of(name)
        if argument.name == "self":  # it cannot be a keyword, and so nothing before it can
            parts = [*(part.partition("=")[2] for part in parts), value]
        elif name in changes or not argument.has_default_value() or value != _text(argument.default_value, None, False):
            parts.append(f"{argument.name}={value}")
    return f"{path_of(declared)}({', '.join(parts)})"
