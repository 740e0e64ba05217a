"""Attention written the obvious way, in float64, and the inputs that the attention tests share."""

import torch

TRIANGLE = torch.ones(2048, 2048, dtype=torch.bool).triu(1)


def scores_of(query, key, scale=1.0, discard=None, bias=0):
    key = key.double().repeat_interleave(query.shape[-3] // key.shape[-3], -3)
    scores = query.double() @ key.mT * scale + bias
    return scores if discard is None else scores.masked_fill(discard, -torch.inf)


def attention(query, key, value, scale=1.0, discard=None, bias=0, sink=None, factors=1):
    """Over [..., heads, length, size]. A row with no key gives zeros."""
    scores = scores_of(query, key, scale, discard, bias)
    extra = (
        torch.full_like(scores[..., :1], -1e30) if sink is None else sink[:, None, None].expand(*scores.shape[:-1], 1)
    )
    weights = torch.cat((scores, extra), -1).softmax(-1)[..., :-1] * factors
    return weights @ value.double().repeat_interleave(query.shape[-3] // key.shape[-3], -3)


def band(queries, keys, low=-(10**9), high=0):
    """True outside `low <= key - query <= high`."""
    distance = torch.arange(keys) - torch.arange(queries)[:, None]
    return (distance < low) | (distance > high)


def causal(queries, keys):
    return band(queries, keys, high=keys - queries)


def operands(batch=2, heads=4, key_heads=2, queries=5, keys=7, size=16, value_size=None, dtype=torch.float32):
    shapes = (heads, queries, size), (key_heads, keys, size), (key_heads, keys, value_size or size)
    return [torch.randn(batch, *shape).to(dtype) for shape in shapes]


def arrange(tensor, layout):
    """From BNSD."""
    if "B" not in layout:
        return (tensor[0].transpose(0, 1) if layout == "TND" else tensor[0]).contiguous()
    moved = tensor.permute(*["BNSD".index(axis) for axis in layout.replace("H", "ND")])
    return (moved.flatten(2) if "H" in layout else moved).contiguous()


def packed_attention(query, key, value, query_lengths, key_lengths, scale=1.0, mask_of=None, bias_of=None):
    """Over [tokens, heads, size]. `mask_of` and `bias_of` take a sequence's number, queries and keys."""
    parts = zip(query.split(query_lengths), key.split(key_lengths), value.split(key_lengths))
    results = []
    for number, tensors in enumerate(parts):
        sizes = number, len(tensors[0]), len(tensors[1])
        terms = mask_of(*sizes) if mask_of else None, bias_of(*sizes) if bias_of else 0
        results.append(attention(*(tensor.transpose(0, 1) for tensor in tensors), scale, *terms).transpose(0, 1))
    return torch.cat(results)


def paginate(tokens, lengths, block_size=16):
    """A [blocks, block size, ...] cache of packed tokens, and its table. Unused slots and entries hold rubbish."""
    counts = [-(-length // block_size) for length in lengths]
    order = torch.randperm(sum(counts) + 1, generator=torch.Generator().manual_seed(0)).tolist()
    rubbish = torch.nan if tokens.is_floating_point() else 99
    cache = tokens.new_full((len(order), block_size, *tokens.shape[1:]), rubbish)
    table = torch.full((len(lengths), max(counts) + 1), -1, dtype=torch.int32)
    for row, sequence in enumerate(tokens.split(lengths)):
        for column, block in enumerate(sequence.split(block_size) if len(sequence) else ()):
            table[row, column] = number = order.pop()
            cache[number, : len(block)] = block
    return cache, table


def in_strips(cache, width=16):
    """From [blocks, block size, heads, size] to [blocks, heads, size / width, block size, width]."""
    return cache.unflatten(3, (-1, width)).permute(0, 2, 3, 1, 4).contiguous()


def assert_rounds_to(found, exact):
    """Equal but for one rounding to the result's dtype, and float32's error."""
    assert found.shape == exact.shape
    torch.testing.assert_close(
        found.cpu().double(), exact.double(), rtol=max(1e-5, torch.finfo(found.dtype).eps), atol=2e-5
    )
