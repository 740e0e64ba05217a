"""RMS normalisation followed by quantisation."""

import torch
from torch import Tensor

from npusim.numerics.dtypes import FLOATS, HALVES
from npusim.numerics.preconditions import require_absent, require_choice
from npusim.numerics.quant.microscaling import MX_FORMATS, mx_quantize
from npusim.numerics.quant.number_formats import BYTE_FORMATS, HIFLOAT8, INT4, INT8, NumberFormat
from npusim.numerics.quant.quantiser import quantize, quantize_dynamic
from npusim.ops.limits import check_same_dtype, limit, same_dtype
from npusim.ops.norms.rms import npu_rms_norm_backward, rms_normalise
from npusim.ops.quant.arguments import plus, times, vector
from npusim.ops.quant.chip_formats import number_format
from npusim.ops.quant.finishing import finished_on_device, statistic_if_training
from npusim.ops.registry import operator
from npusim.target.chips import BEFORE_950, FROM_A2
from npusim.target.errors import require

_ADD_DTYPES = same_dtype("npu_add_rms_norm_quant", "x1", "x2", "gamma", chips=BEFORE_950)
_ADD_DYNAMIC_DTYPES = same_dtype("npu_add_rms_norm_dynamic_quant", "x1", "x2", "gamma", chips=BEFORE_950)
_PLAIN_DTYPES = same_dtype("npu_rms_norm_quant", "x", "gamma", "beta")
_INTEGER_OFFSET = limit(
    "npu_rms_norm_quant.offset_dtype",
    "needs an int8 `offset` before the 950",
    "Cast offset to int8.",
    BEFORE_950,
    proof="sample(npu_rms_norm_quant, offset=<<i32|i8>>(1))",
)
_BOTH_TRAIN = limit(
    "npu_add_rms_norm_dynamic_mx_quant.requires_grad",
    "needs the `requires_grad` of `x1` and `x2` to be consistent",
    "Detach both, or neither.",
    source="op-plugin:op_plugin/ops/opapi/AddRmsNormDynamicMxQuantKernelNpuOpApi.cpp",
    proof="torch_npu.npu_add_rms_norm_dynamic_mx_quant(f16(3, 64)<<.requires_grad_()|>>, f16(3, 64), f16(64))",
)
_AXIS = limit(
    "npu_add_rms_norm_quant.axis",
    "takes only `axis=-1`",
    "Leave axis out.",
    source="op-plugin:op_plugin/ops/opapi/AddRmsNormQuantKernelOpApi.cpp",
    proof="sample(npu_add_rms_norm_quant, axis=<<1|-1>>)",
)


def _trimmed(gamma: Tensor) -> Tensor:
    """These operators also take a `[n]` weight as `[1, n]`."""
    return gamma[0] if gamma.dim() == 2 and gamma.shape[0] == 1 else gamma


def _like(gamma: Tensor, name: str, tensor: Tensor | None) -> Tensor | None:
    """A factor with one value, or one for each of gamma's."""
    flat = vector(name, tensor, gamma.numel())
    return flat if flat is None or flat.numel() == 1 else flat.reshape(_trimmed(gamma).shape)


def _normalise(x: Tensor, gamma: Tensor, beta: Tensor | None, epsilon: float) -> tuple[Tensor, Tensor]:
    values, rstd = rms_normalise(x, _trimmed(gamma), epsilon)
    return plus(values, _like(gamma, "beta", beta)), rstd


def _normalise_precisely(x: Tensor, gamma: Tensor, beta: Tensor | None, epsilon: float) -> tuple[Tensor, Tensor]:
    """The 950 refines its reciprocal square root, which float32's `rsqrt` can miss by a unit in the last place."""
    values, rstd = _normalise(x.double(), gamma, beta, epsilon)
    return values.float(), rstd.float()


def _quantize(values: Tensor, gamma: Tensor, kind: NumberFormat, divide: bool, **factors: Tensor | None) -> Tensor:
    """`factors` are the scale and then the offset, under the names that the schema gives them."""
    scale, offset = (_like(gamma, *factor) for factor in factors.items())
    return quantize(values, scale, offset, kind, divide=divide)


@operator(
    """npu::npu_rms_norm_quant(Tensor x, Tensor gamma, Tensor beta, Tensor scale, Tensor offset, float epsilon=1e-06,
    *, int? dst_dtype=None) -> Tensor""",
    dtypes={"x": FLOATS, "scale": FLOATS},
)
def npu_rms_norm_quant(
    x: Tensor, gamma: Tensor, beta: Tensor, scale: Tensor, offset: Tensor, epsilon: float, dst_dtype: int | None
) -> Tensor:
    """RMS normalisation plus `beta`, divided by `scale`, shifted by `offset` and rounded.

    CANN's page says that the kernel divides; op-plugin's page shows a product.
    """
    kind = number_format(dst_dtype, (*BYTE_FORMATS, INT4), "dst_dtype")
    check_same_dtype(_PLAIN_DTYPES, x, gamma, beta)
    _INTEGER_OFFSET.check(offset.dtype == torch.int8, offset.dtype)
    return _quantize(_normalise(x, gamma, beta, epsilon)[0], gamma, kind, True, scale=scale, offset=offset)


@operator(
    """atb::_npu_quant_rms_norm(Tensor self, Tensor gamma, Tensor beta, Tensor scale, Tensor offset,
    Tensor(a!) output, float eps=1e-05) -> ()"""
)
def _npu_quant_rms_norm(self: Tensor, gamma: Tensor, beta: Tensor, scale: Tensor, offset: Tensor, eps: float) -> Tensor:
    """RMS normalisation plus `beta`, quantised into `output` as `npu_rms_norm_quant` does to int8."""
    return _quantize(_normalise(self, gamma, beta, eps)[0], gamma, INT8, True, scale=scale, offset=offset)


@finished_on_device(
    statistic_if_training,
    """npu::npu_rms_norm_quant_v2(Tensor x, Tensor gamma, Tensor scale, *, Tensor? offset=None, Tensor? beta=None,
    float epsilon=1e-06, bool div_mode=True, int? dst_dtype=None) -> (Tensor, Tensor)""",
)
def npu_rms_norm_quant_v2(
    x: Tensor,
    gamma: Tensor,
    scale: Tensor,
    offset: Tensor | None,
    beta: Tensor | None,
    epsilon: float,
    div_mode: bool,
    dst_dtype: int | None,
) -> tuple[Tensor, Tensor]:
    """RMS normalisation quantised with a given scale and, when training, the reciprocal root."""
    kind = number_format(dst_dtype, (*BYTE_FORMATS, INT4), "dst_dtype")
    values, rstd = _normalise_precisely(x, gamma, beta, epsilon)
    return _quantize(values, gamma, kind, div_mode, scale=scale, offset=offset), rstd


@operator(
    """npu::npu_add_rms_norm_quant(Tensor x1, Tensor x2, Tensor gamma, Tensor scales1, Tensor? zero_points1,
    Tensor? beta=None, Tensor? scales2=None, Tensor? zero_points2=None, *, int axis=-1, float epsilon=1e-06,
    bool div_mode=True, int? dst_type=None) -> (Tensor, Tensor, Tensor)""",
    dtypes={"x1": FLOATS, "scales1": FLOATS},
    limits="Without `scales2`, `zero_points2` is refused and the second result is zero; the chip leaves it unwritten.",
    shapes="x1[*S] x2[*S]",
)
def npu_add_rms_norm_quant(
    x1: Tensor,
    x2: Tensor,
    gamma: Tensor,
    scales1: Tensor,
    zero_points1: Tensor | None,
    beta: Tensor | None,
    scales2: Tensor | None,
    zero_points2: Tensor | None,
    axis: int,
    epsilon: float,
    div_mode: bool,
    dst_type: int | None,
) -> tuple[Tensor, Tensor, Tensor]:
    """RMS normalisation of `x1 + x2`, quantised with one or two given scales, and the sum."""
    _AXIS.check(axis == -1, axis)
    require_choice("axis", axis, -1, x1.dim() - 1)
    kind = number_format(dst_type, BYTE_FORMATS)
    check_same_dtype(_ADD_DTYPES, x1, x2, gamma)
    total = x1.float() + x2
    values = _normalise(total, gamma, beta, epsilon)[0]
    first = _quantize(values, gamma, kind, div_mode, scales1=scales1, zero_points1=zero_points1)
    if scales2 is None:
        require_absent("without scales2", zero_points2=zero_points2)
        return first, first.new_zeros(first.shape), total.to(x1.dtype)
    second = _quantize(values, gamma, kind, div_mode, scales2=scales2, zero_points2=zero_points2)
    return first, second, total.to(x1.dtype)


@operator(
    """npu::npu_add_rms_norm_dynamic_quant(Tensor x1, Tensor x2, Tensor gamma, *, Tensor? smooth_scale1=None,
    Tensor? smooth_scale2=None, Tensor? beta=None, float epsilon=1e-6, bool[2]? output_mask=None,
    int? y_dtype=None) -> (Tensor, Tensor, Tensor, Tensor, Tensor)""",
    dtypes={"x1": HALVES},
    chips=FROM_A2,
    limits="Results that are switched off are zero scalars; the chip leaves them unwritten.",
    shapes="x1[*S,T,H+] x2[*S,T,H]",
)
def npu_add_rms_norm_dynamic_quant(
    x1: Tensor,
    x2: Tensor,
    gamma: Tensor,
    smooth_scale1: Tensor | None,
    smooth_scale2: Tensor | None,
    beta: Tensor | None,
    epsilon: float,
    output_mask: list[bool] | None,
    y_dtype: int | None,
) -> tuple[Tensor, ...]:
    """RMS normalisation of `x1 + x2`, smoothed and quantised by token once or twice, the sum, and the scales."""
    kind = number_format(y_dtype, (*BYTE_FORMATS, INT4), "y_dtype")
    check_same_dtype(_ADD_DYNAMIC_DTYPES, x1, x2, gamma)
    wanted = output_mask or [True, smooth_scale1 is not None and smooth_scale2 is not None]
    require(len(wanted) == 2 and any(wanted), f"output_mask must ask for at least one of y1 and y2, but is {wanted}")
    total = x1.float() + x2
    values = _normalise(total, gamma, beta, epsilon)[0]

    def branch(number: int, smooth: Tensor | None) -> tuple[Tensor, Tensor]:
        name = f"smooth_scale{number}"
        if wanted[number - 1]:
            return quantize_dynamic(times(values, vector(name, smooth, x1.shape[-1])), kind)
        require(smooth is None, f"{name} is given, but y{number} is not computed; set output_mask to ask for it")
        return total.new_zeros((), dtype=kind.storage), total.new_zeros(())

    (y1, scale1), (y2, scale2) = branch(1, smooth_scale1), branch(2, smooth_scale2)
    return y1, y2, total.to(x1.dtype), scale1, scale2


@finished_on_device(
    statistic_if_training,
    """npu::npu_rms_norm_dynamic_mx_quant(Tensor x, Tensor gamma, *, Tensor? beta=None, float epsilon=1e-06,
    int scale_alg=0, str round_mode="rint", int dst_type=296) -> (Tensor, Tensor, Tensor)""",
)
def npu_rms_norm_dynamic_mx_quant(
    x: Tensor, gamma: Tensor, beta: Tensor | None, epsilon: float, scale_alg: int, round_mode: str, dst_type: int
) -> tuple[Tensor, ...]:
    """RMS normalisation as MX codes and scales and, when training, the reciprocal root."""
    kind = number_format(dst_type, MX_FORMATS)
    values, rstd = _normalise_precisely(x, gamma, beta, epsilon)
    return *mx_quantize(values.to(x.dtype), kind, rounding=round_mode, scale_alg=scale_alg), rstd


def _statistic_of_sum(results: tuple[Tensor, ...], x1: Tensor, x2: Tensor, *_: object) -> tuple[Tensor, ...]:
    _BOTH_TRAIN.check(x1.requires_grad == x2.requires_grad, f"{x1.requires_grad} and {x2.requires_grad}")
    return statistic_if_training(results, x1)


@finished_on_device(
    _statistic_of_sum,
    """npu::npu_add_rms_norm_dynamic_mx_quant(Tensor x1, Tensor x2, Tensor gamma, *, Tensor? beta=None,
    float epsilon=1e-06, int scale_alg=0, str round_mode="rint", int dst_type=296)
    -> (Tensor, Tensor, Tensor, Tensor)""",
    shapes="x1[*S] x2[*S]",
)
def npu_add_rms_norm_dynamic_mx_quant(
    x1: Tensor,
    x2: Tensor,
    gamma: Tensor,
    beta: Tensor | None,
    epsilon: float,
    scale_alg: int,
    round_mode: str,
    dst_type: int,
) -> tuple[Tensor, ...]:
    """`npu_rms_norm_dynamic_mx_quant` of `x1 + x2`, with the sum as the second result."""
    kind, total = number_format(dst_type, MX_FORMATS), x1.float() + x2
    values, rstd = _normalise_precisely(total, gamma, beta, epsilon)
    codes, scales = mx_quantize(values.to(x1.dtype), kind, rounding=round_mode, scale_alg=scale_alg)
    return codes, total.to(x1.dtype), scales, rstd


@operator(
    """npu::_npu_rms_norm_backward_quant(Tensor dy, Tensor x, Tensor rstd, Tensor gamma, Tensor scale_x, *,
    Tensor? offset_x=None, bool? div_mode=True, str quant_mode="static", int? dst_type=1) -> (Tensor, Tensor)""",
)
def _npu_rms_norm_backward_quant(
    dy: Tensor,
    x: Tensor,
    rstd: Tensor,
    gamma: Tensor,
    scale_x: Tensor,
    offset_x: Tensor | None,
    div_mode: bool | None,
    quant_mode: str,
    dst_type: int | None,
) -> tuple[Tensor, Tensor]:
    """The gradients of RMS normalisation: the input's quantised, and gamma's in float32."""
    require_choice("quant_mode", quant_mode, "static")
    kind = number_format(dst_type, (INT8, HIFLOAT8))
    dx, dgamma = npu_rms_norm_backward(dy, x.float(), gamma, rstd)
    scale, offset = vector("scale_x", scale_x, 1), vector("offset_x", offset_x, 1)
    return quantize(dx, scale, offset, kind, divide=div_mode is not False), dgamma
