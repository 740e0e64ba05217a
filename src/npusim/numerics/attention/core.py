"""Attention and its gradient over [batch, heads, length, size] tensors, in float32, a tile at a time.

Memory grows with the length and not its square. On large calls ATen's flash kernel is little quicker, and it takes no
values of another size than the keys, nor gives the softmax's maximum and sum apart. Without values there are no tiles.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from npusim.numerics.attention.tiles import Band, Tile, Window, bands, head_groups
from npusim.numerics.preconditions import has_values
from npusim.numerics.sizes import length
from npusim.target.errors import require

LOWEST, HIGHEST = torch.finfo(torch.float32).min, torch.finfo(torch.float32).max
_LOG2_E = torch.tensor(math.log2(math.e), dtype=torch.float32, device="cpu")  # a Python number is wrapped each call

PerTile = Callable[[Tile], torch.Tensor]
Bias = torch.Tensor | PerTile | None
Rounding = Callable[[torch.Tensor], torch.Tensor]


@dataclass
class Scoring:
    """How `query @ key.T` becomes weights. Tensors are four-dimensional and broadcast to the scores.

    window: the keys that take part at all.
    discard: True where a score is replaced by the lowest float, as the chip does.
    zero_blind_rows: a row whose keys are all discarded gives zeros. Otherwise it gives the mean of the values.
    bias: added, times `bias_scale`, after scaling.
    sink: one more logit for each head, whose weight goes to no value.
    dropout: the factor for each weight.
    round_weights: what a quantised kernel does to the weights before it multiplies them by the values.
    """

    scale: float = 1.0
    window: Window = Window()  # noqa: RUF009
    discard: torch.Tensor | None = None
    zero_blind_rows: bool = True
    bias: Bias = None
    bias_scale: float = 1.0
    sink: torch.Tensor | None = None
    dropout: PerTile | None = None
    round_weights: Rounding | None = None


class Attended(NamedTuple):
    """The result, and each row's softmax maximum and sum. A row that saw nothing has `LOWEST` and `HIGHEST`."""

    out: torch.Tensor
    maximum: torch.Tensor
    total: torch.Tensor

    @staticmethod
    def of_nothing(
        query: torch.Tensor, value_size: int, dtype: torch.dtype = torch.float32, total: float = HIGHEST
    ) -> "Attended":
        columns = (query.new_full((*query.shape[:3], 1), number, dtype=torch.float32) for number in (LOWEST, total))
        return Attended(query.new_zeros(*query.shape[:3], value_size, dtype=dtype), *columns)

    def log_sum_exp(self, blind: float = math.inf) -> torch.Tensor:
        return (self.maximum + self.total.log()).masked_fill_(self.total == HIGHEST, blind)


class Gradients(NamedTuple):
    query: torch.Tensor
    key: torch.Tensor
    value: torch.Tensor
    sink: torch.Tensor | None


def require_matching(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> None:
    heads, key_heads = query.shape[1], key.shape[1]
    if not (
        key.shape[:3] == value.shape[:3]
        and (query.shape[0], query.shape[3]) == (key.shape[0], key.shape[3])
        and key_heads > 0
        and heads % key_heads == 0
    ):
        require(
            False,
            "query and key must have one batch size and head size, key and value one length and head count, and the "
            "key's head count must divide the query's; but as [batch, heads, length, head size] they are "
            f"{list(query.shape)}, {list(key.shape)} and {list(value.shape)}",
        )


def _exp_(exponents: torch.Tensor) -> torch.Tensor:
    return exponents.mul_(_LOG2_E).exp2_()  # exp_ takes 30 times as long on what underflows, as masked scores do


class _Group:
    """Some key heads, widened, with the query heads that share them folded into the rows of one matrix each."""

    def __init__(self, batch: slice, key_heads: slice, share: int, key: torch.Tensor, value: torch.Tensor) -> None:
        self.batch, self.key_heads = batch, key_heads
        self.heads = slice(key_heads.start * share, key_heads.stop * share)
        self.key, self.value = (
            tensor[batch, key_heads].to(torch.float32, memory_format=torch.contiguous_format).flatten(0, 1)
            for tensor in (key, value)
        )
        self.matrices = self.key.shape[0]

    def tile(self, band: Band) -> Tile:
        return Tile(self.batch, self.heads, band.rows, band.keys)

    def fold(self, part: torch.Tensor) -> torch.Tensor:
        batch, heads, rows, columns = part.shape
        return part.reshape(self.matrices, batch * heads * rows // self.matrices, columns)

    def product(self, rows: torch.Tensor, columns: torch.Tensor, scale: float, space: torch.Tensor) -> torch.Tensor:
        """`scale * rows @ columns.T` in the shape of a tile, in reused memory: fresh pages cost more than the sums."""
        folded, (batch, heads, height, _), width = self.fold(rows), rows.shape, columns.shape[1]
        out = space.resize_(self.matrices, folded.shape[1], width).baddbmm_(folded, columns.mT, beta=0, alpha=scale)
        return out.view(batch, heads, height, width)

    def scores(self, query: torch.Tensor, band: Band, scoring: Scoring, space: torch.Tensor) -> torch.Tensor:
        tile, first = self.tile(band), band.keys.start
        scores = self.product(query, self.key[:, band.keys], scoring.scale, space)
        if scoring.bias is not None:
            bias = tile.of(scoring.bias) if isinstance(scoring.bias, torch.Tensor) else scoring.bias(tile)
            scores.add_(bias, alpha=scoring.bias_scale)
        if scoring.discard is not None and length(band.masked):
            discard = tile._replace(keys=band.masked).of(scoring.discard)
            scores[..., band.masked.start - first : band.masked.stop - first].masked_fill_(discard, LOWEST)
        for keys, hidden in band.edges:
            scores[..., keys.start - first : keys.stop - first].masked_fill_(hidden, -math.inf)
        return scores

    def weighted_sums(self, query: torch.Tensor, band: Band, scoring: Scoring, space: torch.Tensor) -> Attended:
        """Attention for a tile's queries, before the division by the total."""
        scores = self.scores(query.float(), band, scoring, space)
        maximum = scores.amax(3, keepdim=True).clamp_min_(LOWEST)
        weights = _exp_(scores.sub_(maximum))
        total = weights.sum(3, keepdim=True)
        if scoring.dropout:
            weights *= scoring.dropout(self.tile(band))
        if scoring.round_weights:
            weights = scoring.round_weights(weights)
        out = self.fold(weights).bmm(self.value[:, band.keys])
        return Attended(out.view(*weights.shape[:3], out.shape[2]), maximum, total)


def _tiles(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scoring: Scoring
) -> Iterator[tuple[_Group, Band]]:
    batch, key_heads, keys, size = key.shape
    share = query.shape[1] // key_heads
    has_work = has_values(query) and share and batch
    if has_work and (found := bands(query.shape[2], keys, share, scoring.window, scoring.discard)):
        largest = max(length(band.rows) * length(band.keys) for band in found)
        for entries, heads in head_groups(batch, key_heads, max(share * largest, keys * size)):
            group = _Group(entries, heads, share, key, value)
            yield from ((group, band) for band in found)


def _weighted_sums(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scoring: Scoring) -> Attended:
    space, result = query.new_empty(0, dtype=torch.float32), None
    for group, band in _tiles(query, key, value, scoring):
        rows = group.batch, group.heads, band.rows
        if tuple(map(length, rows)) == query.shape[:3]:  # a small call is one tile, and copying it would show
            return group.weighted_sums(query, band, scoring, space)
        result = result or Attended.of_nothing(query, value.shape[3], total=0)
        for whole, part in zip(result, group.weighted_sums(query[rows], band, scoring, space)):
            whole[rows] = part
    return result or Attended.of_nothing(query, value.shape[3], total=0)


def attend(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scoring: Scoring) -> Attended:
    """Softmax attention. The tensors may have any real dtype and strides, and fewer key heads than query heads."""
    require_matching(query, key, value)
    out, maximum, total = _weighted_sums(query, key, value, scoring)
    if scoring.sink is not None:
        sink = scoring.sink.float().view(1, -1, 1, 1)
        raised = maximum.maximum(sink)
        shrink = (maximum - raised).exp_()
        out *= shrink
        maximum, total = raised, total * shrink + (sink - raised).exp_()
    total.masked_fill_(maximum == LOWEST if scoring.zero_blind_rows else total == 0, math.inf)
    return Attended(out.div_(total), maximum, total.clamp_max_(HIGHEST))


def differentiate(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    scoring: Scoring,
    forward: Attended,
    grad: torch.Tensor,
    bias_grad: torch.Tensor | None = None,
    round_slopes: Rounding | None = None,
) -> Gradients:
    """The gradients of `attend`, adding that of the bias to `bias_grad`.

    The weights come from the maximum and sum in `forward`, which ring attention takes over more keys than these.
    `round_slopes` is to the gradient of the scores what `Scoring.round_weights` is to the weights.
    """
    require_matching(query, key, value)
    query_grad, key_grad, value_grad = (grad.new_zeros(x.shape, dtype=torch.float32) for x in (query, key, value))
    inverse = forward.total.reciprocal().masked_fill_((forward.total == 0) | (forward.total >= HIGHEST), 0)
    mean_slope = (grad.float() * forward.out).sum(3, keepdim=True)
    weight_space, slope_space = query_grad.new_empty(0), query_grad.new_empty(0)
    for group, band in _tiles(query, key, value, scoring):
        tile, rows, heads = group.tile(band), (group.batch, group.heads, band.rows), (group.batch, group.key_heads)
        queries, grads = query[rows].float(), grad[rows].float()
        scores = group.scores(queries, band, scoring, weight_space)
        weights = _exp_(scores.sub_(forward.maximum[rows])).mul_(inverse[rows])
        slopes = group.product(grads, group.value[:, band.keys], 1, slope_space)
        applied = weights
        if scoring.dropout:
            factors = scoring.dropout(tile)
            slopes *= factors
            applied = weights * factors
        if scoring.round_weights:
            applied = scoring.round_weights(applied)
        slopes.sub_(mean_slope[rows]).mul_(weights)
        if bias_grad is not None:
            part = tile.of(bias_grad)
            part.add_(slopes.sum_to_size(part.shape), alpha=scoring.bias_scale)
        folded = group.fold(round_slopes(slopes) if round_slopes else slopes)
        value_grad[heads].flatten(0, 1)[:, band.keys].baddbmm_(group.fold(applied).mT, group.fold(grads))
        key_grad[heads].flatten(0, 1)[:, band.keys].baddbmm_(folded.mT, group.fold(queries), alpha=scoring.scale)
        query_grad[rows] = folded.bmm(group.key[:, band.keys]).mul_(scoring.scale).view(queries.shape)

    sink_grad = None
    if scoring.sink is not None:
        sink_weight = (scoring.sink.float().view(1, -1, 1, 1) - forward.maximum).exp_() * inverse
        sink_grad = -(sink_weight * mean_slope).sum((0, 2, 3))
    return Gradients(query_grad, key_grad, value_grad, sink_grad)


def merge(parts: Sequence[Attended]) -> Attended:
    """Attention over all the keys, from attention over disjoint sets of them."""
    maximum = torch.stack([part.maximum for part in parts]).amax(0).clamp(min=LOWEST)
    shares = [part.total * (part.maximum - maximum).exp() for part in parts]
    total = torch.stack(shares).sum(0)
    divisor = total.masked_fill(total == 0, 1)
    out = torch.stack([part.out * (share / divisor) for part, share in zip(parts, shares)]).sum(0)
    return Attended(out, maximum, total.clamp_(max=HIGHEST))


def from_log_sum_exp(out: torch.Tensor, lse: torch.Tensor) -> Attended:
    """A part for `merge`. An infinity of either sign marks a row that saw no key."""
    return Attended(out, lse.float().masked_fill(lse.isinf(), -math.inf), torch.ones_like(lse, dtype=torch.float32))
