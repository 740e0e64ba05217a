"""Native sparse attention's compression: a weighted sum over each window of tokens."""

from typing import Any

import torch
from torch import Tensor

from npusim.device.calls import Arguments
from npusim.numerics.attention.layouts import runs
from npusim.numerics.dtypes import HALVES
from npusim.numerics.preconditions import given, has_values, require_range, require_shape, require_within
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
    proof="sample(npu_nsa_compress, input=f16(40, 2, <<24|32>>))",
)
_OPTIONS: dict[str, Any] = {"chips": FROM_A2, "source": DOCSTRINGS}
_TRAINING = _OPTIONS | {"shapes": "input[_,N,_] weight[compress_block_size+,N]", "dtypes": {"input": HALVES}}


def _check(input: Tensor, weight: Tensor, window: int, stride: int) -> None:
    require_range("compress_stride", stride, 1)
    check_same_dtype(_SAME_DTYPE, input, weight)
    size = input.shape[-1]
    fits = window % 16 == stride % 16 == size % 16 == 0 and stride <= window <= 128 and size <= 256
    _SIZES.check(fits, f"compress_stride {stride}, compress_block_size {window} and {size} in input")


def _starts(input: Tensor, weight: Tensor, window: int, stride: int, ends: list[int] | None) -> Tensor:
    """The first token of every window that lies within one sequence."""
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
    for offset, factors in enumerate(weight.float()[..., None] if has_values(input) else ()):
        out.addcmul_(input[starts + offset], factors)
    return out.to(input.dtype)


@operator(
    """npu::npu_nsa_compress_grad(Tensor grad, Tensor input, Tensor weight, int compress_block_size,
    int compress_stride, *, int[]? actual_seq_len=None) -> (Tensor, Tensor)""",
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
    require_shape("grad", grad, starts.shape[0], *input.shape[1:])
    grad, weight_grad = grad.float(), torch.empty_like(weight)
    input_grad = grad.new_zeros(input.shape)
    for offset, factors in enumerate(weight.float()[..., None] if has_values(input) else ()):
        input_grad.index_add_(0, starts + offset, grad * factors)
        weight_grad[offset] = (grad * input[starts + offset]).sum((0, 2))
    return input_grad.to(input.dtype), weight_grad


@operator(
    """npu::npu_nsa_compress_infer.cache(Tensor input, Tensor weight, Tensor slot_mapping, int compress_block_size,
    int compress_stride, int page_block_size, *, Tensor? block_table=None, int[]? actual_seq_len=None,
    Tensor(a!) cache) -> Tensor(a!)""",
    shapes="""input[_,page_block_size+,N,D] weight[compress_block_size+,N] cache[_,N,D] slot_mapping[B]
        actual_seq_len[B] block_table[B,_]""",
    dtypes={"input": HALVES, "slot_mapping": (torch.int32,)},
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
    _check(input, weight, compress_block_size, compress_stride)
    require(cache.dtype == input.dtype, f"cache has dtype {cache.dtype}, but input has {input.dtype}")
    require(actual_seq_len, "actual_seq_len must be given")
    table = given("block_table", block_table, "for the paged input")
    require_range("for this block_table, actual_seq_len", actual_seq_len or [], 0, table.shape[1] * page_block_size)
    if not has_values(cache):
        return cache
    starts = torch.tensor(actual_seq_len) - compress_block_size
    due = ((starts >= 0) & (starts % compress_stride == 0)).nonzero()
    slots = table_slots(table, due, starts[due] + torch.arange(compress_block_size), input)
    targets = slot_mapping[due[:, 0]]
    require_within("slot_mapping", targets, 0, len(cache))
    cache[targets] = (read_slots(input, slots).float() * weight[..., None]).sum(1).to(cache.dtype)
    return cache
