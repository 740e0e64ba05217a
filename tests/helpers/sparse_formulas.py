"""Sparse attention, one query at a time."""

import itertools

import torch
from formulas import ints


def attend_to(query, key, value, lists, scale, sinks=None):
    """The result, maximum and sum for [tokens, heads, size] operands; query i and key head h use keys `lists[i][h]`."""
    share, found = query.shape[1] // key.shape[1], []
    for row, by_head in zip(query, lists):
        for head, keys in enumerate(by_head):
            scores = row[head * share : (head + 1) * share] @ key[keys, head].T * scale
            logits = scores if sinks is None else torch.cat((scores, sinks[:, None]), 1)
            largest = logits.amax(1)
            out = logits.softmax(1)[:, : len(keys)] @ value[keys, head]
            found.append((out, largest, (logits - largest[:, None]).exp().sum(1)))
    return [torch.cat(parts).unflatten(0, query.shape[:2]) for parts in zip(*found)]


def visible(query_lengths, key_lengths, causal=True):
    """For each packed query, the packed keys that it may see."""
    starts = itertools.accumulate(key_lengths, initial=0)
    return [
        range(start, start + (keys - queries + row + 1 if causal else keys))
        for start, queries, keys in zip(starts, query_lengths, key_lengths)
        for row in range(queries)
    ]


def listed(indices, ranges, block=1):
    """The packed keys that [tokens, heads, count] indices of blocks name."""
    return [
        [[key for pick in picks if pick >= 0 for key in seen[pick * block : (pick + 1) * block]] for picks in by_head]
        for by_head, seen in zip(indices.tolist(), ranges)
    ]


def pick(ranges, most, count, heads=1, block=1):
    """Up to `most` random blocks for each query, padded with -1 to `count`."""
    indices = torch.full((len(ranges), heads, count), -1, dtype=torch.int32)
    for row, head in itertools.product(range(len(ranges)), range(heads)):
        chosen = torch.randperm(-(-len(ranges[row]) // block))[:most]
        indices[row, head, : len(chosen)] = chosen
    return indices


def totals(lengths):
    return ints(*itertools.accumulate(lengths))


def paged(lengths, *packed, size=16):
    """A shuffled block table, and the pages of each packed tensor. Unused floats are NaN."""
    each = -(-max(lengths) // size)
    table = torch.randperm(len(lengths) * each).view(-1, each).int()
    slots = [table[row, at // size] * size + at % size for row, count in enumerate(lengths) for at in range(count)]
    pages = []
    for tensor in packed:
        flat = tensor.new_full(
            (table.numel() * size, *tensor.shape[1:]), torch.nan if tensor.is_floating_point() else -1
        )
        flat[torch.stack(slots)] = tensor
        pages.append(flat.unflatten(0, (-1, size)))
    return table, *pages


def padded(lengths, packed):
    return torch.nn.utils.rnn.pad_sequence(packed.split(lengths), batch_first=True)


def index_scores(query, key, weights):
    return torch.einsum("qh,qhk->qk", weights, torch.einsum("qhd,kd->qhk", query, key[:, 0]).relu())
