"""Low-rank adapters for a batch in which each row has its own."""

import torch
from torch import Tensor

from npusim.numerics.preconditions import require_rank, require_shape, require_within
from npusim.ops.bodies import like_self, returning_copy
from npusim.ops.limits import DOCSTRINGS
from npusim.ops.matmul.experts import float_product
from npusim.ops.registry import operator
from npusim.target.errors import require

_OPTIONS = {
    "dtypes": {**dict.fromkeys(("self", "x", "weight_a", "weight_b"), (torch.float16,)), "indices": (torch.int32,)},
    "source": DOCSTRINGS,
}


@operator(
    """npu::npu_batch_gather_matmul_(Tensor(a!) self, Tensor x, Tensor weight_b, Tensor indices, Tensor? weight_a=None,
    int layer_idx=0, float scale=1e-3, int y_offset=0, int y_slice_size=-1) -> Tensor(a!)""",
    shape=like_self,
    **_OPTIONS,
)
def npu_batch_gather_matmul_(
    self: Tensor,
    x: Tensor,
    weight_b: Tensor,
    indices: Tensor,
    weight_a: Tensor | None,
    layer_idx: int,
    scale: float,
    y_offset: int,
    y_slice_size: int,
) -> Tensor:
    """Adds `x @ A.T @ B.T * scale` to some columns of `self`, with the adapter that `indices` names for each row."""
    require_rank("self", self, 2)
    require_shape("x", x, self.shape[0], None)
    require_shape("indices", indices, self.shape[0])
    width = self.shape[1] if y_slice_size == -1 else y_slice_size
    require(0 <= y_offset <= self.shape[1] - width, f"{width} columns from y_offset {y_offset} do not fit in self")
    require_shape("weight_b", weight_b, None, None, width, x.shape[1] if weight_a is None else None)
    adapters, layers, _, rank = weight_b.shape
    if weight_a is not None:
        require_shape("weight_a", weight_a, adapters, layers, rank, x.shape[1])
    require(0 <= layer_idx < layers, f"layer_idx must lie in [0, {layers}), but is {layer_idx}")
    require_within("indices", indices, 0, adapters)
    columns = self.narrow(1, y_offset, width)
    for adapter in indices.unique().tolist():
        rows = indices == adapter
        narrow = x[rows] if weight_a is None else float_product(x[rows], weight_a[adapter, layer_idx].T).to(x.dtype)
        columns[rows] = (columns[rows] + float_product(narrow, weight_b[adapter, layer_idx].T) * scale).to(self.dtype)
    return self


operator(
    """npu::npu_batch_gather_matmul(Tensor self, Tensor x, Tensor weight_b, Tensor indices, Tensor? weight_a=None,
    int layer_idx=0, float scale=1e-3, int y_offset=0, int y_slice_size=-1) -> Tensor""",
    shape=lambda self: self.clone(),
    writes=("self",),
    **_OPTIONS,
)(returning_copy(npu_batch_gather_matmul_))
