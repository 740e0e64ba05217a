"""What many operators `require` of their arguments. `shapes.py` checks several shapes against each other."""

from collections.abc import Sequence

import torch

from npusim.numerics.sizes import broadcasts_to
from npusim.target.errors import require


class BadValuesError(RuntimeError):
    """A refusal that a call without values cannot meet."""


def has_values(tensor: torch.Tensor) -> bool:
    """False in a call without values, and for a fake tensor."""
    return tensor.untyped_storage().device.type != "meta"


def require_values(condition: object, message: str) -> None:
    """`require`, where the condition reads a tensor's values."""
    require(condition, message, error=BadValuesError)


def require_shape(name: str, tensor: torch.Tensor, *sizes: int | None) -> None:
    """None stands for any size."""
    shape = tensor.shape
    if len(shape) != len(sizes) or any(size is not None and size != found for size, found in zip(sizes, shape)):
        wanted = ", ".join("*" if size is None else str(size) for size in sizes)
        require(False, f"{name} must have shape [{wanted}], but has {list(shape)}")


def require_rank(name: str, tensor: torch.Tensor, *ranks: int) -> None:
    if tensor.dim() not in ranks:
        require(False, f"{name} must have {' or '.join(map(str, ranks))} dimensions, but has {list(tensor.shape)}")


def require_broadcast(name: str, tensor: torch.Tensor, shape: Sequence[int]) -> None:
    if not broadcasts_to(tensor.shape, shape):
        require(False, f"{name} must broadcast to {list(shape)}, but has shape {list(tensor.shape)}")


def require_choice(name: str, value: object, *choices: object) -> None:
    if value not in choices:
        require(False, f"{name} must be one of {', '.join(map(repr, choices))}, but is {value!r}")


def require_dtype(allowed: Sequence[torch.dtype], /, **tensors: torch.Tensor | None) -> None:
    for name, tensor in tensors.items():
        if tensor is not None:
            require_choice(f"the dtype of {name}", tensor.dtype, *allowed)


def given(name: str, tensor: torch.Tensor | None, when: str = "") -> torch.Tensor:
    """An optional argument that this call needs."""
    require(tensor is not None, f"{name} must be given{when and ' '}{when}, but is None")
    assert tensor is not None
    return tensor


def lies_within(values: torch.Tensor, low: int, high: int) -> bool:
    """Whether every value lies in [low, high). Python reads only the answer, which a repeated call gives again."""
    if values.dtype not in (torch.int32, torch.int64):
        return not values.numel() or (low <= int(values.min()) and int(values.max()) < high)
    least, most = max(low, torch.iinfo(values.dtype).min), min(high - 1, torch.iinfo(values.dtype).max)
    return torch.equal(values.clamp(least, most), values) if least <= most else not values.numel()


def require_within(name: str, values: torch.Tensor, low: int, high: int) -> None:
    """Every value lies in [low, high). That is checked whenever the values are there."""
    if has_values(values) and not lies_within(values, low, high):
        least, most = int(values.min()), int(values.max())
        require_values(False, f"{name} must lie in [{low}, {high}), but spans {least} to {most}")


def require_range(name: str, value: float | Sequence[float], low: float, high: float | None = None) -> None:
    """A number, or each of a list, lies from `low` to `high` inclusive."""
    for number in value if isinstance(value, Sequence) else (value,):
        if not (number >= low and (high is None or number <= high)):
            bounds = f"at least {low}" if high is None else f"from {low} to {high}"
            require(False, f"{name} must be {bounds}, but is {value}")


def require_absent(when: str, /, **arguments: object) -> None:
    """These arguments have no use in this call. Each is its value, or whether it differs from its default."""
    for name, value in arguments.items():
        if value is not None and value is not False:
            require(False, f"{name} has no use {when}. Leave it out.")
