"""The operators that run every layer and direction, with torch.nn's list of parameters."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from npusim.numerics.preconditions import require_rank, require_shape
from npusim.numerics.shapes import require_shapes
from npusim.ops.limits import warn_unread
from npusim.ops.recurrent.sweep import Cell, Gru, Lstm, Sweep, Weights, batch_sizes_mask
from npusim.ops.registry import Tensors, operator
from npusim.target.errors import require

_OPTIONS: dict[str, Any] = {
    "hints": ("train",),
    "on_host": ("batch_sizes",),
    "limits": "`dropout` has no effect, as on the chip. The gates are returned even without `train`.",
}


def _time_major(name: str, sequence: Tensor, batch_first: bool | None, batch_sizes: Tensor | None) -> Tensor:
    """With `batch_sizes`, the rows of a matrix are a padded time-major batch."""
    if batch_sizes is None or sequence.dim() != 2:
        require_rank(name, sequence, 3)
        return sequence.transpose(0, 1) if batch_first else sequence
    steps, rows = batch_sizes.shape[0], sequence.shape[0]
    require(rows % steps == 0, f"{name} has {rows} rows, not a multiple of the {steps} steps of batch_sizes")
    return sequence.unflatten(0, (steps, rows // steps))


@dataclass
class _Stack:
    cell: Cell
    input: Tensor
    state: Sequence[Tensor]
    params: list[Tensor]
    has_biases: bool
    layers: int
    bidirectional: bool
    batch_first: bool | None
    batch_sizes: Tensor | None
    dropout: float

    def __post_init__(self) -> None:
        warn_unread("in a recurrent operator", dropout=self.dropout != 0)
        self.directions, self.group = 1 + self.bidirectional, 4 if self.has_biases else 2
        count, states, found = self.layers * self.directions, len(self.cell.state_positions), len(self.params)
        wanted = f"{self.group * self.directions} tensors for each of num_layers={self.layers}"
        require(0 < found == count * self.group, f"params must have {wanted}, but has {found}")
        require(len(self.state) in (0, states), f"hx must be (h, c), but has {len(self.state)} tensors")
        if self.batch_sizes is not None:
            require_rank("batch_sizes", self.batch_sizes, 1)
            self.batch_sizes = self.batch_sizes if self.batch_sizes.numel() > 0 else None
        self.x = _time_major("input", self.input, self.batch_first, self.batch_sizes)
        given = {"input": self.x, "params": self.params[1], "batch_sizes": self.batch_sizes}
        sizes = require_shapes("input[T+,B,I] params[_,H+] batch_sizes[T]", **given)
        self.shape = count, sizes["T"], sizes["B"], sizes["H"]  # of each part of the trace
        for at, each in enumerate(self.params):
            features = sizes["I"] if at < self.group * self.directions else sizes["H"] * self.directions
            columns = ([features], [sizes["H"]], [], [])[at % self.group]
            require_shape(f"params[{at}]", each, self.cell.gates * sizes["H"], *columns)
        self.state = self.state or [self.x.new_zeros(count, *self.shape[2:])] * states
        for each in self.state:
            require_shape("hx", each, count, *self.shape[2:])
        self.live = None if self.batch_sizes is None else batch_sizes_mask(self.batch_sizes, sizes["B"])

    def sweeps(self, layer: int, x: Tensor) -> dict[int, Sweep]:
        """The directions of one layer, by their position in the states and traces."""
        found = {}
        for position in range(layer * self.directions, (layer + 1) * self.directions):
            w_input, w_hidden, *biases = self.params[position * self.group : (position + 1) * self.group]
            state = [each[position] for each in self.state]
            weights = Weights(w_input.t(), w_hidden.t(), *biases)
            found[position] = Sweep(self.cell, x, weights, state, self.live, position % self.directions == 1)
        return found

    def forward(self) -> Tensors:
        """The output, the final states, then the cell's trace."""
        x, results = self.x, []
        for layer in range(self.layers):
            traces = [(sweep, sweep.forward()) for sweep in self.sweeps(layer, x).values()]
            results += [(*sweep.final_state(trace), *trace) for sweep, trace in traces]
            x = torch.cat([sweep.output(trace) for sweep, trace in traces], -1)
        output = x.transpose(0, 1) if self.batch_first else x
        return tuple(each.to(self.input.dtype) for each in (output, *map(torch.stack, zip(*results))))

    def backward(
        self, trace: Sequence[Tensor], grad_output: Tensor, grad_final: Sequence[Tensor]
    ) -> tuple[Tensor, list[Tensor], list[Tensor]]:
        require_shape("h", trace[self.cell.state_positions[0]], *self.shape)
        x, layers = self.x, []
        for layer in range(self.layers):
            sweeps = self.sweeps(layer, x)
            layers.append([(at, sweep, [each[at] for each in trace]) for at, sweep in sweeps.items()])
            x = torch.cat([sweep.output(saved) for _, sweep, saved in layers[-1]], -1)
        grad = _time_major("grad_y", grad_output, self.batch_first, self.batch_sizes)
        require_shape("grad_y, with time first,", grad, *x.shape)
        grad_state = [torch.empty_like(each, dtype=self.input.dtype) for each in self.state]
        grad_params: list[Any] = list(self.params)
        for directions in reversed(layers):
            shares, grad = grad.chunk(self.directions, -1), x.new_zeros(())
            for (at, sweep, saved), share in zip(directions, shares):
                grad_x, weights, state = sweep.backward(saved, share, [each[at] for each in grad_final])
                grad = grad + grad_x
                grad_params[at * self.group : (at + 1) * self.group] = weights[: self.group]
                for whole, part in zip(grad_state, state):
                    whole[at] = part
        grad = (grad.transpose(0, 1) if self.batch_first else grad).reshape(self.input.shape)
        return grad.to(self.input.dtype), grad_state, [each.t().to(self.input.dtype) for each in grad_params]


@operator(
    """npu::_lstm_npu(Tensor input, Tensor[] hx, Tensor[] params, bool has_biases, int num_layers, float dropout,
    bool train, bool bidirectional, *, bool? batch_first=False, Tensor? batch_sizes=None)
    -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)""",
    gradient="auto",
    non_differentiable=tuple(range(3, 10)),
    summary="`torch.nn.LSTM`: the output, the final states, and the gates for backward.",
    **_OPTIONS,
)
@operator(
    """npu::_gru_npu(Tensor input, Tensor hx, Tensor[] params, bool has_biases, int num_layers, float dropout,
    bool train, bool bidirectional, *, bool? batch_first=False, Tensor? batch_sizes=None)
    -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)""",
    gradient="auto",
    non_differentiable=tuple(range(2, 7)),
    summary="`torch.nn.GRU`: the output, the final state, and the gates for backward.",
    **_OPTIONS,
)
def stacked_forward(
    input: Tensor,
    hx: Tensor | list[Tensor],
    params: list[Tensor],
    has_biases: bool,
    num_layers: int,
    bidirectional: bool,
    batch_first: bool | None,
    batch_sizes: Tensor | None,
    dropout: float = 0,
) -> Tensors:
    """Every layer and direction, as in torch.nn: the output, the final states, and the gates for backward."""
    settings = params, has_biases, num_layers, bidirectional, batch_first, batch_sizes, dropout
    stack = _Stack(Gru, input, [hx], *settings) if isinstance(hx, Tensor) else _Stack(Lstm, input, hx, *settings)
    return stack.forward()


@operator(
    """npu::_lstm_npu_backward(Tensor grad_y, Tensor grad_hy, Tensor grad_cy, Tensor input, Tensor[] hx,
    Tensor[] params, Tensor i, Tensor j, Tensor f, Tensor o, Tensor h, Tensor c, Tensor tanhc, bool has_biases,
    int num_layers, float dropout, bool train, bool bidirectional, *, bool? batch_first=False,
    Tensor? batch_sizes=None) -> (Tensor, Tensor[], Tensor[])""",
    shapes="""h[L,T,B,H] c[L,T,B,H] i[L,T,B,H] j[L,T,B,H] f[L,T,B,H] o[L,T,B,H] tanhc[L,T,B,H] grad_hy[L,B,H]
    grad_cy[L,B,H]""",
    **_OPTIONS,
)
def stacked_lstm_backward(
    grad_y: Tensor,
    grad_hy: Tensor,
    grad_cy: Tensor,
    input: Tensor,
    hx: list[Tensor],
    params: list[Tensor],
    i: Tensor,
    j: Tensor,
    f: Tensor,
    o: Tensor,
    h: Tensor,
    c: Tensor,
    tanhc: Tensor,
    has_biases: bool,
    num_layers: int,
    bidirectional: bool,
    batch_first: bool | None,
    batch_sizes: Tensor | None,
    dropout: float = 0,
) -> tuple[Tensor, list[Tensor], list[Tensor]]:
    """The gradients of the input, both initial states and the parameters."""
    stack = _Stack(Lstm, input, hx, params, has_biases, num_layers, bidirectional, batch_first, batch_sizes, dropout)
    return stack.backward((i, j, f, o, h, c, tanhc), grad_y, (grad_hy, grad_cy))


@operator(
    """npu::_gru_npu_backward(Tensor grad_y, Tensor grad_h, Tensor input, Tensor hx, Tensor[] params, Tensor r,
    Tensor z, Tensor n, Tensor h_n, Tensor h, bool has_biases, int num_layers, float dropout, bool train,
    bool bidirectional, *, bool? batch_first=False, Tensor? batch_sizes=None) -> (Tensor, Tensor, Tensor[])""",
    shapes="h[L,T,B,H] r[L,T,B,H] z[L,T,B,H] n[L,T,B,H] h_n[L,T,B,H] grad_h[L,B,H]",
    **_OPTIONS,
)
def stacked_gru_backward(
    grad_y: Tensor,
    grad_h: Tensor,
    input: Tensor,
    hx: Tensor,
    params: list[Tensor],
    r: Tensor,
    z: Tensor,
    n: Tensor,
    h_n: Tensor,
    h: Tensor,
    has_biases: bool,
    num_layers: int,
    bidirectional: bool,
    batch_first: bool | None,
    batch_sizes: Tensor | None,
    dropout: float = 0,
) -> tuple[Tensor, Tensor, list[Tensor]]:
    """The gradients of the input, the initial state and the parameters."""
    stack = _Stack(Gru, input, [hx], params, has_biases, num_layers, bidirectional, batch_first, batch_sizes, dropout)
    grad_input, (grad_hx,), grad_params = stack.backward((r, z, n, h_n, h), grad_y, (grad_h,))
    return grad_input, grad_hx, grad_params
