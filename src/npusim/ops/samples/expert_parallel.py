"""Samples of the collectives that move tokens. On each of two ranks, two tokens reach each of four experts once."""

import itertools

import torch
from torch import Tensor

from npusim.hccl.backend import communicator_named
from npusim.hccl.window import Window
from npusim.ops.samples import UNNAMED_GROUP, Calls, call, floats, listed, samples, scales

_HIDDEN, _ROWS = 1024, 8
_micro_batches = itertools.cycle((0, 1))


def _ids() -> Tensor:
    return listed([[0, 2], [3, 1]])


def _words(numbers: list[int], rows: int, width: int) -> Tensor:
    """What one staged operator leaves for the next."""
    return torch.nn.functional.pad(listed(numbers)[:, None], (0, width - 1, 0, rows - len(numbers))).flatten()


def _routes(dtype: torch.dtype = torch.float16) -> tuple[Tensor, ...]:
    return floats(_ROWS, _HIDDEN, dtype=dtype), _ids(), listed([0] * 4), listed([1, 2, 3, 4]), scales(2, 2)


@samples("_npu_distribute_barrier", ranks=2)
def _barrier(group: str, rank: int) -> Calls:
    yield call(floats(2, 3), group, 2)


@samples("npu_moe_distribute_dispatch", "npu_moe_distribute_dispatch_v2", ranks=2)
def _dispatch(group: str, rank: int) -> Calls:
    yield call(floats(2, 32), _ids(), group, 2, rank, 4, scales=scales(4, 32), expert_scales=scales(2, 2), quant_mode=2)


@samples("npu_moe_distribute_dispatch_v2", chip="950", ranks=2)
def _dispatch_v2(group: str, rank: int) -> Calls:
    tokens = floats(2, _HIDDEN), _ids(), group, 2, rank, 4
    yield call(*tokens, x_active_mask=torch.arange(2) < 1, zero_expert_num=1)
    yield call(*tokens, quant_mode=4, y_dtype=torch.float8_e4m3fn)


@samples("npu_moe_distribute_combine", "npu_moe_distribute_combine_v2", ranks=2)
def _combine(group: str, rank: int) -> Calls:
    yield call(*_routes(), group, 2, rank, 4, expand_scales=scales(_ROWS), comm_quant_mode=2)


@samples("npu_moe_distribute_combine_v2", chip="910_93", ranks=2)
def _combine_v2(group: str, rank: int) -> Calls:
    tables = {f"const_expert_{name}": floats(1, _HIDDEN) for name in ("alpha_1", "alpha_2", "v")}
    yield call(*_routes(), group, 2, rank, 4, ori_x=floats(2, _HIDDEN), const_expert_num=1, **tables)


@samples("npu_moe_distribute_combine_add_rms_norm", ranks=2)
def _combine_and_normalise(group: str, rank: int) -> Calls:
    residual, gamma, shared = (floats(*shape, _HIDDEN, dtype=torch.bfloat16) for shape in ((2, 1), (), (2,)))
    yield call(*_routes(torch.bfloat16), residual, gamma, group, 2, rank, 4, shared_expert_x=shared)


@samples("npu_moe_distribute_dispatch_setup", ranks=2)
def _dispatch_setup(group: str, rank: int) -> Calls:
    yield call(floats(2, _HIDDEN), _ids(), group, 2, rank, 4, scales=scales(4, _HIDDEN), quant_mode=2)


@samples("npu_moe_distribute_dispatch_teardown", ranks=2)
def _dispatch_teardown(group: str, rank: int) -> Calls:
    yield call(floats(2, _HIDDEN), floats(6, _HIDDEN), _ids(), _words([1, 2, 3, 4], 10, 16), group, 2, rank, 4)


@samples("npu_moe_distribute_combine_setup", ranks=2)
def _combine_setup(group: str, rank: int) -> Calls:
    yield call(floats(_ROWS, _HIDDEN), _ids(), _words([1, 2, 3, 4], _ROWS, 128), group, 2, rank, 4)


@samples("npu_moe_distribute_combine_teardown", ranks=2)
def _combine_teardown(group: str, rank: int) -> Calls:
    rows, ids, turns, _, weights = _routes()
    room, commands = torch.zeros(_ROWS, 1536, dtype=torch.int8), _words([1, 2, 3, 4], 10, 16)
    yield call(rows, room, ids, turns, weights, commands, group, 2, rank, 4, shared_expert_x=floats(2, _HIDDEN))


def _empty_window(name: str) -> None:
    """Nothing takes the samples' tokens out of it. Each rank writes only to its own, so none waits for another."""
    if name == UNNAMED_GROUP:
        return
    group = communicator_named(name)
    group.window = group.window or Window(group.store, group.rank, 1 << 16, range(group.size), group.timeout)
    group.window.memory.zero_()


@samples("npu_attention_to_ffn", ranks=2)
def _to_experts(group: str, rank: int) -> Calls:
    _empty_window(group)
    batch = 0 if group == UNNAMED_GROUP else next(_micro_batches)  # so that two calls fit in the window
    numbers = listed([0]), listed([batch]), listed([0])
    table, shapes = listed([[[1, rank, expert] for expert in range(4)]]), ([1, 2, 6], [1, 2, 2, 2, 36], [2, 2, 2])
    options = {"scales": scales(1, 4, 32), "quant_mode": 2, "ffn_start_rank_id": rank}
    yield call(floats(1, 2, 32), *numbers, _ids()[None], table, group, 2, *shapes, 4, **options)


@samples("npu_ffn_to_attention", ranks=2)
def _to_attention(group: str, rank: int) -> Calls:
    _empty_window(group)
    origins = listed([0, 0]), listed([0, 0]), listed([0, 1]), listed([1, 0]), listed([2], torch.int64)
    yield call(floats(2, 32), *origins, group, 2, [1, 2, 2], [1, 2, 2, 32], attn_rank_table=listed([rank]))
