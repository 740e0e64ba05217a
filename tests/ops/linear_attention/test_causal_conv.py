import pytest
import torch
import torch.nn.functional as F
from formulas import assert_near, call, check_formula, check_gradients, half, ints, refused
from support import run_op, to_npu

import torch_npu

pytestmark = pytest.mark.usefixtures("on_950")


def convolved(x, weight):
    """Of [length, batch, channels] tokens, after zeros."""
    out = F.conv1d(x.double().permute(1, 2, 0), weight.double().T[:, None], padding=2, groups=x.shape[2])
    return out[..., :-2].permute(2, 0, 1)


def whole(x, weight):
    return convolved(x[:, None], weight)[:, 0]


def test_masked_convolution_and_its_gradient(use_chip):
    x, weight, mask = half(9, 2, 16), half(3, 16), torch.rand(2, 9) > 0.3
    check_formula("npu_masked_causal_conv1d", convolved, x, weight)
    check_gradients(
        lambda *parts: torch_npu.npu_masked_causal_conv1d(*parts, mask=mask.npu()),
        lambda *parts: convolved(*parts) * mask.T[..., None],
        *(x, weight),
    )
    assert not run_op("npu_masked_causal_conv1d_backward", x, x, weight, mask=mask & False)[1].any()
    with refused("npu_masked_causal_conv1d.width"):
        call("npu_masked_causal_conv1d", x, half(4, 16))
    use_chip("Ascend910B3")
    with refused("npu_masked_causal_conv1d.chip"):
        call("npu_masked_causal_conv1d", x, weight)


def step(x, weight, states, **options):
    return torch_npu.npu_fused_causal_conv1d(x.npu(), weight.npu(), states, **to_npu(options))


def test_prefill_then_decode_is_one_convolution():
    first, second, weight, states = half(8, 64), half(2, 64), half(3, 64), half(4, 2, 64).npu()
    untouched, lines = states[[0, 2]].clone(), {"cache_indices": ints(3, -1, 1)}
    prompt = torch.cat((first[:7], half(2, 64), second[:1]))
    out = step(prompt, weight, states, query_start_loc=ints(0, 7, 9, 10), num_computed_tokens=ints(0, 0, 0), **lines)
    assert_near(out, torch.cat((whole(first, weight)[:7], torch.zeros(2, 64), whole(second, weight)[:1])))
    out = step(torch.stack((first[7:], half(1, 64), second[1:])), weight, states, **lines)
    assert_near((out[0], out[2]), (whole(first, weight)[7:], whole(second, weight)[1:]))
    assert torch.equal(states[[0, 2]], untouched)


@pytest.mark.parametrize("accepted", [1, 2, 3])
def test_rejected_guesses_leave_no_trace(accepted):
    x, guesses, weight, states = half(3, 64), half(3, 64), half(3, 64), half(1, 4, 64).npu()
    step(guesses[None], weight, states, num_computed_tokens=ints(0))
    out = step(x[None], weight, states, num_accepted_tokens=ints(accepted), num_computed_tokens=ints(accepted))
    assert_near(out[0], whole(torch.cat((guesses[:accepted], x)), weight)[accepted:])


@pytest.mark.parametrize("count", [9, 10])
def test_cached_prefixes_hold_the_end_of_each_block(count):
    x, weight, states = half(2 + count, 64), half(3, 64), half(5, 2, 64).npu()
    states[4] = x[:2]
    out = step(
        x[None, 2:],
        weight,
        states,
        cache_indices=ints(4, 0, 2)[None],
        num_computed_tokens=ints(2),
        initial_state_idx=ints(0),
        block_idx_first_scheduled_token=ints(0),
        block_idx_last_scheduled_token=ints(2),
        block_size=4,
    )
    assert_near((out[0], states[4], states[0], states[2]), (whole(x, weight)[2:], x[2:4], x[6:8], x[-2:]))


def test_pangu_drops_windows_that_start_before_the_sequence_and_v2_works_in_place():
    x, weight, states = half(2, 4, 64), half(3, 64), half(2, 2, 64)
    options = {"num_computed_tokens": ints(0, 1), "conv_mode": "pangu", "residual_connection": 1}
    expected = torch.stack([whole(torch.cat(pair), weight)[2:] for pair in zip(states, x)])
    expected[0, :2], expected[1, :1] = 0, 0
    assert_near(run_op("npu_fused_causal_conv1d", x, weight, states, **options), expected + x)
    run_op("npu_fused_causal_conv1d_v2", x, weight, states, **options)
    written = x.npu()
    torch_npu.npu_fused_causal_conv1d_v2(written, weight.npu(), states.npu(), **to_npu(options))
    assert_near(written, expected + x)


@pytest.mark.parametrize(
    "channels, options, complaint",
    [
        (48, {}, "npu_fused_causal_conv1d.size"),
        (64, {"cache_indices": ints(0, 2)}, "so no line 2"),
        (64, {"query_start_loc": ints(0, 5, 9)}, "must rise from 0 to 8"),
        (64, {"num_accepted_tokens": ints(1, 2)}, "num_accepted_tokens must lie in [1, 2)"),
        (64, {"conv_mode": "pangu"}, "num_computed_tokens must be given"),
        (64, {"initial_state_idx": ints(0, 0)}, "initial_state_idx has no use"),
        (64, {"num_computed_tokens": ints(0, -1)}, "num_computed_tokens must lie in"),
    ],
)
def test_refusals(channels, options, complaint):
    with refused(complaint):
        call("npu_fused_causal_conv1d", half(2, 4, channels), half(3, channels), half(2, 2, channels), **options)


@pytest.mark.parametrize(
    "name, value",
    [
        ("bias", half(64)),
        ("activation", "silu"),
        ("run_mode", 1),
        ("initial_state_mode", ints(0, 1)),
        ("conv_mode", "qwen"),
        ("block_size", 256),
    ],
)
def test_what_the_chip_ignores_warns(name, value, recwarn):
    arguments = half(2, 4, 64), half(3, 64), half(2, 2, 64)
    plain = call("npu_fused_causal_conv1d", *arguments)
    assert not recwarn
    with pytest.warns(UserWarning, match=f"{name} has no effect"):
        assert torch.equal(call("npu_fused_causal_conv1d", *arguments, **{name: value}), plain)
