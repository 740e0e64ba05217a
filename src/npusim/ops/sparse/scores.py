"""The lightning indexer's score of a key, `sum over heads of weight * relu(query . key)`, and its gradient."""

import torch
from torch import Tensor

from npusim.ops.caches.pages import read_slots
from npusim.ops.limits import limit
from npusim.ops.sparse.batches import Batch
from npusim.ops.sparse.chosen import like

_INDEXER = "npu_lightning_indexer"
_SAME_DTYPE = limit(
    f"{_INDEXER}.same_dtype",
    "needs one dtype for `query`, `key` and, unless they are float32, `weights`",
    "Cast them to one dtype.",
    proof="sample(npu_lightning_indexer, key=<<bf16|f16>>(2, 5, 1, 128))",
)


def weigh(query: Tensor, key: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """The [queries, keys] scores of float32 operands, and the [queries, heads, keys] terms that they weigh."""
    terms = (query @ key[:, 0].T).relu_()
    return (weights[:, None] @ terms)[:, 0], terms


class Scorer:
    """The operands of an indexer, by token."""

    def __init__(self, batch: Batch, weights: Tensor) -> None:
        self.operands = batch.query, batch.key, weights
        self.query = batch.query.flatten(0, -3)
        self.key = batch.by_key(batch.names.split()[1], batch.key, 1, self.query.shape[2])
        self.weights = batch.by_query("weights", weights, batch.heads)

    def check_dtypes(self) -> None:
        query, key, weights = (operand.dtype for operand in self.operands)
        _SAME_DTYPE.check(query == key and weights in (query, torch.float32), f"{query}, {key} and {weights}")

    def score(self, rows: slice, slots: Tensor) -> tuple[Tensor, Tensor]:
        return weigh(self.query[rows].float(), read_slots(self.key, slots).float(), self.weights[rows].float())


class ScoreGradients:
    """The gradients of a scorer's operands, gathered a strip at a time."""

    def __init__(self, scorer: Scorer) -> None:
        self._scorer = scorer
        operands = scorer.query, scorer.key.flatten(0, 2), scorer.weights
        self._query, self._key, self._weights = (part.new_zeros(part.shape, dtype=torch.float32) for part in operands)

    def add(self, rows: slice, slots: Tensor, terms: Tensor, slopes: Tensor) -> None:
        """`slopes` is the gradient of the scores that `Scorer.score` gave along with `terms`, which are used up."""
        scorer = self._scorer
        self._weights[rows] = (terms @ slopes[..., None])[..., 0]
        inner = terms.sign_().mul_(slopes[:, None]).mul_(scorer.weights[rows][..., None])
        inner.copy_(inner.to(scorer.query.dtype))  # the matrix unit takes half precision, so this can overflow
        self._query[rows] = inner @ read_slots(scorer.key, slots)[:, 0].float()
        self._key.index_add_(0, slots, inner.flatten(0, 1).T @ scorer.query[rows].flatten(0, 1).float())

    def rounded(self) -> tuple[Tensor, ...]:
        return tuple(map(like, self._scorer.operands, (self._query, self._key, self._weights)))
