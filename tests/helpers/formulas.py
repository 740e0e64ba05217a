"""Comparing an operator with a formula for it, which is evaluated in float64."""

import re

import pytest
import torch
from support import run_op, to_cpu, to_npu
from torch.utils._pytree import tree_leaves, tree_map_only

# A few roundings in each type.
_TOLERANCE = {torch.float32: 1e-4, torch.float16: 3e-3, torch.bfloat16: 2e-2}


def half(*shape):
    return torch.randn(*shape).half()


def bfloat(*shape):
    return torch.randn(*shape).bfloat16()


def ones(dtype):
    return lambda *shape: torch.ones(shape, dtype=dtype)


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


def exact(tree):
    return tree_map_only(torch.Tensor, lambda t: t.detach().double() if t.is_floating_point() else t, tree)


def assert_near(found, expected, precision=None):
    """Floats agree to their own precision, or to that of the dtype `precision`; integers agree exactly."""
    found, expected = tree_leaves(to_cpu(found)), tree_leaves(expected)
    assert len(found) == len(expected)
    for ours, theirs in zip(found, expected):
        tolerance = _TOLERANCE[precision or ours.dtype] if ours.is_floating_point() else 0
        torch.testing.assert_close(ours.double(), theirs.detach().double(), rtol=tolerance, atol=tolerance)


def call(name, *args, **kwargs):
    """`run_op` without PyTorch's checks of the registration."""
    return run_op(name, *args, opcheck=(), **kwargs)


def check_formula(name, formula, *args, **kwargs):
    """The operator's results, which must be `formula` of its positional arguments."""
    found = run_op(name, *args, **kwargs)
    assert_near(found, formula(*exact(args)))
    return found


def check_gradients(operator, formula, *inputs):
    """Both functions give one tensor, and must have the same gradients."""
    ours, theirs = ([part.requires_grad_() for part in parts] for parts in (to_npu(inputs), exact(inputs)))
    found, expected = operator(*ours), formula(*theirs)
    assert_near(found, expected)
    seed = torch.randn(found.shape).to(found.dtype)
    grads = torch.autograd.grad(found, ours, seed.npu())
    assert_near(grads, torch.autograd.grad(expected, theirs, seed.double()), inputs[0].dtype)


def refused(rule_or_phrase):
    return pytest.raises(RuntimeError, match=re.escape(rule_or_phrase))


def rms(x, gamma, epsilon=1e-6):
    return x / (x.square().mean(-1, keepdim=True) + epsilon).sqrt() * gamma


def rotated(x, cos, sin, mode="half"):
    if mode == "interleave-half":
        return rotated(torch.cat((x[..., ::2], x[..., 1::2]), -1), cos, sin)
    if mode == "interleave":
        return x * cos + torch.stack((-x[..., 1::2], x[..., ::2]), -1).flatten(-2) * sin
    parts = x.chunk(4 if mode == "quarter" else 2, -1)
    return x * cos + torch.cat([part for a, b in zip(parts[::2], parts[1::2]) for part in (-b, a)], -1) * sin
