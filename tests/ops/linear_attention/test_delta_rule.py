import pytest
import torch
import torch.nn.functional as F
from formulas import assert_near, bfloat, call, exact, ints, refused
from support import run_op, to_npu

import torch_npu


def tokens(count, size=8):
    query, key = (F.normalize(bfloat(count, 2, size), dim=2) for _ in range(2))
    return (query, key, bfloat(count, 4, 6)), {"beta": torch.rand(count, 4).bfloat16(), "g": -torch.rand(count, 4)}


def steps(state, rows, query, key, value, beta, g=None, gk=None):
    """Each token's result and the state after it, as the paper's product of matrices."""
    for row in rows:
        q, k = (part[row].repeat_interleave(2, 0)[..., None] for part in (query, key))
        state = state if g is None else state * g[row].exp()[:, None, None]
        state = state if gk is None else state @ gk[row].exp().diag_embed()
        rate = beta[row][:, None, None]
        state = state @ (torch.eye(k.shape[1]) - rate * k @ k.mT) + rate * value[row][..., None] @ k.mT
        yield (state @ q)[..., 0] * 0.5, state


@pytest.mark.parametrize("speculative", [False, True])
def test_recurrent_steps_store_every_state(speculative):
    (operands, gates), state, slots = tokens(7), bfloat(9, 4, 6, 8), ints(8, 2, 5, 0, 3, 1, 7)
    gates |= {"gk": -torch.rand(7, 4, 8)} if speculative else {"g": None}
    options = gates | {"scale": 0.5, "actual_seq_lengths": ints(0, 2, 1, 4), "ssm_state_indices": slots}
    options["num_accepted_tokens"] = ints(1, 2, 1, 3) if speculative else None
    expected, states = [], state.double()
    for rows, start in zip((range(2), range(2, 3), range(3, 7)), (1, 2, 5) if speculative else (0, 2, 3)):
        for row, (out, after) in zip(rows, steps(state[slots[start]].double(), rows, *exact(operands), **exact(gates))):
            states[slots[row]] = after
            expected.append(out)
    expected = torch.stack(expected), states
    assert_near(run_op("npu_recurrent_gated_delta_rule_functional", *operands, state, **options), expected)
    assert_near(run_op("npu_recurrent_gated_delta_rule", *operands, state, **options), expected[0])
    written = state.npu()
    torch_npu.npu_recurrent_gated_delta_rule(*to_npu(operands), written, **to_npu(options))
    assert_near(written, states)


@pytest.mark.parametrize(
    "changes, complaint",
    [
        ({"actual_seq_lengths": ints(9)}, "npu_recurrent_gated_delta_rule.size"),
        ({"actual_seq_lengths": ints(8, 2)}, "add up to at most 9"),
        ({"ssm_state_indices": torch.arange(1, 10).int()}, "ssm_state_indices must lie in [0, 9)"),
        ({"num_accepted_tokens": ints(1, 2)}, "must lie from 1 to the lengths"),
        ({"scale": None}, "scale cannot be empty"),
        ({"beta": torch.rand(9, 4)}, "DT_FLOAT"),
    ],
)
def test_recurrent_refusals(changes, complaint):
    operands, gates = tokens(9)
    options = gates | {"scale": 0.5, "actual_seq_lengths": ints(8, 1), "ssm_state_indices": torch.arange(9).int()}
    call("npu_recurrent_gated_delta_rule", *operands, torch.randn(9, 4, 6, 8), **options)
    with refused(complaint):
        call("npu_recurrent_gated_delta_rule", *operands, torch.randn(9, 4, 6, 8), **options | changes)


@pytest.mark.parametrize("decay", [0.0, 0.05, 30.0])
def test_chunks_give_what_single_steps_do(decay, use_chip):
    (operands, gates), initial = tokens(155), torch.randn(3, 4, 6, 8)
    gates["g"] *= decay
    options = gates | {"scale": 0.5, "actual_seq_lengths": ints(150, 0, 5), "initial_state": initial}
    with refused("npu_chunk_gated_delta_rule.half_state"):
        call("npu_chunk_gated_delta_rule", *operands, **options)
    assert (
        call("npu_chunk_gated_delta_rule", *operands, **options | {"initial_state": initial.bfloat16()})[1].itemsize
        == 2
    )
    use_chip("Ascend950")
    first, last = (
        list(steps(state.double(), rows, *exact(operands), **exact(gates)))
        for state, rows in ((initial[0], range(150)), (initial[2], range(150, 155)))
    )
    expected = torch.stack([out for out, _ in first + last]), torch.stack((first[-1][1], initial[1], last[-1][1]))
    assert_near(run_op("npu_chunk_gated_delta_rule", *operands, **options), expected)
