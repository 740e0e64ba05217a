"""Grouped products for `--moe-grouped-gemm`, and the products that add a weight's gradient to its float32 total."""

from typing import Any

import torch
from torch import Tensor

from npusim.integration.adapters import host_function

Gradients = tuple[list[Tensor], list[Tensor], list[Tensor]]  # of the inputs, the weights and the biases

_ROWS, _SUMMED_AXIS = 0, 2  # what the groups divide


def _in_both_modules(name: str) -> Any:
    return host_function(f"grouped_matmul::{name}", f"grouped_matmul_v2::{name}")


@_in_both_modules("npu_gmm")
def gmm(
    x: list[Tensor],
    weight: list[Tensor],
    bias: list[Tensor],
    group_list: Tensor | list[int] | None,
    group_type: int | None,
    group_list_type: int | None,
) -> list[Tensor]:
    if group_list is not None and not isinstance(group_list, Tensor):  # `torch_npu` has no `group_type` for a list
        group_list, group_list_type = torch.tensor(group_list, device=x[0].device), 0
    return torch.ops.npu.npu_grouped_matmul(
        x,
        weight,
        bias=bias or None,
        group_list=group_list,
        split_item=3,
        group_type=-1 if group_type is None else group_type,
        group_list_type=group_list_type,
    )


@_in_both_modules("npu_gmm_backward_fusion")
def gmm_input_gradient(
    grad: list[Tensor], weight: list[Tensor], group_list: Tensor | list[int], group_list_type: int | None
) -> Gradients:
    return gmm(grad, [each.mT for each in weight], [], group_list, _ROWS, group_list_type), [], []


@_in_both_modules("npu_gmm_backward")
def gmm_gradients(
    grad: list[Tensor],
    x: list[Tensor],
    weight: list[Tensor],
    group_list: Tensor | list[int],
    group_list_type: int | None,
) -> Gradients:
    """With groups in a tensor, the gradient of a transposed weight is laid out as that weight is."""
    dx = gmm_input_gradient(grad, weight, group_list, group_list_type)[0]
    grouping: tuple[list[Tensor], Any, int, int | None] = ([], group_list, _SUMMED_AXIS, group_list_type)
    if isinstance(group_list, Tensor) and weight[0].stride()[-2:] == (1, weight[0].shape[-2]):
        dw = gmm([grad[0].contiguous().T], x, *grouping)[0].mT
    else:
        dw = gmm([x[0].T], grad, *grouping)[0]
    return dx, [dw.reshape(weight[0].shape)], []


@host_function("npu_groupmatmul_add_fp32::npu_groupmatmul_add_fp32")
def grouped_matmul_add(x: Tensor, weight: Tensor, group_list: Tensor, grad: Tensor) -> None:
    torch.ops.npu.npu_grouped_matmul_add_(grad, x, weight, group_list)


@host_function("npu_matmul_add_fp32::npu_matmul_add_fp32")
def matmul_add(x: Tensor, weight: Tensor, C: Tensor) -> None:
    torch.ops.atb._npu_matmul_add_fp32(x, weight, C)
