"""Short causal convolutions along a sequence, each channel by itself."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from npusim.device.calls import Arguments
from npusim.numerics.dtypes import HALVES
from npusim.numerics.preconditions import (
    given,
    has_values,
    require_absent,
    require_choice,
    require_range,
    require_shape,
    require_values,
    require_within,
)
from npusim.numerics.shapes import require_shapes
from npusim.numerics.sizes import length
from npusim.ops.bodies import takes
from npusim.ops.limits import check_same_dtype, limit, page, same_dtype, warn_unread
from npusim.ops.registry import operator
from npusim.target.chips import ONLY_950
from npusim.target.errors import require

_MASKED, _FUSED = "npu_masked_causal_conv1d", "npu_fused_causal_conv1d"
_MASKED_DTYPE, _FUSED_DTYPE = same_dtype(_MASKED, "input", "weight"), same_dtype(_FUSED, "x", "weight", "conv_states")
_WIDTH = limit(
    f"{_MASKED}.width",
    "takes a kernel of width 3",
    "Use torch.nn.functional.conv1d.",
    proof="sample(npu_masked_causal_conv1d, weight=f16(<<2|3>>, 8))",
)
_SIZES = limit(
    f"{_FUSED}.size",
    "takes a kernel of width 3, 64 to 16384 channels in multiples of 16, and up to 256 sequences",
    "Pad the channels or split the batch; for other kernels, use torch.nn.functional.conv1d.",
    proof="""
        size = <<32|64>>
        sample(npu_fused_causal_conv1d, x=f16(2, 2, size), weight=f16(3, size), conv_states=f16(3, 3, size))
    """,
)


def _convolve(padded: Tensor, weight: Tensor) -> Tensor:
    """Along the first axis, which starts with the `len(weight) - 1` tokens that came before."""
    count, padded = padded.shape[0] - weight.shape[0] + 1, padded.float()
    out = padded[:count] * weight[0]
    for shift in range(1, weight.shape[0]):
        out += padded[shift : shift + count] * weight[shift]
    return out


def _after_zeros(tokens: Tensor, weight: Tensor) -> Tensor:
    return torch.cat((tokens.new_zeros(weight.shape[0] - 1, *tokens.shape[1:]), tokens))


def _masked(values: Tensor, input: Tensor, weight: Tensor, mask: Tensor | None) -> Tensor:
    check_same_dtype(_MASKED_DTYPE, input, weight)
    _WIDTH.check(weight.shape[0] == 3, f"{weight.shape[0]} in weight")
    return values if mask is None else values.where(mask.T[..., None].bool(), 0)


def _gradient(arguments: Arguments, grads: tuple[Tensor, ...]) -> Arguments:
    return dict(zip(("input", "weight"), torch.ops.npu.npu_masked_causal_conv1d_backward(grads[0], **arguments)))


_MASKED_OPTIONS: dict[str, Any] = {
    "shapes": "input[S,B,C] weight[_+,C] mask[B,S]",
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
    return _masked(_convolve(_after_zeros(input, weight), weight.float()), input, weight, mask).to(input.dtype)


@operator(
    """npu::npu_masked_causal_conv1d_backward(Tensor grad_output, Tensor input, Tensor weight, *, Tensor? mask=None)
    -> (Tensor, Tensor)""",
    **_MASKED_OPTIONS,
)
def npu_masked_causal_conv1d_backward(
    grad_output: Tensor, input: Tensor, weight: Tensor, mask: Tensor | None
) -> tuple[Tensor, ...]:
    """The gradients of the tokens and of the kernel."""
    require_shape("grad_output", grad_output, *input.shape)
    grad, padded = _masked(grad_output, input, weight, mask).float(), _after_zeros(input, weight)
    by_shift = [(padded[shift : shift + grad.shape[0]] * grad).sum((0, 1)) for shift in range(weight.shape[0])]
    input_grad = _convolve(_after_zeros(grad.flip(0), weight), weight.float()).flip(0)
    return input_grad.to(input.dtype), torch.stack(by_shift).to(weight.dtype)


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
    initial_state_mode: Tensor | None = None
    bias: Tensor | None = None
    activation: str | None = None
    run_mode: int | None = None

    def __post_init__(self) -> None:
        require_choice("residual_connection", self.residual_connection or 0, 0, 1)
        check_same_dtype(_FUSED_DTYPE, self.x, self.weight, self.conv_states)
        self.history, (_, self.room, channels) = self.weight.shape[0] - 1, self.conv_states.shape
        require(self.room >= self.history, f"conv_states must hold {self.history} tokens, but holds {self.room}")
        self.tokens, count = self.x.flatten(0, -2), self.x.shape[0]
        if self.x.dim() == 2 or self.query_start_loc is not None:
            count = given("query_start_loc", self.query_start_loc, "for a two-dimensional x").shape[0] - 1
        self.caches_prefixes = self.block_idx_last_scheduled_token is not None
        self.size = 128 if self.block_size is None else self.block_size
        if self.caches_prefixes:
            require_range("block_size", self.size, 2)
            for name in ("cache_indices", "num_computed_tokens", *_BLOCKS):
                given(name, getattr(self, name), "when prefixes are cached")
        else:
            require_absent("without block_idx_last_scheduled_token", **{name: getattr(self, name) for name in _BLOCKS})
            warn_unread("unless prefixes are cached", block_size=self.size != 128)
        if self.conv_mode == "pangu":
            given("num_computed_tokens", self.num_computed_tokens, "in conv_mode 'pangu'")
        lines = "cache_indices[count,_]" if self.caches_prefixes else "cache_indices[count]"
        require_shapes(" ".join([lines, *(f"{name}[count]" for name in _BY_SEQUENCE)]), count=count, **vars(self))
        fits = (self.history == 2) & (channels % 16 == 0) & (channels >= 64) & (channels <= 16384) & (count <= 256)
        _SIZES.check(fits, f"weight {list(self.weight.shape)} and {count} sequences")
        warn_unread(f"in {_FUSED}", bias=self.bias, initial_state_mode=self.initial_state_mode)
        warn_unread(f"in {_FUSED}", activation=self.activation not in (None, "None"), run_mode=bool(self.run_mode))
        warn_unread("unless it is 'pangu'", conv_mode=self.conv_mode not in (None, "default", "pangu"))

    def _sequences(self) -> list[slice]:
        total, starts = len(self.tokens), self.query_start_loc
        bounds = list(range(0, total + 1, self.x.shape[1])) if starts is None else starts.tolist()
        rising = [0, *bounds, total]
        require_values(rising == sorted(rising), f"query_start_loc must rise from 0 to {total}, but is {bounds}")
        return list(map(slice, bounds, bounds[1:]))

    def _entry(self, name: str, number: int, low: int = 0, high: int = 2**31) -> int:
        require_within(name, value := getattr(self, name)[number], low, high)
        return int(value)

    def _line(self, number: int, block: int) -> int:
        return number if self.cache_indices is None else int(self.cache_indices[number].reshape(-1)[block])

    def _state(self, line: int) -> Tensor:
        lines = len(self.conv_states)
        require_values(0 <= line < lines, f"conv_states has {lines} lines, so no line {line} for cache_indices to name")
        return self.conv_states[line]

    def _past(self, number: int, line: int, computed: int | None) -> Tensor:
        """The cached tokens that come before the new ones. Rejected guesses at the end of the line are left out."""
        if computed == 0:
            return self.tokens.new_zeros(self.history, self.tokens.shape[1])
        if self.num_accepted_tokens is None:
            return self._state(line)
        accepted = self._entry("num_accepted_tokens", number, 1, self.room - self.history + 2)
        return self._state(line)[: accepted - 1 + self.history]

    def _store_blocks(self, number: int, last: int, padded: Tensor) -> None:
        """Cache the end of each block that the new tokens fill, but for the last block."""
        size, count = self.size, len(padded) - self.history
        last_start = count - 1 - (self._entry("num_computed_tokens", number) + count - 1) % size
        for block in range(self._entry("block_idx_first_scheduled_token", number, 0, last + 1), last):
            end = last_start - (last - 1 - block) * size
            require_values(end > 0, f"{count} tokens in blocks of block_size do not reach from block {block} to {last}")
            self._state(self._line(number, block))[self.room - self.history :] = padded[end : end + self.history]

    def run(self, out: Tensor) -> Tensor:
        """Write the results of the sequences that are not padding into [tokens, channels], and update the cache."""
        for number, rows in enumerate(self._sequences() if has_values(out) else ()):
            first, last = 0, 0
            if self.caches_prefixes and self.cache_indices is not None:
                first, last = (self._entry(name, number, 0, self.cache_indices.shape[1]) for name in _BLOCKS[1:])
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


_BLOCKS = ("block_idx_first_scheduled_token", "initial_state_idx", "block_idx_last_scheduled_token")
_BY_SEQUENCE = ("num_accepted_tokens", "num_computed_tokens", *_BLOCKS)
_FUSED_OPTIONS: dict[str, Any] = {
    "shapes": "x[_+,C+]|[_+,_+,C+] weight[_+,C] conv_states[_,_,C] query_start_loc[_+]",
    "dtypes": {"x": HALVES, **dict.fromkeys(("query_start_loc", "cache_indices", *_BY_SEQUENCE), (torch.int32,))},
    "chips": ONLY_950,
    "source": page(_FUSED),
    "hints": ("max_query_len",),
    "limits": "The chip too ignores `bias`, `activation`, `initial_state_mode` and `run_mode`.",
}


@operator(
    """npu::npu_fused_causal_conv1d(Tensor x, Tensor weight, Tensor(a!) conv_states, *, Tensor? query_start_loc=None,
    Tensor? cache_indices=None, Tensor? initial_state_mode=None, Tensor? bias=None, Tensor? num_accepted_tokens=None,
    str? activation="None", int? pad_slot_id=-1, int? run_mode=0, int? residual_connection=0, int? max_query_len=-1,
    Tensor? num_computed_tokens=None, Tensor? block_idx_first_scheduled_token=None,
    Tensor? block_idx_last_scheduled_token=None, Tensor? initial_state_idx=None, int? block_size=128,
    str? conv_mode="default") -> Tensor""",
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
    **_FUSED_OPTIONS,
)
@takes(_Cached)
def npu_fused_causal_conv1d_v2(call: _Cached) -> None:
    """`npu_fused_causal_conv1d`, with the results written over `x`."""
    call.x.copy_(call.run(call.tokens.clone(memory_format=torch.contiguous_format)))
