"""Native sparse attention's compression: a weighted sum over each window of tokens."""

from typing import Any

import torch
from torch import Tensor

from npusim.device.calls import Arguments
from npusim.numerics.attention.layouts import runs
from npusim.numerics.dtypes import HALVES
from npusim.numerics.preconditions import given, require_rank, require_shape, require_within
from npusim.ops.caches.pages import read_slots, table_slots
from npusim.ops.limits import DOCSTRINGS, check_same_dtype, limit, same_dtype
from npusim.ops.registry import operator
from npusim.target.chips import FROM_A2
from npusim.target.errors import require

_NAME = "npu_nsa_compress"
_SAME_DTYPE = same_dtype(_NAME, "input", "weight", source=DOCSTRINGS)
_SIZES = limit(
    f"{_NAME}.size",
    "takes a stride, a window of up to 128 that is no shorter, and heads of up to 256, all multiples of 16",
    "Change the window, or pad the heads.",
    source=DOCSTRINGS,
)
_OPTIONS: dict[str, Any] = {
    "dtypes": {"input": HALVES, "slot_mapping": (torch.int32,)},
    "chips": FROM_A2,
    "source": DOCSTRINGS,
}
_TRAINING = _OPTIONS | {"dtypes": {"input": HALVES}}


def _check(input: Tensor, weight: Tensor, window: int, stride: int) -> None:
    require(min(window, stride) > 0, f"compress_block_size and compress_stride must be positive: {window}, {stride}")
    heads, size = input.shape[-2:]
    require_shape("weight", weight, window, heads)
    check_same_dtype(_SAME_DTYPE, input, weight)
    fits = window % 16 == stride % 16 == size % 16 == 0 and stride <= window <= 128 and size <= 256
    _SIZES.check(fits, f"{stride}, {window} and {size}")


def _starts(input: Tensor, weight: Tensor, window: int, stride: int, ends: list[int] | None) -> Tensor:
    """The first token of every window that lies within one sequence."""
    require_rank("input", input, 3)
    _check(input, weight, window, stride)
    require(ends, "actual_seq_len must be given")
    sequences = runs(ends or [], input.shape[0], "actual_seq_len")
    starts = [start for tokens in sequences for start in range(tokens.start, tokens.stop - window + 1, stride)]
    return torch.tensor(starts, dtype=torch.int64, device=input.device)


def _gradient(arguments: Arguments, grads: tuple[Tensor, ...]) -> Arguments:
    return dict(zip(("input", "weight"), torch.ops.npu.npu_nsa_compress_grad(grads[0], **arguments)))


@operator(
    """npu::npu_nsa_compress(Tensor input, Tensor weight, int compress_block_size, int compress_stride, *,
    int[]? actual_seq_len=None) -> Tensor""",
    gradient=_gradient,
    **_TRAINING,
)
def npu_nsa_compress(
    input: Tensor, weight: Tensor, compress_block_size: int, compress_stride: int, actual_seq_len: list[int] | None
) -> Tensor:
    """One token for each window of the packed sequences: its tokens, weighted by their place and head."""
    starts = _starts(input, weight, compress_block_size, compress_stride, actual_seq_len)
    out = input.new_zeros(starts.shape[0], *input.shape[1:], dtype=torch.float32)
    for offset, factors in enumerate(weight.float()[..., None]):
        out.addcmul_(input[starts + offset], factors)
    return out.to(input.dtype)


@operator(
    """npu::npu_nsa_compress_grad(Tensor grad, Tensor input, Tensor weight, int compress_block_size,
    int compress_stride, *, int[]? actual_seq_len=None) -> (Tensor, Tensor)""",
    shape=lambda input, weight: (input, weight),
    **_TRAINING,
)
def npu_nsa_compress_grad(
    grad: Tensor,
    input: Tensor,
    weight: Tensor,
    compress_block_size: int,
    compress_stride: int,
    actual_seq_len: list[int] | None,
) -> tuple[Tensor, Tensor]:
    """The gradients of the tokens and of the weights."""
    starts = _starts(input, weight, compress_block_size, compress_stride, actual_seq_len)
    require_shape("grad", grad, len(starts), *input.shape[1:])
    grad, input_grad, weight_grad = (
        grad.float(),
        torch.zeros(input.shape, dtype=torch.float32),
        torch.empty_like(weight),
    )
    for offset, factors in enumerate(weight.float()[..., None]):
        input_grad.index_add_(0, starts + offset, grad * factors)
        weight_grad[offset] = (grad * input[starts + offset]).sum((0, 2))
    return input_grad.to(input.dtype), weight_grad


@operator(
    """npu::npu_nsa_compress_infer.cache(Tensor input, Tensor weight, Tensor slot_mapping, int compress_block_size,
    int compress_stride, int page_block_size, *, Tensor? block_table=None, int[]? actual_seq_len=None,
    Tensor(a!) cache) -> Tensor(a!)""",
    shape=lambda cache: cache,
    **_OPTIONS,
)
def npu_nsa_compress_infer(
    input: Tensor,
    weight: Tensor,
    slot_mapping: Tensor,
    compress_block_size: int,
    compress_stride: int,
    page_block_size: int,
    block_table: Tensor | None,
    actual_seq_len: list[int] | None,
    cache: Tensor,
) -> Tensor:
    """For each paged sequence whose newest token ends a window, compress that window into its slot of `cache`."""
    require_shape("input", input, None, page_block_size, None, None)
    _check(input, weight, compress_block_size, compress_stride)
    require_shape("cache", cache, None, *input.shape[2:])
    require(cache.dtype == input.dtype, f"cache has dtype {cache.dtype}, but input has {input.dtype}")
    require(actual_seq_len, "actual_seq_len must be given")
    starts = torch.tensor(actual_seq_len) - compress_block_size
    require_shape("slot_mapping", slot_mapping, len(starts))
    due = ((starts >= 0) & (starts % compress_stride == 0)).nonzero()
    positions = starts[due] + torch.arange(compress_block_size)
    slots = table_slots(given("block_table", block_table, "for the paged input"), due, positions, input)
    targets = slot_mapping[due[:, 0]]
    require_within("slot_mapping", targets, 0, len(cache))
    cache[targets] = (read_slots(input, slots).float() * weight[..., None]).sum(1).to(cache.dtype)
    return cache
