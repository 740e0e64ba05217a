"""Sparse COO tensors, as far as the chip has them: making, moving, coalescing, adding, multiplying and `max`."""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from npusim.device.calls import find_overload, library
from npusim.device.core import native
from npusim.target.errors import Code, suffix

# The CPU's kernels for these only arrange the indices and values, wherever those are.
_STRUCTURE = """
    _sparse_coo_tensor_with_dims _sparse_coo_tensor_with_dims_and_tensors empty.memory_format empty_like sparse_dim
    dense_dim _dimI _dimV _nnz is_coalesced _coalesced_ _indices _values indices values clone copy_ zero_
    copy_sparse_to_sparse_ sparse_resize_ sparse_resize_and_clear_ resize_as_sparse_ _to_sparse _to_sparse.sparse_dim
"""
_ARITHMETIC = "_coalesce _to_dense add.Tensor add_.Tensor add.out mul.Tensor mul_.Tensor mul.out"
# Compressed tensors can be held, printed and moved, and no more.
_COMPRESSED = """
    empty.memory_format empty_like _nnz sparse_dim dense_dim values crow_indices col_indices ccol_indices row_indices
    clone copy_ resize_as_sparse_
"""
_fallbacks = torch.library.Library("_", "IMPL")


def _on_host(name: str, *args: Any, **kwargs: Any) -> Tensor:
    device = next(leaf.device for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor) and leaf.is_sparse)
    target = args[0] if "_." in name else kwargs.get("out")
    with torch.no_grad():
        host_args, host_kwargs = tree_map_only(Tensor, Tensor.cpu, (args, kwargs))
        result = find_overload(name)(*host_args, **host_kwargs)
        if target is None:
            return result.to(device)
        return (target if target.is_sparse else target.resize_(result.shape)).copy_(result)


def _refuse(operator: torch._ops.OpOverload, *args: Any, **kwargs: Any) -> None:
    raise NotImplementedError(
        f"The operator '{operator.name()}' is not currently supported on the NPU backend for sparse tensors. "
        "Use .to_dense() or the CPU." + suffix(Code.NOT_SUPPORT, "OPS")
    )


def register() -> None:
    native.borrow_kernels([f"aten::{name}" for name in _STRUCTURE.split()], "SparsePrivateUse1", "SparseCPU")
    for name in _ARITHMETIC.split():
        library("aten").impl(name, functools.partial(_on_host, f"aten::{name}"), "SparsePrivateUse1")
    library("aten").impl("max", lambda tensor: tensor.to_dense().max(), "SparsePrivateUse1")
    _fallbacks.fallback(_refuse, "SparsePrivateUse1")
    _fallbacks.fallback(_refuse, "SparseCsrPrivateUse1")
    native.borrow_kernels([f"aten::{name}" for name in _COMPRESSED.split()], "SparseCsrPrivateUse1", "SparseCsrCPU")
