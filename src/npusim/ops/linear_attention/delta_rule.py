"""The gated delta rule: each token decays a state S, adds `beta * (v - S k) k^T` to it, and reads `S q`."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from npusim.numerics.preconditions import given, has_values, require_values, require_within
from npusim.ops.bodies import on_copies, takes
from npusim.ops.limits import DOCSTRINGS, limit, page
from npusim.ops.registry import operator
from npusim.rules.rule import Rule
from npusim.target.chips import A2_A3, FROM_A2
from npusim.target.errors import require

_RECURRENT, _CHUNKED = "npu_recurrent_gated_delta_rule", "npu_chunk_gated_delta_rule"
_CHUNK = 64
_STATES_AT_ONCE = 1 << 20  # floats

_RECURRENT_SIZES = Rule(
    f"{_RECURRENT}.size",
    f"`{_RECURRENT}` takes sequences of up to 8 tokens, and up to 256 heads of up to 512",
    f"Use {_CHUNKED} for longer sequences.",
    page(_RECURRENT),
    reads_values=True,
    proof="""
        count = <<9|8>>
        x, slots = bf16(count, 1, 16), i32([*range(count)])
        torch_npu.npu_recurrent_gated_delta_rule(x, x, x, bf16(count, 1, 16, 16), beta=bf16(count, 1), scale=0.5,
            actual_seq_lengths=i32([count]), ssm_state_indices=slots)
    """,
)
_CHUNKED_SIZES = limit(
    f"{_CHUNKED}.size",
    "takes up to 64 heads of up to 128",
    "Split the heads between calls.",
    proof="""
        sample(npu_chunk_gated_delta_rule, value=bf16(5, 2, <<144|128>>),
            initial_state=bf16(2, 2, <<144|128>>, 8))
    """,
)
_HALF_STATE = limit(
    f"{_CHUNKED}.half_state",
    "takes a float32 state only on the 950",
    "Cast initial_state to bfloat16.",
    A2_A3,
    proof="sample(npu_chunk_gated_delta_rule, initial_state=<<f32|bf16>>(2, 2, 6, 8))",
)


@dataclass
class _Tokens:
    query: Tensor
    key: Tensor
    value: Tensor
    beta: Tensor | None
    g: Tensor | None
    scale: float | None
    actual_seq_lengths: Tensor | None

    def __post_init__(self) -> None:
        require(self.scale is not None, "scale cannot be empty")
        heads, key_heads = self.value.shape[1], self.key.shape[1]
        require(heads % key_heads == 0, f"the {key_heads} heads of key must divide the {heads} of value")
        self.heads, self.size = heads, max(self.key.shape[2], self.value.shape[2])
        self._beta = given("beta", self.beta)
        self.lengths = lengths = given("actual_seq_lengths", self.actual_seq_lengths).long()
        self.starts, count = lengths.cumsum(0) - lengths, self.value.shape[0]
        if has_values(lengths):
            fits = (lengths >= 0).all() and lengths.sum() <= count
            require_values(fits, f"actual_seq_lengths must add up to at most {count}, but is {lengths.tolist()}")

    def read(self, rows: Tensor | slice) -> tuple[Tensor, ...]:
        """The scaled query, key, value, beta and log of the decay, each in float32 as [tokens, heads, size or 1]."""
        share = self.heads // self.key.shape[1]
        query, key = (part[rows].float().repeat_interleave(share, 1) for part in (self.query, self.key))
        beta = self._beta[rows].float()[..., None]
        log_decay = torch.zeros_like(beta) if self.g is None else self.g[rows].float()[..., None]
        return query * (self.scale or 0.0), key, self.value[rows].float(), beta, log_decay


_SHAPES = "value[T+,N+,V+] query[T,K+,D+] key[T,K,D] beta[T,N] g[T,N] actual_seq_lengths[B]"
_DTYPES = {
    **dict.fromkeys(("query", "key", "value", "beta"), (torch.bfloat16,)),
    "g": (torch.float32,),
    "actual_seq_lengths": (torch.int32,),
}
_STATE_DTYPES = (torch.bfloat16, torch.float32)
_RECURRENT_OPTIONS: dict[str, Any] = {
    "shapes": f"{_SHAPES} state[_,N,V,D] gk[T,N,D] ssm_state_indices[_] num_accepted_tokens[B]",
    "chips": FROM_A2,
}


@operator(
    """npu::npu_recurrent_gated_delta_rule(Tensor query, Tensor key, Tensor value, Tensor(a!) state, *,
    Tensor? beta=None, float? scale=None, Tensor? actual_seq_lengths=None, Tensor? ssm_state_indices=None,
    Tensor? num_accepted_tokens=None, Tensor? g=None, Tensor? gk=None) -> Tensor""",
    **_RECURRENT_OPTIONS,
)
@takes(_Tokens)
def npu_recurrent_gated_delta_rule(
    tokens: _Tokens,
    state: Tensor,
    ssm_state_indices: Tensor | None,
    num_accepted_tokens: Tensor | None,
    gk: Tensor | None,
) -> Tensor:
    """A few steps of each sequence from the state of its last accepted token, storing the state after every token."""
    slots, out = given("ssm_state_indices", ssm_state_indices), tokens.value.new_zeros(tokens.value.shape)
    _RECURRENT_SIZES.check(tokens.heads <= 256 and tokens.size <= 512, f"{tokens.heads} heads of {tokens.size}")
    if not has_values(out):
        return out
    accepted = torch.ones_like(tokens.starts) if num_accepted_tokens is None else num_accepted_tokens
    starts, accepted, lengths = (part[tokens.lengths > 0] for part in (tokens.starts, accepted, tokens.lengths))
    steps, count = max(lengths.tolist(), default=0), int(lengths.sum())
    _RECURRENT_SIZES.check(steps <= 8, f"{steps} in actual_seq_lengths")
    fits = ((accepted >= 1) & (accepted <= lengths)).all()
    require_values(
        fits, f"num_accepted_tokens, {accepted.tolist()}, must lie from 1 to the lengths, {lengths.tolist()}"
    )
    require_values(len(slots) >= count, f"ssm_state_indices must cover {count} tokens, but has {len(slots)} entries")
    require_within("ssm_state_indices", slots[:count], 0, len(state))
    for group in torch.arange(len(starts)).split(max(1, _STATES_AT_ONCE // state.shape[1:].numel())):
        group = group[lengths[group].argsort(descending=True)]  # so that those still running are a prefix
        current = state[slots[starts[group] + accepted[group] - 1]].float()
        for step in range(steps):
            rows = starts[group][lengths[group] > step] + step
            query, key, value, beta, log_decay = tokens.read(rows)
            current = current[: len(rows)].mul_((log_decay if gk is None else log_decay + gk[rows]).exp()[:, :, None])
            change = beta[..., None] * (value[..., None] - current @ key[..., None])
            state[slots[rows]] = current.addcmul_(change, key[:, :, None]).to(state.dtype)
            out[rows] = (current @ query[..., None])[..., 0].to(out.dtype)
    return out


operator(
    """npu::npu_recurrent_gated_delta_rule_functional(Tensor query, Tensor key, Tensor value, Tensor state, *,
    Tensor? beta=None, float? scale=None, Tensor? actual_seq_lengths=None, Tensor? ssm_state_indices=None,
    Tensor? num_accepted_tokens=None, Tensor? g=None, Tensor? gk=None) -> (Tensor, Tensor)""",
    source=DOCSTRINGS,
    **_RECURRENT_OPTIONS,
)(on_copies(npu_recurrent_gated_delta_rule, "state"))


def _advance(state: Tensor, *chunk: Tensor) -> tuple[Tensor, Tensor]:
    """A chunk's results and the state after it. What its tokens add to the state solves a triangular system."""
    query, key, value, beta, log_decay = (part.transpose(0, 1) for part in chunk)
    elapsed = log_decay.cumsum(1)
    between, since_start = (elapsed - elapsed.mT).exp_().tril_(), elapsed.exp()
    wanted = beta * (value - since_start * (key @ state.mT))
    changes = torch.linalg.solve_triangular(beta * between * (key @ key.mT), wanted, upper=False, unitriangular=True)
    out = since_start * (query @ state.mT) + (between * (query @ key.mT)) @ changes
    return out.transpose(0, 1), since_start[:, -1:] * state + (changes * between[:, -1, :, None]).mT @ key


@operator(
    """npu::npu_chunk_gated_delta_rule(Tensor query, Tensor key, Tensor value, *, Tensor? beta=None,
    Tensor? initial_state=None, Tensor? actual_seq_lengths=None, float? scale=None, Tensor? g=None)
    -> (Tensor, Tensor)""",
    shapes=f"{_SHAPES} initial_state[B,N,V,D]",
    dtypes=_DTYPES | {"initial_state": _STATE_DTYPES},
    chips=FROM_A2,
    source=page(_CHUNKED),
)
@takes(_Tokens)
def npu_chunk_gated_delta_rule(tokens: _Tokens, initial_state: Tensor | None) -> tuple[Tensor, Tensor]:
    """The results of whole packed sequences, and the state after each."""
    states, out = given("initial_state", initial_state).clone(), tokens.value.new_zeros(tokens.value.shape)
    _CHUNKED_SIZES.check(tokens.heads <= 64 and tokens.size <= 128, f"{tokens.heads} of {tokens.size} in key and value")
    _HALF_STATE.check(states.dtype != torch.float32, "a float32 initial_state")
    if not has_values(out):
        return out, states
    for first, count, stored in zip(tokens.starts.tolist(), tokens.lengths.tolist(), states):
        state = stored.float()
        for start in range(first, first + count, _CHUNK):
            rows = slice(start, min(start + _CHUNK, first + count))
            out[rows], state = _advance(state, *tokens.read(rows))
        stored.copy_(state)
    return out, states
