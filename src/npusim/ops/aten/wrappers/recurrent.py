"""Packed sequences, which on the chip keep their padding, and the recurrent layers that meet them."""

from typing import Any

import torch
from torch import Tensor

from npusim.ops.aten.wrappers.declaration import Kernel, breaks, gives, replaces, wrapper
from npusim.rules.rule import Rule, muted
from npusim.target.chips import BEFORE_950
from npusim.target.errors import require

_OLDER_LSTM = "op-plugin:op_plugin/ops/aclops/LstmKernelNpu.cpp"
_LAYERS = "pytorch:docs/zh/api/native_api/pytorch_2-13-0/torch-nn.md"
_PACK = "packed = torch.nn.utils.rnn.pack_padded_sequence(f32(3, 2, 4), [3, {}])\n"

PADDED = Rule(
    "packed_sequence.padding",
    "`pack_padded_sequence` keeps the padding, so `data` has a row for every step of every sequence",
    "Mask the padded rows before you use PackedSequence.data, as for a loss.",
    wrapper("PackPaddedSequence"),
    severity="warning",
    proof=_PACK.format("<<1|3>>") + "assert len(packed.data) == packed.batch_sizes.sum()",
)
UNPADDED = Rule(
    "packed_sequence.unpadded",
    "`pad_packed_sequence` only reshapes, so it fails on what was packed on the CPU or came out of a GRU or RNN",
    "Pack on the device and use an LSTM, or run the layer on the padded batch and mask its result.",
    wrapper("PadPackedSequence"),
    proof="""
        rnn = torch.nn.utils.rnn
        rnn.pad_packed_sequence(rnn.pack_padded_sequence(f32(3, 2, 4)<<.cpu()|>>, [3, 1]).to("npu"))
    """,
)
PADDING_IGNORED = Rule(
    "packed_sequence.options",
    "`pad_packed_sequence` ignores `padding_value` and `total_length`",
    "Pad and fill the result yourself.",
    wrapper("PadPackedSequence"),
    severity="warning",
    proof=_PACK.format(1) + "torch.nn.utils.rnn.pad_packed_sequence(packed, total_length=<<5|3>>)",
)
MISREAD = Rule(
    "packed_sequence.gru",
    "a GRU or RNN takes the padding of a packed sequence for data, and gives wrong results",
    "Run the layer on the padded batch, and pick each sequence's last step.",
    _LAYERS,
    severity="warning",
    proof=_PACK.format("<<1|3>>") + "torch.nn.GRU(4, 4).npu()(packed)",
)

breaks(
    Rule(
        "lstm.packed_layers",
        "an LSTM takes a packed sequence only if it has one or two layers",
        "Stack LSTMs of up to two layers.",
        _OLDER_LSTM,
        error=AttributeError,
        proof=_PACK.format(1) + "torch.nn.LSTM(4, 4, <<3|2>>).npu()(packed)",
    ),
    "lstm.data",
    lambda num_layers: num_layers > 2 and "'NoneType' object has no attribute 'shape'",
    with_jit=True,
)
breaks(
    Rule(
        "lstm.projection",
        "an LSTM takes no `proj_size`",
        "Project with a Linear between LSTMCell steps.",
        _LAYERS,
        proof="torch.nn.LSTM(4, 4, proj_size=<<2|0>>).npu()(f32(3, 2, 4))",
    ),
    "lstm.input lstm.data",
    lambda hx: len(hx) == 2 and hx[0].shape[-1:] != hx[1].shape[-1:] and "LSTM does not support proj_size.",
    with_jit=True,
)
breaks(
    Rule(
        "lstm.dropout",
        "an LSTM applies no dropout between its layers. npusim does",
        "Stack single LSTMs, with nn.Dropout between them.",
        _OLDER_LSTM,
        BEFORE_950,
        severity="warning",
        proof="torch.nn.LSTM(4, 4, 2, dropout=<<0.5|0>>).npu()(f32(3, 2, 4))",
    ),
    "lstm.input lstm.data",
    lambda num_layers, dropout, train: train and dropout and num_layers > 1 and "The chip ignores an LSTM's dropout.",
    with_jit=True,
)
breaks(
    Rule(
        "lstm.older_kernel",
        "an LSTM with several layers, two directions or no bias runs on the older kernels, which compile on first use",
        "Stack single LSTMs if the first step is too slow.",
        wrapper("LSTM"),
        BEFORE_950,
        severity="warning",
        proof="torch.nn.LSTM(4, 4, <<2|1>>).npu()(f32(3, 2, 4))",
    ),
    "lstm.input lstm.data",
    lambda params: (
        len(params) != 4
        and "LSTM fallback to acl_op because params size does not meet aclnn requirements. Expected 4 tensors for a "
        f"single layer with biases, but got {len(params)}."
    ),
)


def _in_use(batch_sizes: Tensor) -> Tensor:
    """For each step and sequence, whether it is no padding. On the CPU."""
    sizes = batch_sizes.cpu()
    return torch.arange(int(sizes[0]), device="cpu") < sizes[:, None]


def _has_padding(data: Tensor, batch_sizes: Tensor) -> bool:
    return len(batch_sizes) > 0 and len(data) == len(batch_sizes) * int(batch_sizes[0]) > int(batch_sizes.sum())


@replaces(PADDED, "_pack_padded_sequence")
def _pack(usual: Kernel, input: Tensor, lengths: Tensor, batch_first: bool) -> tuple[Tensor, Tensor]:
    require(input.dim() >= 2, f"Input must have two dims, but has {input.dim()}")
    require(lengths.is_cpu, f"'lengths' argument should be a CPU tensor, but got {lengths.device} tensor")
    require(input.numel(), "Cannot pack empty tensors.")
    steps = input.transpose(0, 1) if batch_first else input
    _, batch_sizes = torch._pack_padded_sequence(torch.empty(steps.shape[:2], device="cpu"), lengths, False)
    return steps[: len(batch_sizes)].contiguous().flatten(0, 1), batch_sizes


@gives(PADDED, "_pad_packed_sequence", routes=True)
def _pad(usual: Kernel, data: Tensor, batch_sizes: Tensor, batch_first: bool, value: Any, length: int) -> Any:
    in_use = _in_use(batch_sizes)
    shape = [*in_use.shape, *data.shape[1:]]
    if len(data) != in_use.numel():
        UNPADDED.broken(f"shape '{shape}' is invalid for input of size {data.numel()}")
        return usual(data, batch_sizes, batch_first, value, length)
    require(
        not 0 < length < len(in_use),
        f"Expected total_length to be at least the length of the longest sequence, {len(in_use)}, but got {length}",
    )
    if length > len(in_use) or (value and not in_use.all()):
        PADDING_IGNORED.broken(f"The result has {len(in_use)} steps, and its padding is whatever the data holds there.")
    steps = data.reshape(shape)
    return (steps.transpose(0, 1) if batch_first else steps).contiguous(), in_use.sum(0)


@gives(PADDED, "lstm.data", routes=True, with_jit=True)
def _lstm(usual: Kernel, data: Tensor, batch_sizes: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    """The chip's kernel skips the padding, and gives zeros there."""
    batch_sizes = batch_sizes.cpu()
    with muted():  # the chip runs none of these parts
        if not _has_padding(data, batch_sizes):
            return usual(data, batch_sizes, *rest)
        rows = _in_use(batch_sizes).flatten().nonzero()[:, 0].to(data.device)
        output, *states = usual(data.index_select(0, rows), batch_sizes, *rest)
        return output.new_zeros(len(data), output.shape[1]).index_copy(0, rows, output), *states


@replaces(MISREAD, "gru.data rnn_tanh.data rnn_relu.data", with_jit=True)
def _misread(usual: Kernel, data: Tensor, batch_sizes: Tensor, *rest: Any) -> Any:
    if _has_padding(data, batch_sizes):
        MISREAD.broken("The sequences have different lengths, and only an LSTM skips their padding.")
    return usual(data, batch_sizes, *rest)
