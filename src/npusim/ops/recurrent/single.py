"""The operators that run one direction of one layer, and return the state at every time."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from npusim.device.calls import parameters
from npusim.numerics.shapes import require_shapes
from npusim.ops.bodies import naming
from npusim.ops.limits import warn_unread
from npusim.ops.recurrent.sweep import Gru, Lstm, Sweep, Weights, batch_sizes_mask, lengths_mask
from npusim.ops.registry import Tensors, operator

# The options that upstream takes and does not pass to the chip, each with the value that says what the chip does.
_UNREAD = {"has_biases": True, "num_layers": 1, "dropout": 0, "bidirectional": False, "batch_first": False}
_LIMITS = (
    "As upstream, it is always one time-major layer with biases and without dropout, whatever the flags say, "
    "and only the final step of the state outputs carries a gradient."
)
_LSTM = "weight[I+H,4*H] bias[4*H]"
_CELL = "w_ih[I,4*H] w_hh[H,4*H]"
_GRU = "weight_input[I,3*H] weight_hidden[H,3*H] bias_input[3*H] bias_hidden[3*H]"


def _shapes(states: str, parameters: str, at_each_step: str = "", input: str = "T+,B,I") -> str:
    """The declared shapes of an input, its initial states, some parameters, and what has a state's shape each step."""
    initial = (f"{name}[B,H+]|[1,B,H+]" for name in states.split())
    return " ".join([f"input[{input}]", *initial, parameters, *(f"{name}[T,B,H]" for name in at_each_step.split())])


def _one_plain_layer(body: Callable[..., Tensors]) -> Callable[..., Tensors]:
    """Have the body warn of the options that ask for anything else."""

    @functools.wraps(body)
    def warning(*args: Any, seq_length: Tensor | None = None, **arguments: Any) -> Tensors:
        changed = {name: arguments.pop(name, plain) != plain for name, plain in _UNREAD.items()}
        has_lengths = seq_length is not None and bool(seq_length.numel() > 0)
        warn_unread(f"in {body.__name__}", seq_length=has_lengths, **changed)
        return body(*args, **arguments)

    return naming([*parameters(body), *_UNREAD, "seq_length"], warning)


def _cast(dtype: torch.dtype, values: Iterable[Any]) -> Tensors:
    return tuple(value.to(dtype, copy=True) for value in values)


def _final_only(sweep: Sweep, states: Tensor) -> Tensor:
    steps = torch.arange(states.shape[0], device=states.device)[:, None, None]
    is_final = steps == steps[sweep.last]
    return torch.where(is_final, states, states.detach())


def _final_grads(sweep: Sweep, *grads: Tensor | None) -> list[Tensor | None]:
    return [None if each is None else each[sweep.last] for each in grads]


def _lstm_outputs(sweep: Sweep, dtype: torch.dtype) -> Tensors:
    trace = i, j, f, o, h, c, squashed = sweep.forward()
    return _cast(dtype, (sweep.output(trace), _final_only(sweep, h), _final_only(sweep, c), i, j, f, o, squashed))


def _stacked_weights(input: Tensor, weight: Tensor, bias: Tensor) -> Weights:
    """`weight` holds the input's matrix above the hidden state's."""
    return Weights(weight[: input.shape[-1]], weight[input.shape[-1] :], bias)


_LSTM_OPTIONS: dict[str, Any] = {"gradient": "auto", "non_differentiable": (3, 4, 5, 6, 7), "limits": _LIMITS}


@operator(
    """npu::npu_lstm_data(Tensor input, Tensor batch_sizes, Tensor weight, Tensor bias, Tensor seq_mask, Tensor h,
    Tensor c, bool has_biases, int num_layers, float dropout, bool train, bool bidirectional, bool batch_first,
    bool flag_seq, bool direction) -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)""",
    shapes=_shapes("h c", f"{_LSTM} batch_sizes[T]"),
    hints=("train", "batch_sizes"),
    on_host=("batch_sizes",),
    **_LSTM_OPTIONS,
)
@operator(
    """npu::npu_lstm(Tensor input, Tensor weight, Tensor bias, Tensor seq_mask, Tensor h, Tensor c, bool has_biases,
    int num_layers, float dropout, bool train, bool bidirectional, bool batch_first, bool flag_seq, bool direction)
    -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)""",
    shapes=_shapes("h c", _LSTM),
    hints=("train",),
    **_LSTM_OPTIONS,
)
@_one_plain_layer
def npu_lstm(
    input: Tensor, weight: Tensor, bias: Tensor, seq_mask: Tensor, h: Tensor, c: Tensor, flag_seq: bool, direction: bool
) -> Tensors:
    """One direction of an LSTM layer: the output, both states and the gates at every time.
    With `flag_seq`, `seq_mask` holds each sequence's length, or has the output's shape and marks real steps.
    """
    live = None
    if flag_seq:
        require_shapes("input[T,B,_] h[...,H] seq_mask[B]|[T,B,1|H]", input=input, h=h, seq_mask=seq_mask)
        live = lengths_mask(seq_mask, input.shape[0]) if seq_mask.dim() == 1 else seq_mask.bool()
    else:
        warn_unread("without flag_seq", seq_mask=bool(seq_mask.numel() > 0))
    sweep = Sweep(Lstm, input, _stacked_weights(input, weight, bias), (h, c), live, direction)
    return _lstm_outputs(sweep, input.dtype)


def _lstm_gradients(sweep: Sweep, trace: Tensors, grad_y: Tensor | None, *grad_states: Tensor | None) -> list[Any]:
    grad_input, weights, state = sweep.backward(trace, grad_y, _final_grads(sweep, *grad_states))
    return [grad_input, torch.cat([weights.input, weights.hidden]), weights.input_bias, *(each[None] for each in state)]


@operator(
    """npu::npu_lstm_backward(Tensor? grady, Tensor? gradh, Tensor? gradc, Tensor input, Tensor weight, Tensor bias,
    Tensor hx, Tensor cx, Tensor y_output, Tensor h_output, Tensor c_output, Tensor i, Tensor j, Tensor f, Tensor o,
    Tensor tanhc) -> (Tensor, Tensor, Tensor, Tensor, Tensor)""",
    shapes=_shapes("hx cx", _LSTM, "grady gradh gradc y_output h_output c_output i j f o tanhc"),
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
    shapes=_shapes("init_h init_c", f"{_LSTM} batch_sizes[T]", "grady_opt gradh_opt gradc_opt y h c i j f o tanhc"),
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


@operator(
    """npu::npu_lstm_cell(Tensor input, Tensor w_ih, Tensor w_hh, Tensor h, Tensor c, Tensor? b_ih=None,
    Tensor? b_hh=None) -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)""",
    shapes=_shapes("h c", f"{_CELL} b_ih[4*H] b_hh[4*H]", input="B,I"),
    gradient="auto",
    non_differentiable=(3, 4, 5, 6, 7),
)
def npu_lstm_cell(
    input: Tensor, w_ih: Tensor, w_hh: Tensor, h: Tensor, c: Tensor, b_ih: Tensor | None, b_hh: Tensor | None
) -> Tensors:
    """One step of an LSTM, as a sequence of length one. All results but the new state keep that dimension."""
    y, h, c, *gates = _lstm_outputs(Sweep(Lstm, input[None], Weights(w_ih, w_hh, b_ih, b_hh), (h, c)), input.dtype)
    return y, h[0], c[0], *gates


@operator(
    """npu::npu_lstm_cell_backward(Tensor? grady, Tensor? gradh, Tensor? gradc, Tensor input, Tensor w_ih, Tensor w_hh,
    Tensor h, Tensor c, Tensor y_output, Tensor h_output, Tensor c_output, Tensor i, Tensor j, Tensor f, Tensor o,
    Tensor tanhc) -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)""",
    shapes=_shapes("h c grady gradh gradc y_output h_output c_output i j f o tanhc", _CELL, input="B,I"),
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
    sweep = Sweep(Lstm, input[None], Weights(w_ih, w_hh), (h, c))
    step = 1, *sweep.state[0].shape
    trace = [each.reshape(step) for each in (i, j, f, o, h_output, c_output, tanhc)]
    grad_input, weights, state = sweep.backward(trace, None if grady is None else grady.reshape(step), (gradh, gradc))
    return _cast(input.dtype, (grad_input[0], *weights, *state))


@operator(
    """npu::npu_gru(Tensor input, Tensor hx, Tensor weight_input, Tensor weight_hidden, Tensor bias_input,
    Tensor bias_hidden, Tensor seq_length, bool has_biases, int num_layers, float dropout, bool train,
    bool bidirectional, bool batch_first) -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)""",
    shapes=_shapes("hx", _GRU),
    gradient="auto",
    non_differentiable=(2, 3, 4, 5),
    hints=("train",),
    limits=f"{_LIMITS} Upstream does not pass `seq_length` to the chip.",
    deprecated=True,
)
@_one_plain_layer
def npu_gru(
    input: Tensor, hx: Tensor, weight_input: Tensor, weight_hidden: Tensor, bias_input: Tensor, bias_hidden: Tensor
) -> Tensors:
    """One forward GRU layer: the output, the state and the gates at every time."""
    sweep = Sweep(Gru, input, Weights(weight_input, weight_hidden, bias_input, bias_hidden), (hx,))
    r, z, n, hn, h = sweep.forward()
    return _cast(bias_input.dtype, (h, _final_only(sweep, h), z, r, n, hn))


@operator(
    """npu::npu_gru_backward(Tensor? grady, Tensor? gradh, Tensor input, Tensor weight_input, Tensor weight_hidden,
    Tensor bias_input, Tensor bias_hidden, Tensor seq_length, Tensor hx, Tensor y_output, Tensor h_output,
    Tensor output_updata, Tensor output_reset, Tensor output_new, Tensor hidden_new)
    -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)""",
    shapes=_shapes("hx", _GRU, "grady gradh y_output h_output output_updata output_reset output_new hidden_new"),
    hints=("bias_input", "bias_hidden", "y_output"),
)
@_one_plain_layer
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
