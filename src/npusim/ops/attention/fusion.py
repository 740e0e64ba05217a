"""`npu_fusion_attention`, the training operator, in its three versions and with its gradients."""

import functools
from typing import Any

import torch
from torch import Tensor

from npusim.device.calls import Arguments, parameters
from npusim.device.random import next_seed_and_offset
from npusim.numerics.dtypes import FLOATS
from npusim.numerics.preconditions import given, has_values
from npusim.ops.attention.arguments import NO_WORKSPACE, workspace_like
from npusim.ops.attention.training import Training
from npusim.ops.attention.training_masks import DOC
from npusim.ops.bodies import naming, takes
from npusim.ops.dropout import seeded_bit_mask
from npusim.ops.limits import warn_unread
from npusim.ops.registry import operator, write_into
from npusim.target import machine
from npusim.target.chips import A2_A3, FROM_A2, Family
from npusim.target.errors import require

_takes = takes(Training, scale_value="scale", pre_tockens="pre_tokens", next_tockens="next_tokens")
_OPTIONS: dict[str, Any] = {
    "dtypes": {"query": FLOATS, "atten_mask": (torch.bool, torch.uint8), "sink": (torch.float32,)},
    "chips": FROM_A2,
    "source": DOC,
    "hints": ("gen_mask_parallel", "sync", "softmax_in", "workspace"),  # softmax_in is the unused fourth result
}
_OPTIONS_V3 = _OPTIONS | {"chips": A2_A3}
_HOST = ("actual_seq_qlen", "actual_seq_kvlen")
_HOST_GRAD = (*_HOST, "seed", "offset")
_LIMITS = (
    "Dropout draws other bits than the chip. A `pse` that is not slopes or compressed gets its true gradient, which "
    "the chip does not compute. Without `atten_mask`, the sparse mode and token counts have no effect. Only modes 5 "
    "and 6 read `prefix`, only slopes the start indices, and only a `keep_prob` below 1 `dropout_mask`."
)


def _kept(call: Training, seed: int, offset: int) -> Tensor | None:
    return seeded_bit_mask([call.weight_count], 1 - call.keep_prob, seed, offset) if has_values(call.query) else None


def _forward(call: Training, dropout_mask: Tensor | None, seed: int, offset: int, draw: bool = True) -> tuple[Any, ...]:
    call.check()
    count, kept = call.weight_count, None
    if call.keep_prob < 1 and dropout_mask is not None:
        require(
            dropout_mask.dtype == torch.uint8 and dropout_mask.numel() * 8 >= count,
            f"dropout_mask must be uint8 with a bit for each of {count} weights, but is {dropout_mask.dtype} "
            f"{list(dropout_mask.shape)}",
        )
        kept = dropout_mask.contiguous().flatten()
    elif call.keep_prob < 1:
        if draw:
            warn_unread("without dropout_mask", seed=seed != 0, offset=offset != 0)
        seed, offset = next_seed_and_offset() if draw and has_values(call.query) else (seed, offset)
        kept = _kept(call, seed, offset)
    return *call.forward(kept), seed, offset, count


def _forward_v3(call: Training) -> tuple[Tensor, ...]:
    *results, seed, offset, _ = _forward(call, None, 0, 0)
    return *results, torch.tensor([seed], device="cpu"), torch.tensor([offset], device="cpu")


def _number(value: Tensor | int | None, name: str) -> int:
    if isinstance(value, int):
        return value
    value = given(name, value, "when keep_prob is below 1")
    require(value.numel() == 1, f"{name} must have one element, but is {list(value.shape)}")
    return int(value) if has_values(value) else 0


def _into(out: list[Tensor], results: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    require(len(out) == len(results), f"out must hold {len(results)} tensors, but has {len(out)}")
    return tuple(map(write_into, out, results))


def _gradient(backward: str, *ropes: str) -> Any:
    """The formula that calls the gradient operator `backward`, which may also give those of the rotary parts."""
    results = "query", "key", "value", "pse", *ropes, "sink"

    def formula(arguments: Arguments, grads: tuple[Tensor, ...], outputs: tuple[Any, ...]) -> Arguments:
        saved = ("attention_in", "softmax_max", "softmax_sum", "softmax_in", "seed", "offset", "numels")
        passed = {name: value for name, value in arguments.items() if name not in ("scale", "dropout_mask")}
        passed |= dict(zip(saved, outputs), dy=grads[0], scale_value=arguments["scale"])
        found = getattr(torch.ops.npu, backward).default(**passed)
        return {name: grad for name, grad in zip(results, found) if arguments[name] is not None}

    return formula


@operator(
    """npu::npu_fusion_attention(Tensor query, Tensor key, Tensor value, int head_num, str input_layout,
    Tensor? pse=None, Tensor? padding_mask=None, Tensor? atten_mask=None, float scale=1., float keep_prob=1.,
    int pre_tockens=2147483647, int next_tockens=2147483647, int inner_precise=0, int[]? prefix=None,
    int[]? actual_seq_qlen=None, int[]? actual_seq_kvlen=None, int sparse_mode=0, bool gen_mask_parallel=True,
    bool sync=False, str softmax_layout="", Tensor? sink=None, Tensor? dropout_mask=None, int seed=0, int offset=0)
    -> (Tensor, Tensor, Tensor, Tensor, int, int, int)""",
    gradient=_gradient("npu_fusion_attention_grad"),
    limits=_LIMITS,
    **_OPTIONS,
)
@_takes
def npu_fusion_attention(call: Training, dropout_mask: Tensor | None, seed: int, offset: int) -> tuple[Any, ...]:
    """`dropout(softmax(mask(scale * (pse + query @ key.T)))) @ value`, where a set mask element discards."""
    return _forward(call, dropout_mask, seed, offset)


@operator(
    """npu::npu_fusion_attention_v2(Tensor query, Tensor key, Tensor value, int head_num, str input_layout, *,
    Tensor? pse=None, Tensor? padding_mask=None, Tensor? atten_mask=None, Tensor? query_rope=None,
    Tensor? key_rope=None, float scale=1., float keep_prob=1., int pre_tokens=2147483647, int next_tokens=2147483647,
    int inner_precise=0, int[]? prefix=None, int[]? actual_seq_qlen=None, int[]? actual_seq_kvlen=None,
    int sparse_mode=0, bool gen_mask_parallel=True, bool sync=False, int pse_type=1, int[]? q_start_idx=None,
    int[]? kv_start_idx=None, str softmax_layout="", Tensor? sink=None, Tensor? dropout_mask=None, int seed=0,
    int offset=0) -> (Tensor, Tensor, Tensor, Tensor, int, int, int)""",
    gradient=_gradient("npu_fusion_attention_grad_v2", "query_rope", "key_rope"),
    limits=_LIMITS,
    **_OPTIONS,
)
@_takes
def npu_fusion_attention_v2(call: Training, dropout_mask: Tensor | None, seed: int, offset: int) -> tuple[Any, ...]:
    """`npu_fusion_attention` with separate rotary parts, and with ALiBi from slopes."""
    return _forward(call, dropout_mask, seed, offset, draw=machine.chip().family != Family.A5)


@operator(
    """npu::npu_fusion_attention_v3(Tensor query, Tensor key, Tensor value, int head_num, str input_layout,
    Tensor? pse=None, Tensor? padding_mask=None, Tensor? atten_mask=None, float scale=1., float keep_prob=1.,
    int pre_tockens=2147483647, int next_tockens=2147483647, int inner_precise=0, SymInt[]? prefix=None,
    Tensor? actual_seq_qlen=None, Tensor? actual_seq_kvlen=None, int sparse_mode=0, bool gen_mask_parallel=True,
    bool sync=False, str softmax_layout="", Tensor? sink=None) -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)""",
    gradient=_gradient("npu_fusion_attention_grad_v3"),
    host_results=(4, 5),
    limits=_LIMITS,
    on_host=_HOST,
    **_OPTIONS_V3,
)
@_takes
def npu_fusion_attention_v3(call: Training) -> tuple[Tensor, ...]:
    """`npu_fusion_attention` with lengths, seed and offset in CPU tensors, so that a graph can hold it."""
    return _forward_v3(call)


@operator(
    """npu::npu_fusion_attention_v3.out(Tensor query, Tensor key, Tensor value, int head_num, str input_layout,
    Tensor? pse=None, Tensor? padding_mask=None, Tensor? atten_mask=None, float scale=1., float keep_prob=1.,
    int pre_tockens=2147483647, int next_tockens=2147483647, int inner_precise=0, int[]? prefix=None,
    Tensor? actual_seq_qlen=None, Tensor? actual_seq_kvlen=None, int sparse_mode=0, bool gen_mask_parallel=True,
    bool sync=False, str softmax_layout="", Tensor? sink=None, Tensor? workspace=None, *, Tensor[] out)
    -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)""",
    writes=("out",),
    on_host=(*_HOST, "out"),
    **_OPTIONS_V3,
)
@_takes
def _forward_into(call: Training, out: list[Tensor]) -> tuple[Tensor, ...]:
    """The same, into `out`."""
    return _into(out, _forward_v3(call))


@operator(
    """npu::npu_fusion_attention_grad_v2(Tensor query, Tensor key, Tensor value, Tensor dy, int head_num,
    str input_layout, *, Tensor? pse=None, Tensor? padding_mask=None, Tensor? atten_mask=None,
    Tensor? softmax_max=None, Tensor? softmax_sum=None, Tensor? softmax_in=None, Tensor? attention_in=None,
    Tensor? query_rope=None, Tensor? key_rope=None, float scale_value=1., float keep_prob=1.,
    int pre_tokens=2147483647, int next_tokens=2147483647, int inner_precise=0, int seed=0, int offset=0, int numels=0,
    int[]? prefix=None, int[]? actual_seq_qlen=None, int[]? actual_seq_kvlen=None, int sparse_mode=0,
    bool gen_mask_parallel=True, bool sync=False, int pse_type=1, int[]? q_start_idx=None, int[]? kv_start_idx=None,
    str softmax_layout="", Tensor? sink=None) -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)""",
    **_OPTIONS,
)
@_takes
def _backward(
    call: Training,
    dy: Tensor,
    attention_in: Tensor | None,
    softmax_max: Tensor | None,
    softmax_sum: Tensor | None,
    seed: Tensor | int | None,
    offset: Tensor | int | None,
    numels: int = 0,
) -> tuple[Tensor | None, ...]:
    """The gradients, from the output and the softmax maximum and sum of the forward operator."""
    call.check()
    kept, count = None, call.weight_count
    if call.keep_prob < 1:
        require(numels == 0 or numels >= count, f"numels must count the {count} weights, but is {numels}")
        kept = _kept(call, _number(seed, "seed"), _number(offset, "offset"))
    grads = call.backward(kept, dy, attention_in, softmax_max, softmax_sum)
    sink = grads.get("sink", dy.new_empty(0, dtype=torch.float32))
    return *map(grads.get, ("query", "key", "value", "pse", "query_rope", "key_rope")), sink


@operator(
    """npu::npu_fusion_attention_grad(Tensor query, Tensor key, Tensor value, Tensor dy, int head_num,
    str input_layout, *, Tensor? pse=None, Tensor? padding_mask=None, Tensor? atten_mask=None,
    Tensor? softmax_max=None, Tensor? softmax_sum=None, Tensor? softmax_in=None, Tensor? attention_in=None,
    float scale_value=1., float keep_prob=1., int pre_tockens=2147483647, int next_tockens=2147483647,
    int inner_precise=0, int seed=0, int offset=0, int numels=0, int[]? prefix=None, int[]? actual_seq_qlen=None,
    int[]? actual_seq_kvlen=None, int sparse_mode=0, bool gen_mask_parallel=True, bool sync=False,
    str softmax_layout="", Tensor? sink=None) -> (Tensor, Tensor, Tensor, Tensor, Tensor)""",
    **_OPTIONS,
)
@operator(
    """npu::npu_fusion_attention_grad_v3(Tensor query, Tensor key, Tensor value, Tensor dy, int head_num,
    str input_layout, *, Tensor? pse=None, Tensor? padding_mask=None, Tensor? atten_mask=None,
    Tensor? softmax_max=None, Tensor? softmax_sum=None, Tensor? softmax_in=None, Tensor? attention_in=None,
    float scale_value=1., float keep_prob=1., int pre_tockens=2147483647, int next_tockens=2147483647,
    int inner_precise=0, Tensor? seed=None, Tensor? offset=None, SymInt[]? prefix=None, Tensor? actual_seq_qlen=None,
    Tensor? actual_seq_kvlen=None, int sparse_mode=0, bool gen_mask_parallel=True, bool sync=False,
    str softmax_layout="", Tensor? sink=None) -> (Tensor, Tensor, Tensor, Tensor, Tensor)""",
    on_host=_HOST_GRAD,
    **_OPTIONS_V3,
)
@functools.wraps(_backward)
def _backward_without_rope(**arguments: Any) -> tuple[Tensor | None, ...]:
    *grads, _, _, sink = _backward(**arguments)
    return *grads, sink


@operator(
    """npu::npu_fusion_attention_grad_v3.out(Tensor query, Tensor key, Tensor value, Tensor dy, int head_num,
    str input_layout, *, Tensor? pse=None, Tensor? padding_mask=None, Tensor? atten_mask=None,
    Tensor? softmax_max=None, Tensor? softmax_sum=None, Tensor? softmax_in=None, Tensor? attention_in=None,
    float scale_value=1., float keep_prob=1., int pre_tockens=2147483647, int next_tockens=2147483647,
    int inner_precise=0, Tensor? seed=None, Tensor? offset=None, int[]? prefix=None, Tensor? actual_seq_qlen=None,
    Tensor? actual_seq_kvlen=None, int sparse_mode=0, bool gen_mask_parallel=True, bool sync=False,
    str softmax_layout="", Tensor? sink=None, Tensor? workspace=None, Tensor[] out)
    -> (Tensor, Tensor, Tensor, Tensor, Tensor)""",
    writes=("out",),
    on_host=_HOST_GRAD,
    **_OPTIONS_V3,
)
@functools.partial(naming, [*parameters(_backward), "out"])
def _backward_into(out: list[Tensor], **arguments: Any) -> tuple[Tensor, ...]:
    """The same, into `out`."""
    grads = _backward_without_rope(**arguments)
    return _into(out, tuple(arguments["query"].new_empty(0) if grad is None else grad for grad in grads))


@operator("""npu::_npu_fusion_attention_v3_infer_output(Tensor query, Tensor key, Tensor value, int head_num,
    str input_layout) -> (Tensor, Tensor, Tensor)""")
@_takes
def _v3_outputs(call: Training) -> tuple[Tensor, ...]:
    """Tensors to receive the output and the softmax maximum and sum."""
    return call.forward(None)[:3]


@operator(
    """npu::_npu_fusion_attention_grad_v3_infer_output(Tensor query, Tensor key, Tensor value, Tensor? pse=None,
    Tensor? sink=None) -> (Tensor, Tensor, Tensor, Tensor, Tensor)"""
)
def _grad_v3_outputs(
    query: Tensor, key: Tensor, value: Tensor, pse: Tensor | None, sink: Tensor | None
) -> tuple[Tensor, ...]:
    """Unwritten tensors for the gradients."""
    pse_grad = query.new_empty(0) if pse is None else pse.new_empty(pse.shape)
    sink_grad = query.new_empty(0 if sink is None else sink.shape, dtype=torch.float32)
    return *(tensor.new_empty(tensor.shape) for tensor in (query, key, value)), pse_grad, sink_grad


@operator(
    """npu::_npu_fusion_attention_grad_v3_get_max_workspace(Tensor query, Tensor key, Tensor value, Tensor dy,
    int head_num, str input_layout, *, Tensor? pse=None, Tensor? padding_mask=None, Tensor? atten_mask=None,
    Tensor? softmax_max=None, Tensor? softmax_sum=None, Tensor? softmax_in=None, Tensor? attention_in=None,
    float scale_value=1., float keep_prob=1., int pre_tockens=2147483647, int next_tockens=2147483647,
    int inner_precise=0, Tensor? seed=None, Tensor? offset=None, int[]? prefix=None, Tensor? actual_seq_qlen=None,
    Tensor? actual_seq_kvlen=None, int sparse_mode=0, bool gen_mask_parallel=True, bool sync=False,
    str softmax_layout="", Tensor? sink=None) -> Tensor""",
    limits=NO_WORKSPACE,
    on_host=_HOST_GRAD,
    **_OPTIONS_V3
    | {"hints": (*_OPTIONS["hints"], "dy", "softmax_max", "softmax_sum", "attention_in", "seed", "offset")},
)
@operator(
    """npu::_npu_fusion_attention_v3_get_max_workspace(Tensor query, Tensor key, Tensor value, int head_num,
    str input_layout, Tensor? pse=None, Tensor? padding_mask=None, Tensor? atten_mask=None, float scale=1.,
    float keep_prob=1., int pre_tockens=2147483647, int next_tockens=2147483647, int inner_precise=0,
    int[]? prefix=None, Tensor? actual_seq_qlen=None, Tensor? actual_seq_kvlen=None, int sparse_mode=0,
    bool gen_mask_parallel=True, bool sync=False, str softmax_layout="", Tensor? sink=None) -> Tensor""",
    limits=NO_WORKSPACE,
    on_host=_HOST,
    **_OPTIONS_V3,
)
@_takes
def _v3_workspace(call: Training) -> Tensor:
    """Scratch memory for the `.out` form."""
    require(call.packed, f"a workspace currently only supports TND layout, but input_layout is {call.input_layout!r}")
    return workspace_like(call.query)
