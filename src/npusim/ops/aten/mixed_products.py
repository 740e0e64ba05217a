"""Matrix products of mixed float dtypes, which the CPU refuses and the chip promotes.

See hicann/ops-nn:matmul/common/op_host/op_api/matmul_util.cpp. The result has the dtype of the first argument, which is
the bias where there is one: op-plugin:op_plugin/ops/opapi/AddmmKernelNpuOpApi.cpp.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from npusim.device.calls import find_overload
from npusim.numerics.dtypes import FLOATS

MIXED_PRODUCTS = tuple(
    f"aten::{name}{form}"
    for name in ("mm", "bmm", "addmm", "baddbmm", "addbmm", "addmv")
    for form in ("", ".out", "_")
    if form != "_" or "add" in name
)


def promoted_product(name: str, *tensors: Tensor, out: Tensor | None = None, **factors: Any) -> Tensor:
    dtypes = {tensor.dtype for tensor in tensors}
    if len(dtypes) == 1 or not dtypes.issubset(FLOATS):
        return find_overload(name)(*tensors, **factors, **({} if out is None else {"out": out}))  # for the CPU's error
    wide = [tensor.float() for tensor in tensors]
    if name.endswith("_"):
        return tensors[0].copy_(find_overload(name)(*wide, **factors))
    result = find_overload(name.removesuffix(".out"))(*wide, **factors)
    if out is not None:
        return out.resize_(result.shape).copy_(result)
    return result.to(functools.reduce(torch.promote_types, dtypes) if name == "aten::addmv" else tensors[0].dtype)
