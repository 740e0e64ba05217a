import pytest
import torch
from formulas import assert_near, call, check_gradients, exact, half, refused
from sparse_formulas import padded
from support import run_op

import torch_npu

QUERIES, KEYS, BLOCK = [150, 7], [300, 129], [48, 128]
SETTINGS = {"num_key_value_heads": 2, "scale_value": 0.1, "actual_seq_lengths": QUERIES, "actual_seq_lengths_kv": KEYS}


def operands(size=128):
    mask = torch.randint(0, 2, (2, 4, 4, 3), dtype=torch.int8)
    mask[..., 1] |= 1 - mask[..., 0]
    return half(157, 4, size), half(429, 2, size), half(429, 2, size), mask


def formula(query, key, value, mask):
    found = []
    for q, k, v, blocks in zip(query.split(QUERIES), key.split(KEYS), value.split(KEYS), mask):
        kept = torch.kron(blocks.float(), torch.ones(1, *BLOCK))[:, : len(q), : len(k)]
        scores = torch.einsum("qhd,khd->hqk", q, k.repeat_interleave(2, 1)) * 0.1 + kept.log()
        out = torch.einsum("hqk,khd->qhd", scores.softmax(2), v.repeat_interleave(2, 1))
        found.append((out, scores.logsumexp(2).T[..., None]))
    return [torch.cat(parts) for parts in zip(*found)]


def test_packed_and_padded():
    *tensors, mask = operands(64)
    expected = formula(*exact(tensors), mask)
    assert_near(run_op("npu_block_sparse_attention", *tensors, mask, BLOCK, **SETTINGS, softmax_lse_flag=1), expected)
    tensors = [padded(*pair).transpose(1, 2) for pair in zip((QUERIES, KEYS, KEYS), tensors)]
    layouts = {"q_input_layout": "BNSD", "kv_input_layout": "BNSD"}
    out, lse = run_op("npu_block_sparse_attention", *tensors, mask, BLOCK, **SETTINGS, **layouts)
    assert_near(out, padded(QUERIES, expected[0]).transpose(1, 2))
    assert lse.isnan().all()


def attention(mask, flag=1):
    return lambda *parts: torch_npu.npu_block_sparse_attention(
        *parts, mask.npu(), BLOCK, **SETTINGS, softmax_lse_flag=flag
    )[0]


def test_gradients():
    *tensors, mask = operands()
    check_gradients(attention(mask), lambda *parts: formula(*parts, mask)[0], *tensors)
    with refused("needs softmax_lse_flag=1"):
        attention(mask, 0)(*(part.npu().requires_grad_() for part in tensors)).sum().backward()
    with refused("npu_block_sparse_attention.gradient"):
        attention(mask)(*(part[..., :64].npu().requires_grad_() for part in tensors)).sum().backward()


def test_queries_that_see_no_block_give_zeros_and_no_gradient():
    *tensors, mask = operands()
    mask[1] = 0
    saved = call("npu_block_sparse_attention", *tensors, mask, BLOCK, **SETTINGS, softmax_lse_flag=1)
    settings = BLOCK, QUERIES, KEYS, "TND", "TND", 2, 0.1
    grads = run_op("npu_block_sparse_attention_backward", half(157, 4, 128), *tensors, *saved, mask, *settings)
    assert not any(part.any() for part in (saved[0][150:], grads[0][150:], grads[1][300:], grads[2][300:]))
    assert all(part.isfinite().all() for part in grads)


@pytest.mark.parametrize(
    "size, dtype, block, options, complaint",
    [
        (32, torch.float16, BLOCK, {}, "npu_block_sparse_attention.head_size"),
        (64, torch.bfloat16, BLOCK, {}, "npu_block_sparse_attention.inner_precise"),
        (64, torch.bfloat16, [48, 192], {"inner_precise": 0}, "npu_block_sparse_attention.block_shape"),
        (64, torch.float16, [16, 128], {}, "must cover [10, 3] blocks"),
        (64, torch.float16, BLOCK, {"actual_seq_lengths": None}, "actual_seq_lengths must be specified"),
        (64, torch.float16, BLOCK, {"actual_seq_lengths": [150, 157]}, "add up to at most 157"),
    ],
)
def test_refusals(size, dtype, block, options, complaint):
    *tensors, mask = operands(size)
    with refused(complaint):
        call("npu_block_sparse_attention", *(part.to(dtype) for part in tensors), mask, block, **SETTINGS | options)
