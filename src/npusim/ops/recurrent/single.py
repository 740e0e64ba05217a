"""The operators that run one direction of one layer, and return the state at every time."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from npusim.numerics.preconditions import require_rank
from npusim.ops.recurrent.sweep import Gru, Lstm, Sweep, Weights, batch_sizes_mask, lengths_mask
from npusim.ops.registry import Tensors, operator

_UNREAD_FLAGS = ("has_biases", "num_layers", "dropout", "train", "bidirectional", "batch_first")
_LIMITS = (
    "As upstream, it is always one time-major layer with biases and without dropout, whatever the flags say, "
    "and only the final step of the state outputs carries a gradient."
)


def _cast(dtype: torch.dtype, values: Iterable[Any]) -> Tensors:
    return tuple(value.to(dtype, copy=True) for value in values)


def _final_only(sweep: Sweep, states: Tensor) -> Tensor:
    is_final = torch.arange(len(states))[:, None, None] == sweep.order[-1]
    return torch.where(is_final, states, states.detach())


def _final_grads(sweep: Sweep, *grads: Tensor | None) -> list[Tensor | None]:
    return [None if each is None else each[sweep.order[-1]] for each in grads]


def _lstm_outputs(sweep: Sweep, dtype: torch.dtype) -> Tensors:
    trace = i, j, f, o, h, c, squashed = sweep.forward()
    return _cast(dtype, (sweep.output(trace), _final_only(sweep, h), _final_only(sweep, c), i, j, f, o, squashed))


def _stacked_weights(input: Tensor, weight: Tensor, bias: Tensor) -> Weights:
    """`weight` holds the input's matrix above the hidden state's."""
    require_rank("weight", weight, 2)
    return Weights(weight[: input.shape[-1]], weight[input.shape[-1] :], bias)


_LSTM_OPTIONS: dict[str, Any] = {
    "shape": lambda input, bias: tuple(input.new_empty(*input.shape[:2], bias.shape[0] // 4) for _ in range(8)),
    "gradient": "auto",
    "non_differentiable": (3, 4, 5, 6, 7),
    "limits": _LIMITS,
}


@operator(
    """npu::npu_lstm_data(Tensor input, Tensor batch_sizes, Tensor weight, Tensor bias, Tensor seq_mask, Tensor h,
    Tensor c, bool has_biases, int num_layers, float dropout, bool train, bool bidirectional, bool batch_first,
    bool flag_seq, bool direction) -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)""",
    hints=(*_UNREAD_FLAGS, "batch_sizes"),
    on_host=("batch_sizes",),
    **_LSTM_OPTIONS,
)
@operator(
    """npu::npu_lstm(Tensor input, Tensor weight, Tensor bias, Tensor seq_mask, Tensor h, Tensor c, bool has_biases,
    int num_layers, float dropout, bool train, bool bidirectional, bool batch_first, bool flag_seq, bool direction)
    -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)""",
    hints=_UNREAD_FLAGS,
    **_LSTM_OPTIONS,
)
def npu_lstm(
    input: Tensor, weight: Tensor, bias: Tensor, seq_mask: Tensor, h: Tensor, c: Tensor, flag_seq: bool, direction: bool
) -> Tensors:
    """One direction of an LSTM layer: the output, both states and the gates at every time.
    With `flag_seq`, `seq_mask` holds each sequence's length, or has the output's shape and marks real steps.
    """
    live = None
    if flag_seq:
        live = lengths_mask(seq_mask, len(input)) if seq_mask.dim() == 1 else seq_mask.bool()
    return _lstm_outputs(
        Sweep(Lstm, input, _stacked_weights(input, weight, bias), (h, c), live, direction), input.dtype
    )


def _lstm_gradients(sweep: Sweep, trace: Tensors, grad_y: Tensor | None, *grad_states: Tensor | None) -> list[Any]:
    grad_input, weights, state = sweep.backward(trace, grad_y, _final_grads(sweep, *grad_states))
    return [grad_input, torch.cat([weights.input, weights.hidden]), weights.input_bias, *(each[None] for each in state)]


def _lstm_backward_shape(input: Tensor, weight: Tensor, bias: Tensor, i: Tensor) -> Tensors:
    return _cast(input.dtype, (input, weight, bias, i[:1], i[:1]))


@operator(
    """npu::npu_lstm_backward(Tensor? grady, Tensor? gradh, Tensor? gradc, Tensor input, Tensor weight, Tensor bias,
    Tensor hx, Tensor cx, Tensor y_output, Tensor h_output, Tensor c_output, Tensor i, Tensor j, Tensor f, Tensor o,
    Tensor tanhc) -> (Tensor, Tensor, Tensor, Tensor, Tensor)""",
    shape=_lstm_backward_shape,
    hints=("y_output",),
)
def npu_lstm_backward(
    grady: Tensor | None,
    gradh: Tensor | None,
    gradc: Tensor | None,
    input: Tensor,
    weight: Tensor,
    bias: Tensor,
    hx: Tensor,
    cx: Tensor,
    h_output: Tensor,
    c_output: Tensor,
    i: Tensor,
    j: Tensor,
    f: Tensor,
    o: Tensor,
    tanhc: Tensor,
) -> Tensors:
    """The gradients of the input, the weight, the bias and both initial states."""
    sweep = Sweep(Lstm, input, _stacked_weights(input, weight, bias), (hx, cx))
    return _cast(input.dtype, _lstm_gradients(sweep, (i, j, f, o, h_output, c_output, tanhc), grady, gradh, gradc))


@operator(
    """npu::npu_lstm_data_backward(Tensor? grady_opt, Tensor? gradh_opt, Tensor? gradc_opt, Tensor input,
    Tensor batch_sizes, Tensor weight, Tensor bias, Tensor init_h, Tensor init_c, Tensor y, Tensor h, Tensor c,
    Tensor i, Tensor j, Tensor f, Tensor o, Tensor tanhc, bool flag_direction)
    -> (Tensor, Tensor, Tensor, Tensor, Tensor)""",
    shape=_lstm_backward_shape,
    hints=("y",),
    on_host=("batch_sizes",),
)
def npu_lstm_data_backward(
    grady_opt: Tensor | None,
    gradh_opt: Tensor | None,
    gradc_opt: Tensor | None,
    input: Tensor,
    batch_sizes: Tensor,
    weight: Tensor,
    bias: Tensor,
    init_h: Tensor,
    init_c: Tensor,
    h: Tensor,
    c: Tensor,
    i: Tensor,
    j: Tensor,
    f: Tensor,
    o: Tensor,
    tanhc: Tensor,
    flag_direction: bool,
) -> Tensors:
    """`npu_lstm_backward` in either direction, for sequences that end where `batch_sizes` says."""
    live = batch_sizes_mask(batch_sizes, input.shape[1])
    sweep = Sweep(Lstm, input, _stacked_weights(input, weight, bias), (init_h, init_c), live, flag_direction)
    return _cast(input.dtype, _lstm_gradients(sweep, (i, j, f, o, h, c, tanhc), grady_opt, gradh_opt, gradc_opt))


def _cell_shape(input: Tensor, h: Tensor) -> Tensors:
    return _cast(input.dtype, (h[None], h, h, *[h[None]] * 5))


@operator(
    """npu::npu_lstm_cell(Tensor input, Tensor w_ih, Tensor w_hh, Tensor h, Tensor c, Tensor? b_ih=None,
    Tensor? b_hh=None) -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)""",
    shape=_cell_shape,
    gradient="auto",
    non_differentiable=(3, 4, 5, 6, 7),
)
def npu_lstm_cell(
    input: Tensor, w_ih: Tensor, w_hh: Tensor, h: Tensor, c: Tensor, b_ih: Tensor | None, b_hh: Tensor | None
) -> Tensors:
    """One step of an LSTM, as a sequence of length one. All results but the new state keep that dimension."""
    require_rank("input", input, 2)
    y, h, c, *gates = _lstm_outputs(Sweep(Lstm, input[None], Weights(w_ih, w_hh, b_ih, b_hh), (h, c)), input.dtype)
    return y, h[0], c[0], *gates


@operator(
    """npu::npu_lstm_cell_backward(Tensor? grady, Tensor? gradh, Tensor? gradc, Tensor input, Tensor w_ih, Tensor w_hh,
    Tensor h, Tensor c, Tensor y_output, Tensor h_output, Tensor c_output, Tensor i, Tensor j, Tensor f, Tensor o,
    Tensor tanhc) -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)""",
    shape=lambda input, w_ih, w_hh, h, c: _cast(input.dtype, (input, w_ih, w_hh, w_hh[0], w_hh[0], h, c)),
    hints=("y_output",),
)
def npu_lstm_cell_backward(
    grady: Tensor | None,
    gradh: Tensor | None,
    gradc: Tensor | None,
    input: Tensor,
    w_ih: Tensor,
    w_hh: Tensor,
    h: Tensor,
    c: Tensor,
    h_output: Tensor,
    c_output: Tensor,
    i: Tensor,
    j: Tensor,
    f: Tensor,
    o: Tensor,
    tanhc: Tensor,
) -> Tensors:
    """The gradients of the input, both weights, both biases and both states."""
    trace = i, j, f, o, h_output[None], c_output[None], tanhc
    grad_input, weights, state = Sweep(Lstm, input[None], Weights(w_ih, w_hh), (h, c)).backward(
        trace, grady, (gradh, gradc)
    )
    return _cast(input.dtype, (grad_input[0], *weights, *state))


def _gru_shape(input: Tensor, bias_input: Tensor) -> Tensors:
    return tuple(bias_input.new_empty(*input.shape[:2], bias_input.shape[0] // 3) for _ in range(6))


@operator(
    """npu::npu_gru(Tensor input, Tensor hx, Tensor weight_input, Tensor weight_hidden, Tensor bias_input,
    Tensor bias_hidden, Tensor seq_length, bool has_biases, int num_layers, float dropout, bool train,
    bool bidirectional, bool batch_first) -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)""",
    shape=_gru_shape,
    gradient="auto",
    non_differentiable=(2, 3, 4, 5),
    hints=(*_UNREAD_FLAGS, "seq_length"),
    limits=f"{_LIMITS} Upstream does not pass `seq_length` to the chip.",
    deprecated=True,
)
def npu_gru(
    input: Tensor, hx: Tensor, weight_input: Tensor, weight_hidden: Tensor, bias_input: Tensor, bias_hidden: Tensor
) -> Tensors:
    """One forward GRU layer: the output, the state and the gates at every time."""
    sweep = Sweep(Gru, input, Weights(weight_input, weight_hidden, bias_input, bias_hidden), (hx,))
    r, z, n, hn, h = sweep.forward()
    return _cast(bias_input.dtype, (h, _final_only(sweep, h), z, r, n, hn))


def _gru_backward_shape(
    input: Tensor, hx: Tensor, weight_input: Tensor, weight_hidden: Tensor, bias_input: Tensor, bias_hidden: Tensor
) -> Tensors:
    return _cast(input.dtype, (weight_input, weight_hidden, input, bias_input, bias_hidden, hx))


@operator(
    """npu::npu_gru_backward(Tensor? grady, Tensor? gradh, Tensor input, Tensor weight_input, Tensor weight_hidden,
    Tensor bias_input, Tensor bias_hidden, Tensor seq_length, Tensor hx, Tensor y_output, Tensor h_output,
    Tensor output_updata, Tensor output_reset, Tensor output_new, Tensor hidden_new)
    -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)""",
    shape=_gru_backward_shape,
    hints=("bias_input", "bias_hidden", "seq_length", "y_output"),
)
def npu_gru_backward(
    grady: Tensor | None,
    gradh: Tensor | None,
    input: Tensor,
    weight_input: Tensor,
    weight_hidden: Tensor,
    hx: Tensor,
    h_output: Tensor,
    output_updata: Tensor,
    output_reset: Tensor,
    output_new: Tensor,
    hidden_new: Tensor,
) -> Tensors:
    """The gradients of both weights, the input, both biases and the initial state."""
    sweep = Sweep(Gru, input, Weights(weight_input, weight_hidden), (hx,))
    trace = output_reset, output_updata, output_new, hidden_new, h_output
    grad_input, weights, (grad_hx,) = sweep.backward(trace, grady, _final_grads(sweep, gradh))
    return _cast(input.dtype, (*weights[:2], grad_input, *weights[2:], grad_hx.view(hx.shape)))
