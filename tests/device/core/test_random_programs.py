"""Random sequences of views, writes, resizes, casts and copies do the same on the device as on the CPU."""

import random

import pytest
import torch

import torch_npu

pytestmark = pytest.mark.filterwarnings("ignore")


def random_shape(draw):
    return [draw.randint(0, 5) for _ in range(draw.randint(0, 4))]


def grow(tensor, shape):
    """Resizes, and gives the bytes that this may add a value."""
    held = tensor.untyped_storage().nbytes()
    tensor.resize_(shape)
    torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())[held:] = 0
    return tensor


def recast(tensor, format):
    """Works on a copy and returns one, because casts and views of internal formats have aliasing rules of their own."""
    copy = tensor.clone(memory_format=torch.contiguous_format)
    if copy.is_cpu:
        return copy
    tiled = torch_npu.npu_format_cast(copy, format)
    return torch.zeros_like(copy).copy_(tiled.clone().add_(1).sub_(1))


def random_step(draw):
    """A function of two tensors. What it makes anew is contiguous, as the chip's results are."""
    dim, other, shape, number = draw.randint(-2, 2), draw.randint(-2, 2), random_shape(draw), draw.randint(0, 3)
    strides = [draw.randint(0, 4) for _ in shape]
    dtype, format = draw.choice([torch.float32, torch.int32, torch.int64]), draw.choice([2, 3, 4, 29])
    return draw.choice(
        [
            lambda a, b: a.transpose(dim, other),
            lambda a, b: a.narrow(dim, number, 2),
            lambda a, b: a.select(dim, number),
            lambda a, b: a.unsqueeze(dim),
            lambda a, b: a.view(-1),
            lambda a, b: a.expand(2, *a.shape),
            lambda a, b: a.unfold(dim, 2, 1),
            lambda a, b: a.diagonal(),
            lambda a, b: a.as_strided(shape, strides, number),
            lambda a, b: a.fill_(number),
            lambda a, b: a.neg_(),
            lambda a, b: a.add_(b.flip(0).contiguous()),
            lambda a, b: a.copy_(b.to("cpu", copy=True)),
            lambda a, b: a.transpose_(dim, other),
            lambda a, b: a.set_(b),
            lambda a, b: grow(a, shape),
            lambda a, b: torch.neg(a.contiguous(), out=a.new_empty(0)).contiguous(),
            lambda a, b: (a - b).contiguous(),
            lambda a, b: torch.cat([a, b], dim).contiguous(),
            lambda a, b: a.to(dtype),
            lambda a, b: a.clone(),
            lambda a, b: recast(a, format),
        ]
    )


def attempt(step, pool, first, second):
    try:
        pool.append(step(pool[first], pool[second]))
    except (RuntimeError, IndexError):
        return False
    return True


@pytest.mark.parametrize("seed", range(40))
def test_random_program(seed, internal_formats, rules_off):
    draw = random.Random(seed)
    on_cpu = [torch.randint(-9, 9, random_shape(draw)).float() for _ in range(4)]
    on_npu = [tensor.npu() for tensor in on_cpu]
    for number in range(60):
        step, first, second = random_step(draw), draw.randrange(len(on_cpu)), draw.randrange(len(on_cpu))
        if not attempt(step, on_cpu, first, second):
            attempt(step, list(on_npu), first, second)  # may do anything but crash or write
        else:
            on_npu.append(step(on_npu[first], on_npu[second]))
        for expected, found in zip(on_cpu, on_npu):
            assert torch.equal(found.cpu(), expected), f"step {number}, line {step.__code__.co_firstlineno}"
