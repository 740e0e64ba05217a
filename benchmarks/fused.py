"""The most used fused operators, each beside the obvious PyTorch code for it. `tokens` sets the size."""

import itertools
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from timing import Work
from torch import Tensor
from torch.utils._pytree import tree_map_only
from workloads import PlainOps

import torch_npu

HIDDEN, EXPERTS, TOP_K = 2048, 8, 2
VERSIONS = 3  # of each call's arguments
Pair = tuple[Work, Work]  # plain on the CPU, fused on the device


def _half(*shape: int) -> Tensor:
    return torch.randn(shape).bfloat16()


def _pair(plain: Callable[..., Any], fused: Callable[..., Any], *arguments: Any) -> Pair:
    return partial(plain, *arguments), partial(fused, *tree_map_only(Tensor, Tensor.npu, arguments))


def npu_rms_norm(tokens: int) -> Pair:
    return _pair(PlainOps.norm, torch_npu.npu_rms_norm, _half(tokens, HIDDEN), _half(HIDDEN))


def npu_swiglu(tokens: int) -> Pair:
    return _pair(PlainOps.gate, torch_npu.npu_swiglu, _half(tokens, 2 * HIDDEN))


def npu_rotary_mul(tokens: int) -> Pair:
    return _pair(PlainOps.rotate, torch_npu.npu_rotary_mul, _half(1, tokens, 16, 128), *_half(2, 1, tokens, 1, 128))


def npu_moe_token_permute(tokens: int) -> Pair:
    def plain(x: Tensor, experts: Tensor) -> tuple[Tensor, Tensor]:
        order = experts.flatten().argsort(stable=True)
        return x.index_select(0, order // TOP_K), order.argsort()

    return _pair(plain, torch_npu.npu_moe_token_permute, _half(tokens, HIDDEN), torch.randint(EXPERTS, (tokens, TOP_K)))


def npu_moe_token_unpermute(tokens: int) -> Pair:
    def plain(rows: Tensor, places: Tensor, weights: Tensor) -> Tensor:
        return (rows.index_select(0, places).view(tokens, TOP_K, -1) * weights.unsqueeze(-1)).sum(1)

    arguments = (_half(tokens * TOP_K, HIDDEN), torch.randperm(tokens * TOP_K).int(), _half(tokens, TOP_K))
    return _pair(plain, torch_npu.npu_moe_token_unpermute, *arguments)


def npu_grouped_matmul(tokens: int) -> Pair:
    def plain(x: Tensor, weights: Tensor, counts: Tensor) -> Tensor:
        return torch.cat([part @ weight for part, weight in zip(x.split(counts.tolist()), weights)])

    def fused(x: Tensor, weights: Tensor, counts: Tensor) -> list[Tensor]:
        modes = {"split_item": 2, "group_type": 0, "group_list_type": 1}
        return torch_npu.npu_grouped_matmul([x], [weights], group_list=counts, **modes)

    counts = torch.randint(EXPERTS, [tokens]).bincount(minlength=EXPERTS)
    return _pair(plain, fused, _half(tokens, HIDDEN), _half(EXPERTS, HIDDEN, 512), counts)


def npu_fusion_attention(tokens: int) -> Pair:
    def fused(q: Tensor, k: Tensor, v: Tensor, mask: Tensor) -> tuple[Any, ...]:
        return torch_npu.npu_fusion_attention(q, k, v, 8, "BNSD", atten_mask=mask, scale=0.125)

    def plain(q: Tensor, k: Tensor, v: Tensor, mask: Tensor) -> Tensor:
        return (q @ k.mT * 0.125).masked_fill(mask, -torch.inf).softmax(-1, torch.float32).to(q.dtype) @ v

    length = min(tokens, 512)
    mask = torch.ones(length, length, dtype=torch.bool).triu(1)
    return _pair(plain, fused, *_half(3, tokens // length, 8, length, 64), mask)


def npu_fused_infer_attention_score(tokens: int) -> Pair:
    """One decoding step of four sequences over a paged cache."""
    pages = 4 * math.ceil(tokens / 128)

    def plain(q: Tensor, k: Tensor, v: Tensor, table: Tensor) -> Tensor:
        keys, values = (cache[table].view(4, -1, 2, 128)[:, :tokens].transpose(1, 2) for cache in (k, v))
        return F.scaled_dot_product_attention(q, keys, values, enable_gqa=True)

    def fused(q: Tensor, k: Tensor, v: Tensor, table: Tensor) -> tuple[Tensor, Tensor]:
        paging = {"block_table": table, "block_size": 128, "actual_seq_lengths_kv": [tokens] * 4}
        heads = {"num_heads": 16, "num_key_value_heads": 2, "input_layout": "BNSD", "scale": 128**-0.5}
        return torch_npu.npu_fused_infer_attention_score(q, k, v, **paging, **heads)

    table = torch.randperm(pages).view(4, -1).int()
    return _pair(plain, fused, _half(4, 16, 1, 128), *_half(2, pages, 128, 256), table)


def npu_dynamic_quant(tokens: int) -> Pair:
    def plain(x: Tensor) -> tuple[Tensor, Tensor]:
        scale = x.float().abs().amax(-1, keepdim=True) / 127
        return (x.float() / scale).round().to(torch.int8), scale

    return _pair(plain, torch_npu.npu_dynamic_quant, _half(tokens, HIDDEN))


def npu_dynamic_mx_quant(tokens: int) -> Pair:
    def plain(x: Tensor) -> tuple[Tensor, Tensor]:
        blocks = x.float().view(tokens, -1, 32)
        exponent = blocks.abs().amax(-1, keepdim=True).log2().floor() - 8
        return (blocks / exponent.exp2()).clamp(-448, 448).to(torch.float8_e4m3fn), (exponent + 127).byte()

    return _pair(plain, partial(torch_npu.npu_dynamic_mx_quant, dst_type=torch.float8_e4m3fn), _half(tokens, HIDDEN))


def npu_quant_matmul(tokens: int) -> Pair:
    def plain(x: Tensor, weight: Tensor, scale: Tensor) -> Tensor:
        return (x.float() @ weight.float() * scale).bfloat16()

    x, weight = (torch.randint(-128, 128, shape, dtype=torch.int8) for shape in ((tokens, HIDDEN), (HIDDEN, 512)))
    return _pair(plain, partial(torch_npu.npu_quant_matmul, output_dtype=torch.bfloat16), x, weight, torch.rand(512))


def with_changing_values(build: Callable[[int], Pair], tokens: int) -> Pair:
    """Each call has other values than the last, as in a model: other experts, other rows and other pages."""

    def in_turn(works: Sequence[Work]) -> Work:
        following = itertools.cycle(works).__next__
        return lambda: following()()

    plain, fused = map(in_turn, zip(*(build(tokens) for _ in range(VERSIONS))))
    return plain, fused


FUSED = [function for name, function in dict(globals()).items() if name.startswith("npu_")]
