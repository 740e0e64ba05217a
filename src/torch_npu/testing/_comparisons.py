"""The verdicts behind `assertRtolEqual` and `assertEqual`.

Each function returns None for a pass, or the reason for a failure. They keep the backend's blind spots on purpose
(integer differences wrap, equal infinities are outliers), so that a test passes here exactly when it passes there.
"""

from typing import Any

import numpy as np
import torch

_WIDE_DTYPES = ("int8", "uint8", "int16", "uint16", "int32", "int64", "float32", "float64")
_NO_SUBTRACTION = (torch.bool, torch.uint16, torch.uint32, torch.uint64)


def _as_array(values: Any) -> np.ndarray:
    if isinstance(values, torch.Tensor):
        values = values.float() if values.dtype == torch.bfloat16 else values
        return values.numpy(force=True)
    return np.asarray(values)


def describe(x: Any, y: Any, wrong: Any, criterion: str) -> str:
    """How many elements are `wrong`, and the one among them where x and y lie furthest apart."""
    x, y, wrong = _as_array(x), _as_array(y), _as_array(wrong)
    positions = np.flatnonzero(wrong)
    with np.errstate(all="ignore"):
        distances = np.abs(x.flat[positions].astype(np.complex128) - y.flat[positions])
    worst = positions[distances.argmax()]
    index = tuple(int(coordinate) for coordinate in np.unravel_index(worst, wrong.shape))
    return (
        f"{len(positions)} of {wrong.size} elements differ ({criterion}); "
        f"the worst is at index {index}: {x[index]!s} against {y[index]!s}, off by {distances.max():.6g}"
    )


def _misplaced_nans(x: Any, y: Any) -> str | None:
    misplaced = (x != x) != (y != y)
    return describe(x, y, misplaced, "NaN on one side only") if misplaced.any() else None


def _too_many_outliers(x: np.ndarray, y: np.ndarray, tolerance: float, floor: float) -> str | None:
    """`tolerance` bounds the absolute error, the relative error, and the share of elements that may exceed each."""
    if reason := _misplaced_nans(x, y):
        return reason
    with np.errstate(all="ignore"):
        distance = np.abs(y - x)
        scale = np.add(np.maximum(np.abs(x), np.abs(y)), floor)
        judged = ~np.isnan(x)
        far = ~(distance <= tolerance) & judged
        # A shared NaN has no scale, so it is never relatively close.
        relatively_far = ~(distance / scale <= tolerance)
    counts = np.count_nonzero(far), np.count_nonzero(relatively_far)
    if min(counts) <= x.size * tolerance:
        return None
    criterion = f"by more than {tolerance:g}, and {counts[1]} do relatively; {int(x.size * tolerance)} may"
    both = far & relatively_far
    if np.count_nonzero(both) not in (0, counts[0]):
        return describe(x, y, both, f"both absolutely and relatively; {counts[0]} do {criterion}")
    return describe(x, y, far, criterion)


def relative_mismatch(x: Any, y: Any, prec: float, prec16: float) -> str | None:
    """Compare two tensors or two arrays of one shape and dtype."""
    if tuple(x.shape) != tuple(y.shape):
        return f"shape error: {tuple(x.shape)} against {tuple(y.shape)}"
    if x.dtype != y.dtype:
        return f"dtype error: {x.dtype} against {y.dtype}"
    if isinstance(x, torch.Tensor):
        x, y = x.detach().cpu(), y.detach().cpu()
        if x.dtype == torch.bfloat16:
            wrong = ~torch.isclose(x, y, rtol=prec16, atol=prec16)
            return f"result error! {describe(x, y, wrong, f'rtol = atol = {prec16:g}')}" if wrong.any() else None
        x, y = _as_array(x), _as_array(y)
    if x.dtype.name == "bool":
        reason = describe(x, y, x != y, "compared exactly") if (x != y).any() else None
    elif x.dtype.name == "float16":
        reason = _too_many_outliers(x, y, prec16, floor=6e-8)
    elif x.dtype.name in _WIDE_DTYPES:
        reason = _too_many_outliers(x, y, prec, floor=1e-9)
    else:
        return f"required dtype in [bool, float16, {', '.join(_WIDE_DTYPES)}], not {x.dtype}"
    return reason and f"result error: {reason}"


def absolute_mismatch(x: torch.Tensor, y: torch.Tensor, prec: float, allow_inf: bool) -> str | None:
    """Compare two dense tensors in x's dtype, on any devices."""
    if x.shape != y.shape:
        return f"{x.shape} != {y.shape}"
    if x.numel() == 0:
        return None
    narrow = x.is_floating_point() and x.element_size() <= (2 if x.is_cpu else 1)
    dtype = torch.float32 if narrow else x.dtype
    x, y = x.detach().cpu().to(dtype), y.detach().cpu().to(dtype)
    if dtype in _NO_SUBTRACTION:
        x, y = x.long(), y.long()
    if reason := _misplaced_nans(x, y):
        return reason
    excused = x.isnan()
    if allow_inf:
        if (misplaced := x.isinf() != y.isinf()).any():
            return describe(x, y, misplaced, "infinite on one side only")
        excused |= x.isinf()
    distance = x - y if dtype in (torch.int8, torch.uint8) else (x - y).abs()
    wrong = ~((distance <= prec) | excused)
    if not wrong.any():
        return None
    hint = "; infinities need allow_inf=True" if x[wrong].isinf().any() else ""
    return describe(x, y, wrong, f"by more than {prec:g}{hint}")
