"""The operations of matrix products and convolutions. A multiplication and its addition are two."""

import math
from collections.abc import Callable, Sequence
from functools import partial

from torch import Tensor

from npusim.device.calls import Arguments, tensors_in

Formula = Callable[[Arguments, Sequence[Tensor]], int]  # of the arguments, and the tensors that come out


def _product(left: str, arguments: Arguments, outputs: Sequence[Tensor], widening: int = 1) -> int:
    """Each element on the left meets each column of the result, however the factors are batched or grouped."""
    lefts = tensors_in(arguments[left])
    results = outputs if len(outputs) == len(lefts) else [outputs[0]] * len(lefts)
    return 2 * widening * sum(factor.numel() * result.shape[-1] for factor, result in zip(lefts, results))


def _with_vector(matrix: str, arguments: Arguments, outputs: Sequence[Tensor]) -> int:
    return 2 * arguments[matrix].numel()


def _by_rows(left: str, arguments: Arguments, outputs: Sequence[Tensor]) -> int:
    """For a product whose left factor first gains rows from other ranks."""
    return 2 * outputs[0].numel() * arguments[left].shape[-1]


def _linear_backward(arguments: Arguments, outputs: Sequence[Tensor]) -> int:
    return 4 * arguments["input"].numel() * len(arguments["weight"])


def _feed_forward(arguments: Arguments, outputs: Sequence[Tensor]) -> int:
    rows = math.prod(arguments["x"].shape[:-1])
    return 2 * rows * sum(math.prod(arguments[name].shape[-2:]) for name in ("weight1", "weight2"))


def _convolve(positions: Tensor, weight: Tensor) -> int:
    return 2 * len(positions) * math.prod(positions.shape[2:]) * weight.numel()


def _convolution(transposed: bool, arguments: Arguments, outputs: Sequence[Tensor]) -> int:
    positions = arguments["input"] if arguments.get("transposed", transposed) else outputs[0]
    return _convolve(positions, arguments["weight"])


def _convolution_backward(transposed: bool, arguments: Arguments, outputs: Sequence[Tensor]) -> int:
    """As much again for each of the two gradients that is wanted."""
    gradient = arguments["grad" if "grad" in arguments else "grad_output"]
    wanted = arguments.get("output_mask") or arguments["grad_input_mask"]
    return _convolution(transposed, arguments, [gradient]) * sum(wanted[:2])


def _batched_backward(arguments: Arguments, outputs: Sequence[Tensor]) -> int:
    return 2 * arguments["grad"].numel() * arguments["mat1"].shape[-1]


_CONVOLUTIONS = {
    partial(_convolution, False): "aten::convolution npu::npu_convolution npu::npu_conv2d npu::npu_conv3d",
    partial(_convolution, True): "npu::npu_conv_transpose2d npu::npu_convolution_transpose",
    partial(_convolution_backward, False): """aten::convolution_backward npu::npu_convolution_backward
        npu::npu_conv2d_backward npu::npu_conv3d_backward npu::slow_conv_dilated2d_backward""",
    partial(_convolution_backward, True): """npu::npu_conv_transpose2d_backward npu::npu_conv_transpose3d_backward
        npu::npu_convolution_transpose_backward npu::slow_conv_transpose2d_backward""",
}
_LEFT_FACTORS = {
    "self": "aten::mm aten::bmm aten::_int_mm aten::_scaled_mm aten::_grouped_mm aten::_scaled_grouped_mm",
    "mat1": "aten::addmm aten::addmm_ aten::_addmm_activation",
    "batch1": "aten::baddbmm aten::baddbmm_ aten::addbmm aten::addbmm_",
    "input": """npu::npu_linear npu::npu_bmmV2 npu::npu_transpose_batchmatmul npu::npu_mm_reduce_scatter_base
        npu::npu_quant_mm_reduce_scatter""",
    "x1": """npu::npu_quant_matmul npu::npu_quant_matmul_gelu npu::npu_quant_matmul_reduce_sum npu::npu_fused_matmul
        npu::npu_add_quant_matmul npu::npu_add_quant_matmul_ npu::npu_add_quant_gmm npu::npu_add_quant_gmm_
        npu::npu_transpose_quant_batchmatmul npu::npu_dual_level_quant_matmul npu::npu_mm_all_reduce_base""",
    "x": """npu::npu_weight_quant_batchmatmul npu::npu_quant_matmul_dequant npu::npu_grouped_matmul
        npu::npu_grouped_matmul_add npu::npu_grouped_matmul_add_ npu::npu_grouped_matmul_finalize_routing
        npu::npu_quant_grouped_matmul_dequant atb::_npu_matmul_add_fp32""",
}
_GATED = ("npu::npu_grouped_matmul_swiglu_quant", "npu::npu_grouped_matmul_swiglu_quant_v2")

# operator: (the argument whose dtype the matrix unit works in, the formula)
FORMULAS: dict[str, tuple[str, Formula]] = {
    **{name: (left, partial(_product, left)) for left, names in _LEFT_FACTORS.items() for name in names.split()},
    **dict.fromkeys(_GATED, ("x", partial(_product, "x", widening=2))),
    "aten::mv": ("self", partial(_with_vector, "self")),
    **dict.fromkeys(("aten::addmv", "aten::addmv_"), ("mat", partial(_with_vector, "mat"))),
    "npu::npu_all_gather_base_mm": ("input", partial(_by_rows, "input")),
    "npu::npu_all_gather_quant_mm": ("input", partial(_by_rows, "input")),
    "npu::npu_alltoallv_gmm": ("gmm_x", partial(_by_rows, "gmm_x")),
    "npu::npu_gmm_alltoallv": ("gmm_x", partial(_product, "gmm_x")),
    "npu::npu_linear_backward": ("input", _linear_backward),
    "npu::npu_ffn": ("x", _feed_forward),
    **{f"npu::npu_bmm_v2_mat{side}_backward": ("grad", _batched_backward) for side in (1, 2)},
    **{name: ("input", formula) for formula, names in _CONVOLUTIONS.items() for name in names.split()},
}
