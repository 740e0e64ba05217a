"""The fused LSTM and GRU cells, which torch's recurrent layers call on any device but the CPU."""

import torch
from torch import Tensor

from npusim.numerics.dtypes import widen
from npusim.ops.aten.stand_ins import stand_in


def _biased(gates: Tensor, bias: Tensor | None) -> Tensor:
    return widen(gates) if bias is None else widen(gates) + bias


@stand_in("_thnn_fused_lstm_cell")
def _lstm_cell(
    input_gates: Tensor,
    hidden_gates: Tensor,
    cx: Tensor,
    input_bias: Tensor | None = None,
    hidden_bias: Tensor | None = None,
) -> tuple[Tensor, ...]:
    enter, forget, candidate, leave = (_biased(input_gates, input_bias) + _biased(hidden_gates, hidden_bias)).chunk(
        4, 1
    )
    enter, forget, candidate, leave = enter.sigmoid(), forget.sigmoid(), candidate.tanh(), leave.sigmoid()
    cy = forget * cx + enter * candidate
    workspace = torch.cat([enter, forget, candidate, leave], 1)
    return tuple(result.to(input_gates.dtype) for result in (leave * cy.tanh(), cy, workspace))


@stand_in("_thnn_fused_lstm_cell_backward_impl")
def _lstm_cell_backward(
    grad_hy: Tensor | None, grad_cy: Tensor | None, cx: Tensor, cy: Tensor, workspace: Tensor, has_bias: bool
) -> tuple[Tensor, Tensor, Tensor | None]:
    enter, forget, candidate, leave = widen(workspace).chunk(4, 1)
    squashed = widen(cy).tanh()
    to_hidden = torch.zeros_like(squashed) if grad_hy is None else widen(grad_hy)
    to_cell = to_hidden * leave * (1 - squashed**2) + (0 if grad_cy is None else grad_cy)
    parts = [
        to_cell * candidate * enter * (1 - enter),
        to_cell * cx * forget * (1 - forget),
        to_cell * enter * (1 - candidate**2),
        to_hidden * squashed * leave * (1 - leave),
    ]
    gates, dtype = torch.cat(parts, 1), workspace.dtype
    return gates.to(dtype), (to_cell * forget).to(dtype), gates.sum(0).to(dtype) if has_bias else None


@stand_in("_thnn_fused_gru_cell")
def _gru_cell(
    input_gates: Tensor,
    hidden_gates: Tensor,
    hx: Tensor,
    input_bias: Tensor | None = None,
    hidden_bias: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    from_input, from_hidden = (
        _biased(input_gates, input_bias).chunk(3, 1),
        _biased(hidden_gates, hidden_bias).chunk(3, 1),
    )
    reset, update = (from_input[0] + from_hidden[0]).sigmoid(), (from_input[1] + from_hidden[1]).sigmoid()
    candidate = (from_input[2] + reset * from_hidden[2]).tanh()
    workspace = torch.cat([reset, update, candidate, widen(hx), from_hidden[2]], 1)
    return (candidate + update * (hx - candidate)).to(input_gates.dtype), workspace.to(input_gates.dtype)


@stand_in("_thnn_fused_gru_cell_backward")
def _gru_cell_backward(grad_hy: Tensor, workspace: Tensor, has_bias: bool) -> tuple[Tensor | None, ...]:
    reset, update, candidate, hx, from_hidden = widen(workspace).chunk(5, 1)
    grad = widen(grad_hy)
    to_candidate = grad * (1 - update) * (1 - candidate**2)
    shared = [to_candidate * from_hidden * reset * (1 - reset), grad * (hx - candidate) * update * (1 - update)]
    gates = torch.cat([*shared, to_candidate], 1), torch.cat([*shared, to_candidate * reset], 1)
    biases = [part.sum(0).to(workspace.dtype) if has_bias else None for part in gates]
    return *(part.to(workspace.dtype) for part in (*gates, grad * update)), *biases
