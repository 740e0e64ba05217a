"""What many wrappers ask of their arguments: the dtype of `out=`, and that a scalar tensor is on the card."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from npusim.device.calls import Arguments
from npusim.ops.aten.wrappers.declaration import breaks
from npusim.ops.aten.wrappers.names import scalar_type
from npusim.rules.rule import Rule
from npusim.target import machine
from npusim.target.chips import Family
from npusim.target.errors import Code

OUT_DTYPE = Rule(
    "out-dtype",
    "many operators refuse an `out=` tensor of another dtype than their result's, where the CPU casts",
    "Leave out out=, and copy the result into the tensor.",
    "pytorch:torch_npu/csrc/framework/utils/OpPreparation.cpp",
    code=(Code.TYPE, "OPS"),
    proof="torch.addcmul(f16(4), f16(4), f16(4), out=<<f32|f16>>(4))",
)
HOST_SCALAR = Rule(
    "cpu-scalar",
    "some operators refuse a CPU tensor with no dimensions, which CUDA takes as a number",
    "Pass a Python number, or move the tensor to the device.",
    "op-plugin:op_plugin/utils/op_api_common.h",
    code=(Code.TYPE, "OPS"),
    proof="torch.addcmul(f32(4), f32(4), torch.tensor(2.0)<<|.npu()>>)",
)


def _promoted(*operands: Tensor) -> torch.dtype:
    """Tensors with dimensions outrank those without."""
    ranked = [[each.dtype for each in operands if bool(each.dim()) == has_dims] for has_dims in (True, False)]
    widest = [functools.reduce(torch.promote_types, dtypes) for dtypes in ranked if dtypes]
    return torch.result_type(
        torch.empty(1, dtype=widest[0], device="meta"), operands[0].new_empty((), dtype=widest[-1])
    )


_LIKE_SELF = """
    adaptive_avg_pool2d.out avg_pool2d.out avg_pool3d.out addbmm.out baddbmm.out bmm.out mm.out matmul.out
    bitwise_not.out ceil.out frac.out neg.out round.out round.decimals_out sgn.out sign.out trunc.out nan_to_num.out
    hardsigmoid.out hardswish.out hardtanh.out leaky_relu.out log_sigmoid.out mish.out silu.out softplus.out
    gather.out index_copy.out index_select.out masked_select.out take.out tril.out triu.out histc.out
    scatter.src_out scatter.value_out linalg_cross.out linalg_cholesky.out std.correction_out var.correction_out
"""
_OUT_DTYPES: dict[str, Callable[[Arguments], torch.dtype]] = {
    _LIKE_SELF: lambda given: given["self"].dtype,
    "addcdiv.out addcmul.out": lambda given: _promoted(given["self"], given["tensor1"], given["tensor2"]),
    "pow.Tensor_Scalar_out": lambda given: torch.result_type(given["self"], given["exponent"]),
    "stack.out": lambda given: given["tensors"][0].dtype,
    "linalg_vector_norm.out": lambda given: given["dtype"] or given["self"].dtype,
}


def _wrong_out(expected: Callable[[Arguments], torch.dtype], arguments: Arguments) -> str | None:
    wanted, found = expected(arguments), arguments["out"].dtype
    if wanted == found or not torch.can_cast(wanted, found):  # the CPU refuses that too
        return None
    return f"expected dtype {scalar_type(wanted)} but got dtype {scalar_type(found)}"


for _operators, _expected in _OUT_DTYPES.items():
    breaks(OUT_DTYPE, _operators, functools.partial(_wrong_out, _expected), mixed_dtypes=True)

# The arguments that a wrapper hands to its kernel as they are. Operators with torch's own device check are not listed.
_NO_HOST_SCALARS = {
    "self tensor1 tensor2": "addcdiv addcdiv.out addcdiv_ addcmul addcmul.out addcmul_",
    "self other": """
        logical_or.out logical_xor logical_xor.out min.out xlogy.Tensor xlogy.OutTensor xlogy_.Tensor __lshift__.Tensor
        __rshift__.Tensor __ilshift__.Tensor __irshift__.Tensor bitwise_left_shift.Tensor_out
        bitwise_right_shift.Tensor_out bitwise_left_shift.Tensor bitwise_right_shift.Tensor
    """,
    "self": "logical_and logical_and.out logical_or",
    "other": "bitwise_xor_.Tensor",
    "self end": "lerp.Scalar lerp.Scalar_out lerp_.Scalar lerp.Tensor lerp.Tensor_out lerp_.Tensor",
    "self target": """
        mse_loss mse_loss.out smooth_l1_loss smooth_l1_loss.out binary_cross_entropy binary_cross_entropy_with_logits
    """,
    "mask": "masked_fill_.Scalar masked_fill_.Tensor",
    "self min": "clamp_min.Tensor_out",
    "self max": "clamp_max.Tensor_out",
    "self min max": "clamp.Tensor_out",
}
_NOR_BEFORE_950 = {"other": "eq_.Tensor fmod.Tensor fmod.Tensor_out fmod_.Tensor", "self other": "ge.Tensor_out"}
_NOT_ON_CARD = (
    "Expected all tensors to be on the same device. Expected NPU tensor, please check whether the input tensor device "
    "is correct."
)


def _scalar_value(arguments: Arguments) -> str | None:
    """One value under one mask becomes a `masked_fill_`, which takes it."""
    indices = [index for index in arguments["indices"] if index is not None]
    is_fill = len(indices) == 1 and indices[0].dtype in (torch.bool, torch.uint8) and not arguments["accumulate"]
    return None if is_fill or not arguments["self"].numel() else _NOT_ON_CARD


for _names, _operators in _NO_HOST_SCALARS.items():
    breaks(HOST_SCALAR, _operators, lambda: _NOT_ON_CARD, host_scalars=tuple(_names.split()))
for _names, _operators in _NOR_BEFORE_950.items():
    breaks(
        HOST_SCALAR,
        _operators,
        lambda: machine.chip().family != Family.A5 and _NOT_ON_CARD,
        host_scalars=tuple(_names.split()),
    )
breaks(HOST_SCALAR, "index_put index_put_ _index_put_impl_", _scalar_value, host_scalars=("values",))
