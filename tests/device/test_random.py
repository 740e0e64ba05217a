import struct

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

DRAWS = {
    "rand": lambda x: torch.rand(x.shape, device=x.device),
    "randn_like": torch.randn_like,
    "randint": lambda x: torch.randint(1000, x.shape, device=x.device),
    "randperm": lambda x: torch.randperm(len(x), device=x.device),
    "bernoulli": torch.bernoulli,
    "multinomial": lambda x: torch.multinomial(x, 20),
    "exponential_": lambda x: x.clone().exponential_(),
    "normal": lambda x: torch.normal(x, 1),
    "dropout": F.dropout,
    "rrelu": lambda x: F.rrelu(-x, training=True),
    "attention": lambda x: F.scaled_dot_product_attention(*[x.view(1, 1, 8, 8)] * 3, dropout_p=0.5),
}


@pytest.mark.parametrize("draw", DRAWS.values(), ids=DRAWS)
def test_draws_use_the_devices_own_generator(draw):
    x, others = torch.full([64], 0.5, device="npu:1"), (torch.get_rng_state(), torch.npu.get_rng_state(0))
    state = torch.npu.get_rng_state(1)
    first, second = draw(x), draw(x)
    torch.npu.set_rng_state(state, 1)
    assert torch.equal(draw(x), first) and not torch.equal(first, second)
    assert all(map(torch.equal, others, (torch.get_rng_state(), torch.npu.get_rng_state(0))))


def test_the_state_is_a_seed_and_an_offset():
    torch.manual_seed(7)
    torch.rand(3, device="npu")
    assert struct.unpack("Qq", torch.npu.get_rng_state().numpy()) == (7, 12)
    with pytest.raises(RuntimeError, match="RNG state is wrong size"):
        torch.npu.set_rng_state(torch.get_rng_state())
    with pytest.raises(RuntimeError, match="multiple of 4"):
        torch.npu.default_generators[0].set_offset(3)


def test_a_generator_argument_is_honoured():
    state = torch.npu.get_rng_state()
    first, second = (torch.randn(5, device="npu", generator=torch.Generator("npu").manual_seed(3)) for _ in range(2))
    assert torch.equal(first, second) and torch.equal(state, torch.npu.get_rng_state())
    with pytest.raises(RuntimeError, match="Expected a 'npu' device type for generator but found 'cpu'"):
        torch.randn(5, device="npu", generator=torch.Generator())


def test_fork_rng():
    with torch.random.fork_rng([0], device_type="npu"):
        inside = torch.rand(4, device="npu")
    assert torch.equal(torch.rand(4, device="npu"), inside)


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_checkpointing_draws_the_same_mask_again(use_reentrant):
    x = torch.ones(200, device="npu", requires_grad=True)
    y = checkpoint(F.dropout, x, use_reentrant=use_reentrant)
    y.sum().backward()
    assert torch.equal(x.grad, y) and 50 < y.count_nonzero() < 150


@pytest.mark.parametrize("dtype", [torch.int8, torch.int64, torch.bool])
def test_normal_integers_are_cast_from_floats(dtype):
    def draw(dtype):
        torch.npu.manual_seed(3)
        return torch.empty(99, dtype=dtype, device="npu").normal_(20, 5).cpu()

    assert torch.equal(draw(dtype), draw(torch.float32).to(dtype))


def test_a_state_is_found_by_the_index_of_any_device():
    torch.npu.manual_seed_all(1)
    torch.rand(4, device="npu:1")
    assert torch.equal(torch.npu.get_rng_state("cuda:1"), torch.npu.get_rng_state(1))
    torch.npu.set_rng_state(torch.npu.get_rng_state(1), torch.device("cuda"))
    assert torch.equal(torch.npu.get_rng_state(), torch.npu.get_rng_state(1))
