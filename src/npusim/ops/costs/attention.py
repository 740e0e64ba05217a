"""The operations of fused attention, which skips the scores that its mode hides, and what it reads of a cache."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from npusim.device.calls import Arguments
from npusim.device.core import native
from npusim.numerics.attention.tiles import Window, causal
from npusim.ops.attention import masks
from npusim.ops.costs.products import Formula

_QUERY_LENGTHS = ("actual_seq_qlen", "actual_seq_lengths", "seq_len", "qseqlen")
_KEY_LENGTHS = ("actual_seq_kvlen", "actual_seq_lengths_kv", "context_lens")
_QUERIES = ("query", "query_rope", "q_nope", "q_rope")
_CACHES = ("key", "value", "key_rope", "key_cache", "value_cache", "ctkv", "k_rope")


class _Batch(NamedTuple):
    slots: int  # for queries, with any padding
    lengths: list[tuple[int, int]]  # of each sequence's queries and keys


def _given(arguments: Arguments, names: Sequence[str]) -> Any:
    return next((arguments[name] for name in names if arguments.get(name) is not None), None)


def _listed(arguments: Arguments, names: Sequence[str]) -> list[int]:
    lengths = _given(arguments, names)
    if isinstance(lengths, Tensor):
        lengths = (lengths if lengths.is_cpu else native.to_host(lengths)).reshape(-1).tolist()
    return list(lengths or ())


def _apart(ends: list[int]) -> list[int]:
    return [max(end - start, 0) for start, end in itertools.pairwise([0, *ends])]


def _is_paged(arguments: Arguments) -> bool:
    return _given(arguments, ("block_table", "block_tables")) is not None


def _batch(arguments: Arguments) -> _Batch:
    query, layout = _given(arguments, _QUERIES), arguments.get("input_layout", "").partition("_")[0]
    queries, keys = _listed(arguments, _QUERY_LENGTHS), _listed(arguments, _KEY_LENGTHS)
    if not layout:  # ATB packs its sequences, and gives each one's own length
        return _Batch(len(query), list(zip(queries or [1] * len(keys), keys or queries)))
    if "T" in layout:
        lengths = zip(_apart(queries), keys if _is_paged(arguments) else _apart(keys))
        return _Batch(query.shape[layout.index("T")], list(lengths))
    count, room = query.shape[layout.index("B")] if "B" in layout else 1, query.shape[layout.index("S")]
    if room == 1:  # the operator for decoding alone gives the keys' lengths under the queries' name
        queries, keys = [], keys or queries
    keys = keys or [arguments["key"].shape[layout.index("S")]]
    return _Batch(count * room, list(itertools.islice(zip(*map(itertools.cycle, (queries or [room], keys))), count)))


def _window(arguments: Arguments, queries: int, keys: int) -> Window:
    if _given(arguments, ("atten_mask", "mask")) is None:
        return Window()
    if "sparse_mode" not in arguments or arguments["sparse_mode"] >= masks.PREFIX:
        return causal(queries, keys)
    before, after = (_given(arguments, (f"{side}_tockens", f"{side}_tokens")) for side in ("pre", "next"))
    return masks.sparse_window(arguments["sparse_mode"], (queries, keys), before, after)


@functools.lru_cache(4096)
def _scores(queries: int, keys: int, low: int, high: int) -> int:
    return sum(max(min(row + high, keys - 1) - max(row + low, 0) + 1, 0) for row in range(queries))


def _attention(arguments: Arguments, outputs: Sequence[Tensor]) -> int:
    """Two products, or in backward five, of which three are as wide as a query and two as a value."""
    slots, lengths = _batch(arguments)
    windows = (_window(arguments, *sizes) for sizes in lengths)
    scores = sum(_scores(*sizes, window.low, window.high) for sizes, window in zip(lengths, windows))
    queries = sum(arguments[name].numel() for name in _QUERIES if arguments.get(name) is not None)
    widths = 3 * queries + 2 * arguments["dy"].numel() if "dy" in arguments else queries + outputs[0].numel()
    return 2 * scores * widths // max(slots, 1)


def _scaled_dot_product(arguments: Arguments, outputs: Sequence[Tensor]) -> int:
    """The CPU's operator, which stands in for the fused kernel."""
    query, (keys, value_width) = arguments["query"], arguments["value"].shape[-2:]
    queries, width = query.shape[-2:]
    scores = _scores(queries, keys, -queries, 0 if arguments["is_causal"] else keys) * math.prod(query.shape[:-2])
    return 2 * scores * (3 * width + 2 * value_width if "grad_out" in arguments else width + value_width)


def _cache_reads(arguments: Arguments) -> dict[str, int]:
    if not _is_paged(arguments):
        return {}
    tokens = sum(keys for _, keys in _batch(arguments).lengths)
    caches = {name: arguments[name] for name in _CACHES if arguments.get(name) is not None}
    return {
        name: cache.nbytes * tokens // max(len(cache) * (arguments.get("block_size") or cache.shape[1]), 1)
        for name, cache in caches.items()
    }


_OPERATORS = [
    *(f"npu::npu_fusion_attention{way}{form}" for way in ("", "_grad") for form in ("", "_v2", "_v3")),
    *(f"npu::npu_fused_infer_attention_score{form}" for form in ("", "_v2")),
    *(f"npu::npu_{stage}_flash_attention" for stage in ("prompt", "incre")),
    *(f"atb::_npu_flash_attention{form}" for form in ("", "_v2", "_v3", "_unpad", "_unpad_v2", "_qlens")),
    *(f"atb::_npu_paged_attention{form}" for form in ("", "_v2", "_mla", "_quant", "_splitfuse", "_splitfuse_v2")),
]
_LATENT = "atb::npu_multi_head_latent_attention"

FORMULAS: dict[str, tuple[str, Formula]] = {
    **dict.fromkeys(_OPERATORS, ("query", _attention)),
    _LATENT: ("q_nope", _attention),
    **{
        f"aten::_scaled_dot_product_flash_attention_for_cpu{way}": ("query", _scaled_dot_product)
        for way in ("", "_backward")
    },
}
# The bytes read of each argument that is read only in part.
PARTIAL_READS: dict[str, Callable[[Arguments], dict[str, int]]] = dict.fromkeys(FORMULAS, _cache_reads)
