"""Low-rank adapters for a batch in which each row has its own."""

import torch
from torch import Tensor

from npusim.numerics.preconditions import has_values, require_range, require_shape, require_within
from npusim.ops.bodies import returning_copy
from npusim.ops.limits import DOCSTRINGS
from npusim.ops.matmul.experts import float_product
from npusim.ops.registry import operator

_OPTIONS = {
    "dtypes": {**dict.fromkeys(("self", "x", "weight_a", "weight_b"), (torch.float16,)), "indices": (torch.int32,)},
    "shapes": "self[M,_] x[M,K] indices[M] weight_b[A,L,_,R] weight_a[A,L,R,K]",
    "source": DOCSTRINGS,
    "limits": "A row whose index is -1, as in upstream's example, is left as it is.",
}


@operator(
    """npu::npu_batch_gather_matmul_(Tensor(a!) self, Tensor x, Tensor weight_b, Tensor indices, Tensor? weight_a=None,
    int layer_idx=0, float scale=1e-3, int y_offset=0, int y_slice_size=-1) -> Tensor(a!)""",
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
    width = self.shape[1] if y_slice_size == -1 else y_slice_size
    require_range("y_slice_size", width, 0, self.shape[1])
    require_range("y_offset", y_offset, 0, self.shape[1] - width)
    require_shape("weight_b", weight_b, None, None, width, x.shape[1] if weight_a is None else None)
    require_range("layer_idx", layer_idx, 0, weight_b.shape[1] - 1)
    require_within("indices", indices, -1, weight_b.shape[0])
    if not has_values(self):
        return self
    columns = self.narrow(1, y_offset, width)
    for adapter in indices[indices >= 0].unique().tolist():
        rows = indices == adapter
        narrow = x[rows] if weight_a is None else float_product(x[rows], weight_a[adapter, layer_idx].T).to(x.dtype)
        columns[rows] = (columns[rows] + float_product(narrow, weight_b[adapter, layer_idx].T) * scale).to(self.dtype)
    return self


operator(
    """npu::npu_batch_gather_matmul(Tensor self, Tensor x, Tensor weight_b, Tensor indices, Tensor? weight_a=None,
    int layer_idx=0, float scale=1e-3, int y_offset=0, int y_slice_size=-1) -> Tensor""",
    writes=("self",),
    **_OPTIONS,
)(returning_copy(npu_batch_gather_matmul_))
