"""Limits of ATB's operators. On the 310P, caches are in strips: [blocks, strips, tokens, 16]."""

import torch
from torch import Tensor

from npusim.ops.attention.atb.common import ALIBI_COMPRESSED, DOCS, wants_strips
from npusim.ops.limits import bound
from npusim.rules.proof import Proof
from npusim.target.chips import A2_A3, BEFORE_A2, Family

_PAGED = "_npu_paged_attention"
_PREFILL = "_npu_flash_attention_v2 _npu_flash_attention_v3 _npu_flash_attention_unpad _npu_flash_attention_unpad_v2"
_DECODE = f"torch_npu.{_PAGED}(q, cache, cache, 1, 1, 1.0, i32(len(q), 1), torch.ones(len(q)).int(), q.clone())"


def _head_size(query: Tensor, num_heads: int) -> int:
    return query.shape[1:].numel() // num_heads


def _block_size(cache: Tensor) -> int:
    return cache.shape[2 if wants_strips() and cache.dim() == 4 else 1]


@bound(
    f"{_PAGED}.wide_blocks",
    "takes heads above 256 only in blocks of at most 128 tokens",
    "Use blocks of 128 tokens.",
    A2_A3,
    DOCS,
    also=f"{_PAGED}_v2 {_PAGED}_mla",
    proof=f"q, cache = f16(1, 1, 512), f16(1, <<256|128>>, 1, 512); {_DECODE}",
)
def _wide_heads_have_small_blocks(query: Tensor, key_cache: Tensor, num_heads: int) -> bool:
    return _head_size(query, num_heads) <= 256 or _block_size(key_cache) <= 128


@bound(
    f"{_PAGED}.large_blocks",
    "takes blocks of at most 128 tokens",
    "Use blocks of 128 tokens.",
    A2_A3,
    DOCS,
    also=f"{_PAGED}_v2",
    doubtful=True,
    proof=f"q, cache = f16(1, 1, 64), f16(1, <<256|128>>, 1, 64); {_DECODE}",
)
def _blocks_are_small(key_cache: Tensor) -> bool:
    return _block_size(key_cache) <= 128


@bound(
    f"{_PAGED}.tile",
    "on the 310P takes up to 2048 sequences, heads of up to 256, and a block size times head size of up to 128 x 128",
    "Use smaller blocks, such as 64 tokens for heads of 256.",
    (Family.P310,),
    DOCS,
    also=f"{_PAGED}_v2",
    proof=f"q, cache = f16(1, 1, 256), f16(1, 16, <<128|64>>, 16); {_DECODE}",
)
def _tile_fits(query: Tensor, key_cache: Tensor, num_heads: int) -> bool:
    size = _head_size(query, num_heads)
    return len(query) <= 2048 and size <= 256 and size * _block_size(key_cache) <= 128 * 128


@bound(
    f"{_PAGED}_quant.tile",
    "takes heads of up to 256, and a block size times head size of up to 128 x 128",
    "Use smaller blocks.",
    source=DOCS,
    proof="""
        cache = i8(3, <<2048|1024>>, 2, 16)
        options = {"quant_type": 1, "outdata_type": 1, "k_descale": f32(32), "v_descale": f32(32), "out": f16(1, 2, 16)}
        torch_npu._npu_paged_attention_quant(f16(1, 2, 16), cache, cache, 2, 2, 1.0, i32(1, 1), i32([4]), **options)
    """,
)
def _quantised_tile_fits(query: Tensor, key_cache: Tensor, num_heads: int) -> bool:
    size = _head_size(query, num_heads)
    return size <= 256 and size * _block_size(key_cache) <= 128 * 128


@bound(
    "_npu_flash_attention.aligned_heads",
    "before the 910B takes heads of a multiple of 16, up to 256",
    "Pad the heads with zeros.",
    BEFORE_A2,
    DOCS,
    also=_PREFILL,
    proof=Proof(
        """
        x = f16(16, 1, <<72|80>>)
        torch_npu._npu_flash_attention_unpad(x, x, x, torch.tensor([16]).int(), 1.0, 1, 1, x.clone())
        """,
        chip="310P",
    ),
)
def _heads_are_aligned(query: Tensor, num_heads: int) -> bool:
    size = _head_size(query, num_heads)
    return size % 16 == 0 and size <= 256


@bound(
    "_npu_flash_attention_v2.alibi_heads",
    "takes a compressed ALiBi mask only with heads of up to 128",
    "Pass the whole mask, with mask_type 2.",
    source=DOCS,
    proof="""
        x, options = f16(4, 1, <<256|128>>), {"mask": f16(256, 256), "slopes": f32(1), "mask_type": 4}
        torch_npu.atb._npu_flash_attention_v2(x, x, x, [4], num_heads=1, num_kv_heads=1, out=x.clone(), **options)
    """,
)
def _alibi_heads_are_narrow(query: Tensor, num_heads: int, mask_type: int) -> bool:
    return mask_type < ALIBI_COMPRESSED or _head_size(query, num_heads) <= 128


@bound(
    "_npu_flash_attention_prefix_v2.sizes",
    "takes blocks of 128 tokens, and heads of a multiple of 16, up to 128",
    "Use npu_fused_infer_attention_score.",
    A2_A3,
    DOCS,
    also="_npu_flash_attention_qlens",
    doubtful=True,
    proof="""
        cache = f16(3, <<16|128>>, 2, 16)
        q, mask, lengths = f16(4, 2, 16), f16(128, 128).triu(1), torch.tensor([4]).int()
        torch_npu._npu_flash_attention_qlens(q, cache, cache, i32(1, 1), mask, lengths, lengths, 2, 2, 1.0, q.clone())
    """,
)
def _prefix_sizes_fit(query: Tensor, key_cache: Tensor, num_heads: int) -> bool:
    size = _head_size(query, num_heads)
    return _block_size(key_cache) == 128 and size <= 128 and size % 16 == 0


@bound(
    "npu_multi_head_latent_attention.batch",
    "takes up to 8192 sequences, and with an int8 cache not 128 heads",
    "Split the batch, or the heads.",
    source=DOCS,
    proof="""
        n = <<8193|1>>
        torch_npu.atb.npu_multi_head_latent_attention(
            f16(n, 1, 512), f16(n, 1, 64), f16(1, 16, 1, 512), f16(1, 16, 1, 64), i32(n, 1), [0] * n, 1, 1.0, 1
        )
    """,
)
def _latent_batch_fits(q_nope: Tensor, ctkv: Tensor, block_tables: Tensor) -> bool:
    return len(block_tables) <= 8192 and not (ctkv.dtype == torch.int8 and q_nope.shape[1] == 128)


@bound(
    "npu_paged_cache_load.alignment",
    "needs each token of a cache to span a multiple of 32 bytes",
    "Pad the heads.",
    source=DOCS,
    proof="""
        cache = f16(2, 16, 1, <<8|16>>)
        torch_npu.atb.npu_paged_cache_load(cache, cache, i32(1, 1), i32([4]))
    """,
)
def _tokens_are_aligned(key_cache: Tensor, value_cache: Tensor) -> bool:
    return all(cache.shape[2:].numel() * cache.itemsize % 32 == 0 for cache in (key_cache, value_cache))
