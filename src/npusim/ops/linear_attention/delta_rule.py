"""The gated delta rule: each token decays a state S, adds `beta * (v - S k) k^T` to it, and reads `S q`."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from npusim.numerics.attention.layouts import runs_of
from npusim.numerics.preconditions import given, require_rank, require_shape, require_within
from npusim.numerics.sizes import length
from npusim.ops.bodies import on_copies, takes
from npusim.ops.limits import limit, page
from npusim.ops.registry import operator
from npusim.target.chips import A2_A3, FROM_A2
from npusim.target.errors import require

_RECURRENT, _CHUNKED = "npu_recurrent_gated_delta_rule", "npu_chunk_gated_delta_rule"
_CHUNK = 64
_STATES_AT_ONCE = 1 << 20  # floats

_RECURRENT_SIZES = limit(
    f"{_RECURRENT}.size",
    "takes sequences of up to 8 tokens, and up to 256 heads of up to 512",
    f"Use {_CHUNKED} for longer sequences.",
)
_CHUNKED_SIZES = limit(f"{_CHUNKED}.size", "takes up to 64 heads of up to 128", "Split the heads between calls.")
_HALF_STATE = limit(
    f"{_CHUNKED}.half_state", "takes a float32 state only on the 950", "Cast initial_state to bfloat16.", A2_A3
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
        require_rank("value", self.value, 3)
        count, self.heads, self.value_size = self.value.shape
        require_shape("query", self.query, count, None, None)
        require_shape("key", self.key, *self.query.shape)
        require(self.value.numel() and self.query.numel(), "query, key and value cannot be empty")
        require(self.scale is not None, "scale cannot be empty")
        self._scale = self.scale or 0.0
        key_heads, self.key_size = self.key.shape[1:]
        require(self.heads % key_heads == 0, f"the {key_heads} heads of key must divide the {self.heads} of value")
        self._beta = given("beta", self.beta, "to the gated delta rule")
        require_shape("beta", self._beta, count, self.heads)
        if self.g is not None:
            require_shape("g", self.g, count, self.heads)
        lengths = given("actual_seq_lengths", self.actual_seq_lengths, "to the gated delta rule")
        require_rank("actual_seq_lengths", lengths, 1)
        self.sequences = runs_of(lengths.tolist(), count, "actual_seq_lengths")

    def read(self, rows: Tensor | slice) -> tuple[Tensor, ...]:
        """The scaled query, key, value, beta and log of the decay, each in float32 as [tokens, heads, size or 1]."""
        share = self.heads // self.key.shape[1]
        query, key = (part[rows].float().repeat_interleave(share, 1) for part in (self.query, self.key))
        beta = self._beta[rows].float()[..., None]
        log_decay = torch.zeros_like(beta) if self.g is None else self.g[rows].float()[..., None]
        return query * self._scale, key, self.value[rows].float(), beta, log_decay


_DTYPES = {
    **dict.fromkeys(("query", "key", "value", "beta"), (torch.bfloat16,)),
    "g": (torch.float32,),
    "actual_seq_lengths": (torch.int32,),
}
_STATE_DTYPES = (torch.bfloat16, torch.float32)
_RECURRENT_OPTIONS: dict[str, Any] = {
    "dtypes": _DTYPES | {"state": _STATE_DTYPES, "gk": (torch.float32,)},
    "chips": FROM_A2,
    "source": "hicann/ops-transformer:attention/recurrent_gated_delta_rule/README.md",
}


@operator(
    """npu::npu_recurrent_gated_delta_rule(Tensor query, Tensor key, Tensor value, Tensor(a!) state, *,
    Tensor? beta=None, float? scale=None, Tensor? actual_seq_lengths=None, Tensor? ssm_state_indices=None,
    Tensor? num_accepted_tokens=None, Tensor? g=None, Tensor? gk=None) -> Tensor""",
    shape=lambda value: value,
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
    require_shape("state", state, None, tokens.heads, tokens.value_size, tokens.key_size)
    if gk is not None:
        require_shape("gk", gk, len(tokens.value), tokens.heads, tokens.key_size)
    starts = torch.tensor([sequence.start for sequence in tokens.sequences], dtype=torch.int64)
    lengths = torch.tensor(list(map(length, tokens.sequences)), dtype=torch.int64)
    steps, size = max(lengths.tolist(), default=0), max(tokens.key_size, tokens.value_size)
    _RECURRENT_SIZES.check(steps <= 8 and tokens.heads <= 256 and size <= 512, f"{steps}, {tokens.heads} and {size}")
    slots = given("ssm_state_indices", ssm_state_indices, "to place the states")
    require_rank("ssm_state_indices", slots, 1)
    accepted = torch.ones_like(starts) if num_accepted_tokens is None else num_accepted_tokens
    require_shape("num_accepted_tokens", accepted, len(starts))
    starts, accepted, lengths = (part[lengths > 0] for part in (starts, accepted, lengths))
    fits = ((accepted >= 1) & (accepted <= lengths)).all()
    require(fits, f"num_accepted_tokens, {accepted.tolist()}, must lie from 1 to the lengths, {lengths.tolist()}")
    count = int(lengths.sum())
    require(len(slots) >= count, f"ssm_state_indices must have {count} entries, one a token, but has {len(slots)}")
    require_within("ssm_state_indices", slots[:count], 0, len(state))

    out = torch.zeros(tokens.value.shape, dtype=tokens.value.dtype)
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
    shape=lambda value, state: (value, state),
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
    shape=lambda value, initial_state: (value, given("initial_state", initial_state, "to the gated delta rule")),
    dtypes=_DTYPES | {"initial_state": _STATE_DTYPES},
    chips=FROM_A2,
    source=page(_CHUNKED),
)
@takes(_Tokens)
def npu_chunk_gated_delta_rule(tokens: _Tokens, initial_state: Tensor | None) -> tuple[Tensor, Tensor]:
    """The results of whole packed sequences, and the state after each."""
    states = given("initial_state", initial_state, "to the gated delta rule").clone()
    require_shape("initial_state", states, len(tokens.sequences), tokens.heads, tokens.value_size, tokens.key_size)
    size = max(tokens.key_size, tokens.value_size)
    _CHUNKED_SIZES.check(tokens.heads <= 64 and size <= 128, f"{tokens.heads} of {size}")
    _HALF_STATE.check(states.dtype != torch.float32, "float32")
    out = torch.zeros(tokens.value.shape, dtype=tokens.value.dtype)
    for sequence, stored in zip(tokens.sequences, states):
        state = stored.float()
        for start in range(sequence.start, sequence.stop, _CHUNK):
            rows = slice(start, min(start + _CHUNK, sequence.stop))
            out[rows], state = _advance(state, *tokens.read(rows))
        stored.copy_(state)
    return out, states
