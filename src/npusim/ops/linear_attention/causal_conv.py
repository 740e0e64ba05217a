"""Short causal convolutions along a sequence, each channel by itself."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from npusim.device.calls import Arguments
from npusim.numerics.dtypes import HALVES
from npusim.numerics.preconditions import given, require_choice, require_rank, require_shape
from npusim.numerics.sizes import length
from npusim.ops.bodies import takes
from npusim.ops.gradients import pull_back
from npusim.ops.limits import check_same_dtype, limit, page, same_dtype
from npusim.ops.registry import operator
from npusim.target.chips import ONLY_950
from npusim.target.errors import require

_MASKED, _FUSED = "npu_masked_causal_conv1d", "npu_fused_causal_conv1d"
_MASKED_DTYPE, _FUSED_DTYPE = same_dtype(_MASKED, "input", "weight"), same_dtype(_FUSED, "x", "weight", "conv_states")
_WIDTH = limit(f"{_MASKED}.width", "takes a kernel of width 3", "Use torch.nn.functional.conv1d.")
_SIZES = limit(
    f"{_FUSED}.size",
    "takes a kernel of width 3, 64 to 16384 channels in multiples of 16, and up to 256 sequences",
    "Pad the channels or split the batch; for other kernels, use torch.nn.functional.conv1d.",
)


def _convolve(padded: Tensor, weight: Tensor) -> Tensor:
    """Along the first axis, which starts with the `len(weight) - 1` tokens that came before."""
    count, padded = padded.shape[0] - weight.shape[0] + 1, padded.float()
    out = padded[:count] * weight[0]
    for shift in range(1, weight.shape[0]):
        out = out.addcmul(padded[shift : shift + count], weight[shift])
    return out


def _gradient(arguments: Arguments, grads: tuple[Tensor, ...]) -> Arguments:
    return dict(zip(("input", "weight"), torch.ops.npu.npu_masked_causal_conv1d_backward(grads[0], **arguments)))


_MASKED_OPTIONS: dict[str, Any] = {
    "dtypes": {"input": HALVES, "mask": (torch.bool,)},
    "chips": ONLY_950,
    "source": page(_MASKED),
}


@operator(
    "npu::npu_masked_causal_conv1d(Tensor input, Tensor weight, *, Tensor? mask=None) -> Tensor",
    gradient=_gradient,
    **_MASKED_OPTIONS,
)
def npu_masked_causal_conv1d(input: Tensor, weight: Tensor, mask: Tensor | None) -> Tensor:
    """The convolution of [length, batch, channels] tokens, with zeros where the [batch, length] mask is False."""
    require_rank("input", input, 3)
    require_shape("weight", weight, None, input.shape[2])
    require(weight.shape[0] > 0, "weight cannot be empty")
    check_same_dtype(_MASKED_DTYPE, input, weight)
    _WIDTH.check(weight.shape[0] == 3, weight.shape[0])
    out = _convolve(F.pad(input, (0, 0, 0, 0, weight.shape[0] - 1, 0)), weight.float())
    if mask is not None:
        require_shape("mask", mask, input.shape[1], input.shape[0])
        out = out.where(mask.T[..., None].bool(), 0)
    return out.to(input.dtype)


@operator(
    """npu::npu_masked_causal_conv1d_backward(Tensor grad_output, Tensor input, Tensor weight, *, Tensor? mask=None)
    -> (Tensor, Tensor)""",
    shape=lambda input, weight: (input, weight),
    **_MASKED_OPTIONS,
)
def npu_masked_causal_conv1d_backward(
    grad_output: Tensor, input: Tensor, weight: Tensor, mask: Tensor | None
) -> tuple[Tensor, ...]:
    """The gradients of the tokens and of the kernel."""
    require_shape("grad_output", grad_output, *input.shape)
    return tuple(pull_back(lambda x, w: npu_masked_causal_conv1d(x, w, mask), (input, weight), (grad_output,)))


@dataclass
class _Cached:
    """A line of `conv_states` ends with the newest tokens of a sequence or, if prefixes are cached, of a block."""

    x: Tensor
    weight: Tensor
    conv_states: Tensor
    query_start_loc: Tensor | None
    cache_indices: Tensor | None
    num_accepted_tokens: Tensor | None
    num_computed_tokens: Tensor | None
    block_idx_first_scheduled_token: Tensor | None
    block_idx_last_scheduled_token: Tensor | None
    initial_state_idx: Tensor | None
    pad_slot_id: int | None
    residual_connection: int | None
    block_size: int | None
    conv_mode: str | None

    def __post_init__(self) -> None:
        require_rank("x", self.x, 2, 3)
        channels = self.x.shape[-1]
        require_shape("weight", self.weight, None, channels)
        require_shape("conv_states", self.conv_states, None, None, channels)
        require(self.x.numel() and self.weight.numel(), "x and weight cannot be empty")
        require_choice("residual_connection", self.residual_connection or 0, 0, 1)
        check_same_dtype(_FUSED_DTYPE, self.x, self.weight, self.conv_states)
        self.history, self.room = len(self.weight) - 1, self.conv_states.shape[1]
        require(self.room >= self.history, f"conv_states must hold {self.history} tokens, but holds {self.room}")
        self.tokens = self.x.flatten(0, -2)
        self.sequences = self._sequences()
        count = len(self.sequences)
        fits = self.history == 2 and channels in range(64, 16385, 16) and count <= 256
        _SIZES.check(fits, f"{len(self.weight)}, {channels} and {count}")
        self.caches_prefixes = self.block_idx_last_scheduled_token is not None
        if self.caches_prefixes or self.cache_indices is not None:
            lines = given("cache_indices", self.cache_indices, "when prefixes are cached")
            require_shape("cache_indices", lines, count, *[None] * self.caches_prefixes)
        if self.conv_mode == "pangu":
            given("num_computed_tokens", self.num_computed_tokens, "in conv_mode 'pangu'")

    def _sequences(self) -> list[slice]:
        if self.query_start_loc is None and self.x.dim() == 3:
            bounds = list(range(0, len(self.tokens) + 1, self.x.shape[1]))
        else:
            bounds = given("query_start_loc", self.query_start_loc, "for a two-dimensional x").flatten().tolist()
        rising = [0, *bounds, len(self.tokens)]
        require(rising == sorted(rising), f"query_start_loc must rise from 0 to {len(self.tokens)}, but is {bounds}")
        return list(map(slice, bounds, bounds[1:]))

    def _entry(self, name: str, number: int) -> int:
        values = given(name, getattr(self, name), "when prefixes are cached")
        require_shape(name, values, len(self.sequences))
        return int(values[number])

    def _line(self, number: int, block: int) -> int:
        if self.cache_indices is None:
            return number
        lines = self.cache_indices[number].reshape(-1)
        require(0 <= block < len(lines), f"cache_indices has {len(lines)} blocks, so sequence {number} has no {block}")
        return int(lines[block])

    def _state(self, line: int) -> Tensor:
        require(0 <= line < len(self.conv_states), f"conv_states has {len(self.conv_states)} lines, so no line {line}")
        return self.conv_states[line]

    def _past(self, number: int, line: int, computed: int | None) -> Tensor:
        """The cached tokens that come before the new ones. Rejected guesses at the end of the line are left out."""
        if computed == 0:
            return self.tokens.new_zeros(self.history, self.tokens.shape[1])
        if self.num_accepted_tokens is None:
            return self._state(line)
        accepted, most = self._entry("num_accepted_tokens", number), self.room - self.history + 1
        require(1 <= accepted <= most, f"num_accepted_tokens must lie from 1 to {most} here, but has {accepted}")
        return self._state(line)[: accepted - 1 + self.history]

    def _store_blocks(self, number: int, last: int, padded: Tensor) -> None:
        """Cache the end of each block that the new tokens fill, but for the last block."""
        size, count = 128 if self.block_size is None else self.block_size, len(padded) - self.history
        require(size >= 2, f"block_size must be at least 2, but is {size}")
        last_start = count - 1 - (self._entry("num_computed_tokens", number) + count - 1) % size
        for block in range(self._entry("block_idx_first_scheduled_token", number), last):
            end = last_start - (last - 1 - block) * size
            require(end > 0, f"the {count} new tokens of sequence {number} do not reach from block {block} to {last}")
            self._state(self._line(number, block))[self.room - self.history :] = padded[end : end + self.history]

    def run(self, out: Tensor) -> Tensor:
        """Write the results of the sequences that are not padding into [tokens, channels], and update the cache."""
        for number, rows in enumerate(self.sequences):
            first, last = 0, 0
            if self.caches_prefixes:
                first, last = (self._entry(name, number) for name in _FIRST_AND_LAST)
            line = self._line(number, first)
            if line == (-1 if self.pad_slot_id is None else self.pad_slot_id) or not length(rows):
                continue
            computed = None if self.num_computed_tokens is None else self._entry("num_computed_tokens", number)
            joined = torch.cat((self._past(number, line, computed), self.tokens[rows]))
            kept = min(self.room, len(joined))
            self._state(self._line(number, last))[self.room - kept :] = joined[len(joined) - kept :]
            padded = joined[-length(rows) - self.history :]
            if self.caches_prefixes:
                self._store_blocks(number, last, padded)
            result = _convolve(padded, self.weight.float())
            if self.conv_mode == "pangu" and computed is not None:
                result[: max(0, self.history - computed)] = 0
            out[rows] = result + self.tokens[rows] if self.residual_connection else result
        return out.view(self.x.shape)


_FIRST_AND_LAST = ("initial_state_idx", "block_idx_last_scheduled_token")
_BY_SEQUENCE = ("query_start_loc", "cache_indices", "num_accepted_tokens", "num_computed_tokens", *_FIRST_AND_LAST)
_FUSED_OPTIONS: dict[str, Any] = {
    "dtypes": {"x": HALVES, **dict.fromkeys(_BY_SEQUENCE, (torch.int32,))},
    "chips": ONLY_950,
    "source": page(_FUSED),
    "hints": ("initial_state_mode", "bias", "activation", "run_mode", "max_query_len"),
    "limits": "The chip too ignores `bias`, `activation`, `initial_state_mode` and `run_mode`.",
}


@operator(
    """npu::npu_fused_causal_conv1d(Tensor x, Tensor weight, Tensor(a!) conv_states, *, Tensor? query_start_loc=None,
    Tensor? cache_indices=None, Tensor? initial_state_mode=None, Tensor? bias=None, Tensor? num_accepted_tokens=None,
    str? activation="None", int? pad_slot_id=-1, int? run_mode=0, int? residual_connection=0, int? max_query_len=-1,
    Tensor? num_computed_tokens=None, Tensor? block_idx_first_scheduled_token=None,
    Tensor? block_idx_last_scheduled_token=None, Tensor? initial_state_idx=None, int? block_size=128,
    str? conv_mode="default") -> Tensor""",
    shape=lambda x: x,
    **_FUSED_OPTIONS,
)
@takes(_Cached)
def npu_fused_causal_conv1d(call: _Cached) -> Tensor:
    """The convolution of each sequence's new tokens after its cached ones, which they replace."""
    return call.run(call.tokens.new_zeros(call.tokens.shape))


@operator(
    """npu::npu_fused_causal_conv1d_v2(Tensor(a!) x, Tensor weight, Tensor(b!) conv_states, *,
    Tensor? query_start_loc=None, Tensor? cache_indices=None, Tensor? initial_state_mode=None, Tensor? bias=None,
    Tensor? num_accepted_tokens=None, str? activation="None", int? pad_slot_id=-1, int? run_mode=0,
    int? residual_connection=0, int? max_query_len=-1, Tensor? num_computed_tokens=None,
    Tensor? block_idx_first_scheduled_token=None, Tensor? block_idx_last_scheduled_token=None,
    Tensor? initial_state_idx=None, int? block_size=128, str? conv_mode="default") -> ()""",
    shape=lambda: None,
    **_FUSED_OPTIONS,
)
@takes(_Cached)
def npu_fused_causal_conv1d_v2(call: _Cached) -> None:
    """`npu_fused_causal_conv1d`, with the results written over `x`."""
    call.x.copy_(call.run(call.tokens.clone(memory_format=torch.contiguous_format)))
