"""Gating: from each token's logits to its experts and their weights."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from npusim.device.calls import Arguments
from npusim.numerics.dtypes import FLOATS, INDICES
from npusim.numerics.preconditions import (
    given,
    has_values,
    require_absent,
    require_choice,
    require_range,
    require_rank,
    require_shape,
    require_within,
)
from npusim.numerics.shapes import require_shapes
from npusim.numerics.sizes import round_up
from npusim.ops.limits import DOCSTRINGS, check_same_dtype, limit, page, same_dtype, warn_unread
from npusim.ops.registry import Tensors, operator
from npusim.rules.rule import Rule
from npusim.target.chips import A2_A3
from npusim.target.errors import require

_SOFTMAX, _SIGMOID, _ROOT_SOFTPLUS, _PLAIN_SIGMOID = range(4)
_BIAS_DTYPE = same_dtype("npu_moe_gating_top_k", "x", "bias")
_EXPERT_COUNT = limit(
    "npu_moe_gating_top_k.expert_count",
    "takes at most 2048 experts, counting each of several groups as a multiple of 32",
    "Use softmax or sigmoid, and torch.topk.",
    proof="torch_npu.npu_moe_gating_top_k(f16(2, <<2049|2048>>), 2)",
)
_CHOICE_COUNT = limit(
    "npu_moe_gating_top_k_softmax.k",
    "and its second version choose at most 1024 experts",
    "Use torch.topk.",
    proof="torch_npu.npu_moe_gating_top_k_softmax(f16(2, 2048), k=<<1025|1024>>)",
)
_SIGMOID_ONLY = limit(
    "npu_moe_gating_top_k_backward.norm_type",
    "differentiates only `norm_type` 1 (sigmoid) before the 950",
    "Compute the weights with plain PyTorch operators when training.",
    A2_A3,
    DOCSTRINGS,
    proof="sample(npu_moe_gating_top_k_backward, norm_type=<<0|1>>)",
)
_UNSAVED_SCORES = Rule(
    "npu_moe_gating_top_k.out_flag",
    "The gradient of `npu_moe_gating_top_k` reads its third output, which is written only with `out_flag`",
    "Pass out_flag=True when training.",
    page("npu_moe_gating_top_k"),
    severity="warning",
    proof="""
        x = f32(3, 16).requires_grad_()
        torch_npu.npu_moe_gating_top_k(x, 2, norm_type=1, out_flag=<<False|True>>)[0].sum().backward()
    """,
)


def best(scores: Tensor, k: int) -> Tensor:
    """The places of the `k` highest float32 scores in descending order, the lower place first in a tie.

    `topk` breaks ties in no fixed way, and for a few choices out of many, `k` passes of NumPy's argmax beat a sort.
    """
    if not has_values(scores) or scores.numel() <= 1024 or k > 32:
        return scores.argsort(dim=-1, descending=True, stable=True)[..., :k]
    left = scores.clamp(min=torch.finfo(scores.dtype).min).flatten(0, -2).detach().numpy()  # -inf marks the taken
    rows, places = np.arange(len(left)), np.empty((len(left), k), np.int64)
    for rank in range(k):
        places[:, rank] = left.argmax(1)
        left[rows, places[:, rank]] = -np.inf
    return torch.from_numpy(places).view(*scores.shape[:-1], k)


def _in_best_groups(scores: Tensor, **options: int) -> Tensor:
    """Marks the experts of the groups whose highest scores have the largest sum.

    `options`, under the operator's names, are the number of groups, of those kept, and of scores that count in each.
    """
    (name, count), (kept_name, kept), (members_name, members) = options.items()
    experts = scores.shape[1]
    require(count > 0 and experts % count == 0, f"{name} must divide the {experts} experts, but is {count}")
    require_range(kept_name, kept, 1, count)
    require_range(members_name, members, 1, experts // count)
    groups = scores.unflatten(1, (count, experts // count))
    worth = groups.amax(2) if members == 1 else groups.gather(2, best(groups, members)).sum(2)
    chosen = torch.zeros_like(worth, dtype=torch.bool).scatter_(1, best(worth, kept), True)
    return chosen[..., None].expand_as(groups).flatten(1)


def _renormalises(norm_type: int, renorm: int) -> bool:
    require_choice("renorm", renorm, 0, 1)
    return norm_type in (_SIGMOID, _ROOT_SOFTPLUS) or renorm == 1


def _gating_gradient(
    grads: Tensors,
    outputs: Tensors,
    x: Tensor,
    renorm: int,
    norm_type: int,
    out_flag: bool,
    routed_scaling_factor: float,
    eps: float,
) -> Arguments:
    _UNSAVED_SCORES.require(out_flag, "npu_moe_gating_top_k is differentiated, but out_flag is False")
    scores = outputs[2] if out_flag else torch.ops.npu.npu_moe_gating_top_k(x, 1, norm_type=norm_type, out_flag=True)[2]
    options = {"renorm": renorm, "norm_type": norm_type, "routed_scaling_factor": routed_scaling_factor, "eps": eps}
    return {"x": torch.ops.npu.npu_moe_gating_top_k_backward(scores, grads[0], outputs[1], **options)}


@operator(
    """npu::npu_moe_gating_top_k(Tensor x, int k, *, Tensor? bias=None, Tensor? input_ids=None, Tensor? tid2eid=None,
    int k_group=1, int group_count=1, int group_select_mode=0, int renorm=0, int norm_type=0, bool out_flag=False,
    float routed_scaling_factor=1.0, float eps=1e-20) -> (Tensor, Tensor, Tensor)""",
    shapes="x[T,E+] bias[E] input_ids[T] tid2eid[_+,k]",
    gradient=_gating_gradient,
    non_differentiable=(1, 2),
    unsaved=lambda: (0,),
    dtypes={"x": FLOATS, "input_ids": INDICES, "tid2eid": INDICES},
    limits="Without `out_flag` the third output is zero; the chip leaves it unwritten.",
)
def npu_moe_gating_top_k(
    x: Tensor,
    k: int,
    bias: Tensor | None,
    input_ids: Tensor | None,
    tid2eid: Tensor | None,
    k_group: int,
    group_count: int,
    group_select_mode: int,
    renorm: int,
    norm_type: int,
    out_flag: bool,
    routed_scaling_factor: float,
    eps: float,
) -> Tensors:
    """Each token's best experts within its best groups, or those that `tid2eid` lists for it. `bias` only selects."""
    require_choice("norm_type", norm_type, _SOFTMAX, _SIGMOID, _ROOT_SOFTPLUS)
    require_choice("group_select_mode", group_select_mode, 0, 1)
    require((input_ids is None) == (tid2eid is None), "input_ids and tid2eid must be both provided or both omitted")
    require_range("k_group", k_group, 1, group_count)
    count, size = x.shape[1], x.shape[1] // group_count
    require_range("k", k, 1, size * k_group)
    grouped = k_group < group_count
    require(size > group_select_mode or not grouped, "group_select_mode=1 needs groups of two experts or more")
    _EXPERT_COUNT.check((round_up(size, 32) * group_count if grouped and size > 1 else count) <= 2048, count)
    check_same_dtype(_BIAS_DTYPE, x, bias)

    logits = x.float()
    if norm_type == _SOFTMAX:
        scores = logits.softmax(1)
    else:
        scores = logits.sigmoid() if norm_type == _SIGMOID else F.softplus(logits).sqrt()
    if input_ids is not None and tid2eid is not None:
        warn_unread("with tid2eid", bias=bias, k_group=grouped)
        require_within("input_ids", input_ids, 0, tid2eid.shape[0])
        experts = tid2eid[input_ids].long()
        require_within("tid2eid", experts, 0, count)
    else:
        ranked = scores if bias is None else scores + bias
        if grouped:
            kept = _in_best_groups(ranked, group_count=group_count, k_group=k_group, members=group_select_mode + 1)
            ranked = ranked.where(kept, -torch.inf)
        experts = best(ranked, k)
    weights = scores.gather(1, experts)
    if _renormalises(norm_type, renorm):
        weights /= weights.sum(1, keepdim=True) + eps
    return (weights * routed_scaling_factor).to(x.dtype), experts.int(), scores if out_flag else scores.zero_()


@operator(
    """npu::npu_moe_gating_top_k_backward(Tensor x_norm, Tensor grad_y, Tensor expertIdx, *, int renorm=0,
    int norm_type=0, float routed_scaling_factor=1.0, float eps=1e-20) -> Tensor""",
    shapes="x_norm[T,_] grad_y[T,K] expertIdx[T,K]",
    dtypes={"x_norm": (torch.float32,), "grad_y": FLOATS, "expertIdx": (torch.int32,)},
    source=DOCSTRINGS,
)
def npu_moe_gating_top_k_backward(
    x_norm: Tensor,
    grad_y: Tensor,
    expertIdx: Tensor,
    renorm: int,
    norm_type: int,
    routed_scaling_factor: float,
    eps: float,
) -> Tensor:
    """The gradient of the logits, from the saved scores and the chosen experts."""
    require_choice("norm_type", norm_type, _SOFTMAX, _SIGMOID, _PLAIN_SIGMOID)
    _SIGMOID_ONLY.check(norm_type == _SIGMOID, norm_type)
    require_within("expertIdx", expertIdx, 0, x_norm.shape[1])
    scores, experts, grad = x_norm.float(), expertIdx.long(), grad_y.float() * routed_scaling_factor
    if _renormalises(norm_type, renorm):
        chosen = scores.gather(1, experts)
        total = chosen.sum(1, keepdim=True) + eps
        grad = (grad - (grad * chosen / total).sum(1, keepdim=True)) / total
    grad = torch.zeros_like(scores).scatter_add_(1, experts, grad) * scores
    grad = grad - scores * (grad.sum(1, keepdim=True) if norm_type == _SOFTMAX else grad)
    return grad.to(grad_y.dtype)


@operator(
    """npu::npu_moe_gating_top_k_softmax_v2(Tensor x, *, int k=1, Tensor? finished=None, int? renorm=0,
    bool? output_softmax=False) -> (Tensor, Tensor, Tensor)""",
    dtypes={"x": FLOATS, "finished": (torch.bool,)},
    source=DOCSTRINGS,
)
def npu_moe_gating_top_k_softmax_v2(
    x: Tensor, k: int, finished: Tensor | None, renorm: int | None, output_softmax: bool | None
) -> Tensors:
    """The top `k` of a softmax, or with `renorm` the softmax of the top `k`. A finished token goes to no expert."""
    require_rank("x", x, 2, 3)
    require_choice("renorm", renorm or 0, 0, 1)
    count = x.shape[-1]
    require(0 <= k <= count, f"The k should be in [0, {count}], but is {k}")
    _CHOICE_COUNT.check(k <= 1024, k)
    scores = x.float() if renorm else x.softmax(-1, torch.float32)
    experts = best(scores, k)
    weights = scores.gather(-1, experts)
    if finished is not None:
        require_shape("finished", finished, *x.shape[:-1])
        experts = experts.masked_fill(finished[..., None].bool(), count)
    warn_unread("with renorm=1", output_softmax=bool(output_softmax and renorm))
    whole = scores if output_softmax and not renorm else scores.new_empty(0)
    return (weights.softmax(-1) if renorm else weights).to(x.dtype), experts.int(), whole


@operator(
    "npu::npu_moe_gating_top_k_softmax(Tensor x, Tensor? finished=None, int k=1) -> (Tensor, Tensor, Tensor)",
    gradient="error",
    dtypes={"x": FLOATS, "finished": (torch.bool,)},
)
def npu_moe_gating_top_k_softmax(x: Tensor, finished: Tensor | None, k: int) -> Tensors:
    """The top `k` of a softmax, and the numbering of the choices that `npu_moe_init_routing` takes."""
    weights, experts, _ = npu_moe_gating_top_k_softmax_v2(x, k, finished, 0, False)
    numbers = torch.arange(experts.numel(), dtype=torch.int32, device=x.device)
    return weights, experts, numbers.view(k, *x.shape[:-1]).movedim(0, -1)


@operator(
    "atb::_npu_group_topk(Tensor self, int k=0, int group_num=1, int n=1) -> ()", shapes="self[_,_+]", writes=("self",)
)
def _npu_group_topk(self: Tensor, k: int, group_num: int, n: int) -> None:
    """Zeroes, in place, the scores outside each token's `k` best groups."""
    self.masked_fill_(~_in_best_groups(self.float(), group_num=group_num, k=k, n=n), 0)


@operator(
    """atb::npu_fused_add_topk_div.out(Tensor x, Tensor add_num, *, Tensor? mapping_num=None,
    Tensor? mapping_table=None, str? activation_type=None, int group_num=1, int group_topk=1, int n=1, int k=1,
    bool is_norm=True, float scale=1, bool enable_expert_mapping=False, Tensor(a!) y, Tensor(b!) indices)
    -> (Tensor(a!), Tensor(b!))"""
)
@operator(
    """atb::npu_fused_add_topk_div(Tensor x, Tensor add_num, *, Tensor? mapping_num=None, Tensor? mapping_table=None,
    str? activation_type=None, int group_num=1, int group_topk=1, int n=1, int k=1, bool is_norm=True, float scale=1,
    bool enable_expert_mapping=False) -> (Tensor, Tensor)"""
)
def npu_fused_add_topk_div(
    x: Tensor,
    add_num: Tensor,
    mapping_num: Tensor | None,
    mapping_table: Tensor | None,
    activation_type: str | None,
    group_num: int,
    group_topk: int,
    n: int,
    k: int,
    is_norm: bool,
    scale: float,
    enable_expert_mapping: bool,
) -> Tensors:
    """Grouped sigmoid gating. `scale` applies only with `is_norm`; tokens take turns among an expert's replicas."""
    require_choice("activation_type", activation_type, None, "activation_sigmoid")
    require_shapes("x[_,E+] add_num[E]", x=x, add_num=add_num)
    require_range("k", k, 1, x.shape[1])
    warn_unread("without is_norm", scale=scale != 1 and not is_norm)
    scores = x.float().sigmoid()
    ranked = scores + add_num
    experts = best(ranked.where(_in_best_groups(ranked, group_num=group_num, group_topk=group_topk, n=n), 0), k)
    weights = scores.gather(1, experts)
    if is_norm:
        weights = weights / weights.sum(1, keepdim=True) * scale
    if not enable_expert_mapping:
        require_absent("without enable_expert_mapping", mapping_num=mapping_num, mapping_table=mapping_table)
        return weights, experts.int()
    replicas, table = given("mapping_num", mapping_num), given("mapping_table", mapping_table)
    require_shapes("x[_,E] mapping_num[E] mapping_table[E,_+]", x=x, mapping_num=replicas, mapping_table=table)
    require_within("mapping_num", replicas, 0, table.shape[1] + 1)
    turns = torch.arange(x.shape[0], device=x.device)[:, None] % replicas[experts].clamp(min=1)
    return weights, table[experts, turns].int()
