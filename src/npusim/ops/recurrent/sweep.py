"""One direction of one layer, forward and backward through time, in float32. Sequences are (time, batch, features)."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from npusim.numerics.dtypes import widen
from npusim.numerics.preconditions import has_values, require_within


class Weights(NamedTuple):
    """The matrices multiply from the right, so they are the transposes of torch.nn's."""

    input: Tensor
    hidden: Tensor
    input_bias: Tensor | None = None
    hidden_bias: Tensor | None = None


class Lstm:
    """Gates are in the order i, f, j, o, where j is the candidate. The trace of a step is i, j, f, o, h, c, tanh(c)."""

    gates = 4
    traced = 7
    state_positions = (4, 5)  # where h and c are in the trace

    @staticmethod
    def step(from_input: Tensor, from_hidden: Tensor, state: Sequence[Tensor]) -> list[Tensor]:
        i, f, j, o = (from_input + from_hidden).chunk(4, -1)
        i, f, j, o = i.sigmoid(), f.sigmoid(), j.tanh(), o.sigmoid()
        c = f * state[1] + i * j
        return [i, j, f, o, o * c.tanh(), c, c.tanh()]

    @staticmethod
    def step_back(
        trace: Sequence[Tensor], before: Sequence[Tensor], grads: Sequence[Tensor]
    ) -> tuple[Tensor, Tensor, list[Tensor]]:
        """The gradients of the two products, and what reaches the earlier state other than through its product."""
        i, j, f, o, _, _, squashed = trace
        dc = grads[1] + grads[0] * o * (1 - squashed**2)
        di, df, dj = dc * j * i * (1 - i), dc * before[1] * f * (1 - f), dc * i * (1 - j**2)
        both = torch.cat([di, df, dj, grads[0] * squashed * o * (1 - o)], -1)
        return both, both, [torch.zeros_like(dc), dc * f]


class Gru:
    """Gates are in the order r, z, n. The trace of a step is r, z, n, the hidden product's share of n, and h."""

    gates = 3
    traced = 5
    state_positions = (4,)

    @staticmethod
    def step(from_input: Tensor, from_hidden: Tensor, state: Sequence[Tensor]) -> list[Tensor]:
        (xr, xz, xn), (hr, hz, hn) = from_input.chunk(3, -1), from_hidden.chunk(3, -1)
        r, z = (xr + hr).sigmoid(), (xz + hz).sigmoid()
        n = (xn + r * hn).tanh()
        return [r, z, n, hn, n + z * (state[0] - n)]

    @staticmethod
    def step_back(
        trace: Sequence[Tensor], before: Sequence[Tensor], grads: Sequence[Tensor]
    ) -> tuple[Tensor, Tensor, list[Tensor]]:
        r, z, n, hn, _ = trace
        dn = grads[0] * (1 - z) * (1 - n**2)
        dr, dz = dn * hn * r * (1 - r), grads[0] * (before[0] - n) * z * (1 - z)
        return torch.cat([dr, dz, dn], -1), torch.cat([dr, dz, dn * r], -1), [grads[0] * z]


Cell = type[Lstm] | type[Gru]


def _affine(x: Tensor, matrix: Tensor, bias: Tensor | None) -> Tensor:
    return x @ matrix if bias is None else x @ matrix + bias


def lengths_mask(lengths: Tensor, steps: int) -> Tensor:
    require_within("seq_mask", lengths, 0, steps + 1)
    return (torch.arange(steps, device=lengths.device)[:, None] < lengths)[..., None]


def batch_sizes_mask(batch_sizes: Tensor, batch: int) -> Tensor:
    require_within("batch_sizes", batch_sizes, 0, batch + 1)
    return (torch.arange(batch, device=batch_sizes.device) < batch_sizes[:, None])[..., None]


@dataclass
class Sweep:
    """Where `live` is false a sequence has ended: its output is zero and its state stays as it is."""

    cell: Cell
    x: Tensor
    weights: Weights
    state: Sequence[Tensor]
    live: Tensor | None = None
    reverse: bool = False

    def __post_init__(self) -> None:
        self.x = widen(self.x)
        self.live = None if self.live is None else self.live.to(self.x.device)
        self.weights = Weights(*(None if each is None else widen(each) for each in self.weights))  # type: ignore[arg-type]
        self.state = [widen(each).flatten(0, -2) for each in self.state]
        self.last = 0 if self.reverse else -1
        # Without values there is no step to take, and the number of steps may be symbolic.
        self.order = range(len(self.x) if has_values(self.x) else 0)[:: -1 if self.reverse else 1]

    def _if_live(self, time: int | slice, value: Tensor, otherwise: Tensor | float = 0) -> Tensor:
        return value if self.live is None else torch.where(self.live[time], value, otherwise)

    def output(self, trace: Sequence[Tensor]) -> Tensor:
        return self._if_live(slice(None), trace[self.cell.state_positions[0]])

    def final_state(self, trace: Sequence[Tensor]) -> list[Tensor]:
        return [trace[position][self.last] for position in self.cell.state_positions]

    def forward(self) -> list[Tensor]:
        """The cell's trace at every time."""
        if not self.order:
            return [self.x.new_empty(self.x.shape[0], *self.state[0].shape)] * self.cell.traced
        from_input = _affine(self.x, self.weights.input, self.weights.input_bias).unbind()
        state, steps = self.state, {}
        for time in self.order:
            from_hidden = _affine(state[0], self.weights.hidden, self.weights.hidden_bias)
            steps[time] = step = self.cell.step(from_input[time], from_hidden, state)
            for position, earlier in zip(self.cell.state_positions, state):
                step[position] = self._if_live(time, step[position], earlier)
            state = [step[position] for position in self.cell.state_positions]
        return [torch.stack(values) for values in zip(*(steps[time] for time in sorted(steps)))]

    def _earlier(self, values: Tensor, initial: Tensor) -> Tensor:
        """For each time, the value that its step started from."""
        return torch.cat([values[1:], initial[None]] if self.reverse else [initial[None], values[:-1]])

    def backward(
        self, trace: Sequence[Tensor], grad_output: Tensor | None, grad_final: Sequence[Tensor | None]
    ) -> tuple[Tensor, Weights, list[Tensor]]:
        """The gradients of the input, the weights and the initial state."""
        shape = trace[0].shape
        trace = [widen(each) for each in trace]
        before = [self._earlier(trace[at], initial) for at, initial in zip(self.cell.state_positions, self.state)]
        grads = [self.x.new_zeros(shape[1:]) if each is None else widen(each).reshape(shape[1:]) for each in grad_final]
        input_side, hidden_side = self.x.new_zeros(2, *shape[:2], self.weights.hidden.shape[1])
        for time in reversed(self.order):
            if grad_output is not None:
                grads[0] = grads[0] + self._if_live(time, grad_output[time])
            *sides, earlier = self.cell.step_back(
                [each[time] for each in trace], [each[time] for each in before], grads
            )
            input_side[time], hidden_side[time] = (self._if_live(time, side) for side in sides)
            earlier[0] = earlier[0] + hidden_side[time] @ self.weights.hidden.T
            grads = [self._if_live(time, new, old) for new, old in zip(earlier, grads)]
        grad_weights = Weights(
            self.x.flatten(0, 1).T @ input_side.flatten(0, 1),
            before[0].flatten(0, 1).T @ hidden_side.flatten(0, 1),
            input_side.sum((0, 1)),
            hidden_side.sum((0, 1)),
        )
        return input_side @ self.weights.input.T, grad_weights, grads
