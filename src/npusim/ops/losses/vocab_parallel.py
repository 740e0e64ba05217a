"""Cross entropy when each card holds a part of the vocabulary. The caller all-reduces between the steps."""

import torch
from torch import Tensor

from npusim.numerics.bits import pack_bits, unpack_bits
from npusim.numerics.dtypes import FLOATS, HALVES, INDICES
from npusim.numerics.preconditions import given, require_range, require_within
from npusim.ops.limits import check_same_dtype, limit, same_dtype, warn_unread
from npusim.ops.matmul.experts import float_product
from npusim.ops.registry import operator
from npusim.target.errors import require

_FLOAT32 = (torch.float32,)
_BACKWARD = "npu_fused_linear_cross_entropy_loss_with_max_sum_backward"
_DTYPES = same_dtype("npu_fused_linear_online_max_sum", "input", "weight")
_DEPTH = limit(
    "npu_fused_linear_online_max_sum.hidden_size",
    "takes a hidden size up to 65534",
    "Use torch.matmul.",
    proof="""
        sample(npu_fused_linear_online_max_sum, input=f16(5, <<65535|65534>>), weight=f16(6, <<65535|65534>>))
    """,
)
_VOCABULARY = limit(
    f"{_BACKWARD}.vocabulary",
    "needs at least 128 rows in `weight`",
    "Pad the vocabulary.",
    proof="sample(npu_fused_linear_cross_entropy_loss_with_max_sum_backward[1], weight=f16(<<96|128>>, 8))",
)


def _softmax(logits: Tensor, logits_max: Tensor, sum_exp_logits: Tensor) -> Tensor:
    return (logits.float() - logits_max[:, None]).exp_().div_(sum_exp_logits[:, None])


@operator(
    """npu::npu_fused_linear_online_max_sum(Tensor input, Tensor weight, Tensor target, int vocab_start_index,
    int vocab_end_index, bool return_logits=False) -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)""",
    shapes="input[N,H] weight[_+,H] target[N]",
    dtypes={"input": HALVES, "target": INDICES},
)
def npu_fused_linear_online_max_sum(
    input: Tensor, weight: Tensor, target: Tensor, vocab_start_index: int, vocab_end_index: int, return_logits: bool
) -> tuple[Tensor | None, ...]:
    """This card's logits, reduced to each row's maximum, sum of exponentials and shifted logit of the target."""
    check_same_dtype(_DTYPES, input, weight)
    _DEPTH.check(input.shape[1] <= 65534, f"{input.shape[1]} in input")
    require_range("vocab_start_index", vocab_start_index, 0)
    require_range("vocab_end_index", vocab_end_index, vocab_start_index, vocab_start_index + weight.shape[0])
    logits = float_product(input, weight.T).to(input.dtype)
    largest = logits.amax(1).float()
    shifted = logits - largest[:, None]
    # The end is excluded, as in Megatron: CANN's kernel compares with >=, although its page says >.
    elsewhere = (target < vocab_start_index) | (target >= vocab_end_index)
    local = (target - vocab_start_index).masked_fill(elsewhere, 0)
    predicted = shifted.gather(1, local.long()[:, None])[:, 0].masked_fill(elsewhere, 0)
    mask = pack_bits(torch.cat([elsewhere, elsewhere.new_ones(-target.shape[0] % 8)]))
    return largest, shifted.exp_().sum(1), predicted, mask, local, logits if return_logits else None


@operator(
    """npu::npu_fused_cross_entropy_loss_with_max_sum(Tensor logits_max, Tensor sum_exp_logits, Tensor predicted_logits,
    *, float? label_smoothing=0.0, Tensor? input=None, Tensor? weight=None, Tensor? vocab_parallel_logits=None)
    -> (Tensor, Tensor)""",
    shapes="logits_max[N] sum_exp_logits[N] predicted_logits[N] vocab_parallel_logits[N,_]",
    dtypes={
        **dict.fromkeys(("logits_max", "sum_exp_logits", "predicted_logits"), _FLOAT32),
        "vocab_parallel_logits": FLOATS,
    },
)
def npu_fused_cross_entropy_loss_with_max_sum(
    logits_max: Tensor, sum_exp_logits: Tensor, predicted_logits: Tensor, vocab_parallel_logits: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    """The loss from the reduced statistics, and this card's part of the softmax if it is given the logits."""
    softmax = None if vocab_parallel_logits is None else _softmax(vocab_parallel_logits, logits_max, sum_exp_logits)
    return sum_exp_logits.log() - predicted_logits, softmax


@operator(
    """npu::npu_fused_linear_cross_entropy_loss_with_max_sum_backward(Tensor grad, Tensor input, Tensor weight,
    Tensor target_mask, Tensor masked_target, float label_smoothing=0.0, Tensor? logits_max=None,
    Tensor? sum_exp_logits=None, Tensor? softmax=None) -> (Tensor, Tensor)""",
    shapes="input[N,H] weight[V,H] grad[N] masked_target[N] logits_max[N] sum_exp_logits[N] softmax[N,V]",
    dtypes={"grad": _FLOAT32, "input": HALVES, "masked_target": INDICES, "softmax": _FLOAT32},
)
def npu_fused_linear_cross_entropy_loss_with_max_sum_backward(
    grad: Tensor,
    input: Tensor,
    weight: Tensor,
    target_mask: Tensor,
    masked_target: Tensor,
    logits_max: Tensor | None,
    sum_exp_logits: Tensor | None,
    softmax: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """The gradients of `input` and of this card's `weight`, from `softmax` or, without it, from its statistics."""
    check_same_dtype(_DTYPES, input, weight)
    rows, classes = input.shape[0], weight.shape[0]
    _VOCABULARY.check(classes >= 128, classes)
    require(
        target_mask.dtype == torch.uint8 and target_mask.dim() == 1 and target_mask.shape[0] * 8 >= rows,
        f"target_mask must hold {rows} bits as uint8, but is {target_mask.dtype} of shape {list(target_mask.shape)}",
    )
    require_within("masked_target", masked_target, 0, classes)
    if softmax is None:
        largest = given("logits_max", logits_max, "without softmax")
        total = given("sum_exp_logits", sum_exp_logits, "without softmax")
        softmax = _softmax(float_product(input, weight.T).to(input.dtype), largest, total)
    else:
        warn_unread("when softmax is given", logits_max=logits_max, sum_exp_logits=sum_exp_logits)
    elsewhere = unpack_bits(target_mask, rows)[:, None]
    slopes = softmax.float().scatter_add(1, masked_target.long()[:, None], elsewhere.float() - 1).mul_(grad[:, None])
    return float_product(slopes, weight).to(input.dtype), float_product(slopes.T, input).to(input.dtype)
