"""An operator on DTensors must give what it gives on whole tensors, however its arguments arrive split."""

import torch
from ranks import hcom, on_ranks, refused
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.experimental._attention import context_parallel_unshard
from torch.nn.functional import scaled_dot_product_attention as sdpa
from torch.utils._pytree import tree_leaves

import torch_npu
from torch_npu.distributed.tensor.experimental import context_parallel

npu = torch.ops.npu
R, P, S0, S1, S2 = Replicate(), Partial(), Shard(0), Shard(1), Shard(2)


def randn(*shape, dtype=torch.float32):
    return torch.randn(shape, dtype=dtype).npu()


def place(whole, mesh, placement):
    return distribute_tensor(whole.detach().clone(), mesh, tree_leaves(placement), src_data_rank=None)


def compare(mesh, function, wholes, placements, expected_placement, differentiate=True):
    wholes = [whole.detach().requires_grad_(differentiate and whole.is_floating_point()) for whole in wholes]
    parts = [place(whole, mesh, how).requires_grad_(whole.requires_grad) for whole, how in zip(wholes, placements)]
    found, expected = tree_leaves(function(*parts)), tree_leaves(function(*wholes))
    assert list(found[0].placements) == tree_leaves(expected_placement)
    close = {"rtol": 1e-4, "atol": 1e-4}
    for ours, theirs in zip(found, expected, strict=True):
        torch.testing.assert_close(ours.full_tensor() if isinstance(ours, DTensor) else ours, theirs, **close)
    if differentiate:
        seed = torch.randn_like(expected[0])
        expected[0].backward(seed)
        found[0].full_tensor().backward(seed)
        for part, whole in zip(parts, wholes):
            if whole.requires_grad:
                torch.testing.assert_close(part.grad.full_tensor(), whole.grad, **close)


def attention(layout, mask=None, operator=npu.npu_fusion_attention):
    return lambda q, k, v: operator(q, k, v, 4, layout, atten_mask=mask, scale=0.3)[:3]


@on_ranks(2)
def test_forward_and_gradient(rank, size):
    mesh = init_device_mesh("npu", (size,))
    x, angles = randn(2, 5, 4, 8), [randn(1, 5, 1, 8), randn(1, 5, 1, 8)]
    q, kv, one_head, mask = randn(2, 4, 6, 8), randn(2, 2, 6, 8), randn(2, 1, 6, 8), randn(2, 4, 6, 6) > 1
    order = torch.randperm(6).int().npu()
    logits = [randn(5, 7), torch.tensor([1, -100, 6, 0, 2]).npu()]

    def loss(reduction):
        return lambda *tensors: npu.npu_cross_entropy_loss(*tensors, reduction=reduction)[:2]

    for case in [
        (npu.npu_fast_gelu, [x], [S1], S1),  # five rows do not split evenly
        (lambda x: npu._npu_dtype_cast(x, torch.float16), [x], [S2], S2),
        (npu.npu_rms_norm, [x, randn(8)], [S1, S0], S1),
        (npu.npu_rms_norm, [x, randn(4, 8)], [S2, R], R),
        (npu.npu_rotary_mul, [x, *angles], [S1, R, R], S1),
        (npu.npu_rotary_mul, [x, *angles], [S2, R, R], S2),
        (npu.npu_swiglu, [x], [S0], S0),
        (lambda x: npu.npu_swiglu(x, 2), [x], [S2], R),
        (loss("none"), logits, [S0, R], S0),
        (loss("sum"), logits, [S0, S0], P),
        (loss("mean"), logits, [S0, S0], R),
        (lambda a, b: npu.npu_bmmV2(a, b, []), [randn(3, 2, 4), randn(4, 5)], [S2, S0], P),
        (npu.npu_moe_token_permute, [randn(3, 8), order.view(3, 2) % 3], [S1, R], S1),
        (npu.npu_moe_token_unpermute, [randn(6, 8), order, randn(3, 2)], [S1, R, R], S1),
        (attention("BNSD", mask), [q, kv, kv], [S1, S1, R], S1),
        (attention("BNSD", mask[0, 0], npu.npu_fusion_attention_v3), [q, one_head, one_head], [S1, R, R], S1),
        (attention("BNSD", mask), [q, kv, kv], [S2, S2, S2], R),
        (lambda *qkv: sdpa(*qkv, is_causal=True, enable_gqa=True), [q, kv, kv], [S1, S1, S1], S1),
        (lambda *qkv: sdpa(*qkv, attn_mask=~mask), [q, q, q], [S0, R, S2], S0),
        (attention("SBH"), [randn(6, 2, 32)] * 3, [S1, S1, S1], S1),
    ]:
        compare(mesh, *case)


@on_ranks(2)
def test_operators_without_a_gradient(rank, size):
    mesh = init_device_mesh("npu", (size,))
    x, gamma, ends = randn(4, 6, 8), randn(8), torch.tensor([1, 4]).npu()
    q, order = randn(2, 4, 6, 8), torch.randperm(6).int().npu()

    def grouped(x, weight, ends, *bias):
        return npu.npu_grouped_matmul([x], [weight], bias=list(bias), group_list=ends, split_item=2, group_type=0)

    def apart(x1, x2, weight):
        return npu.npu_grouped_matmul([x1, x2], [weight, weight], group_type=-1)

    def attention_backward(q, dy):
        out, top, total = attention("BNSD")(q, q, q)
        kept = {"softmax_max": top, "softmax_sum": total, "attention_in": out, "scale_value": 0.3}
        return npu.npu_fusion_attention_grad(q, q, q, dy, 4, "BNSD", **kept)[:3]

    def norm_backward(x, gamma, dy):
        return npu.npu_rms_norm_backward(dy, x, gamma, npu.npu_rms_norm(x, gamma)[1])

    def convolve(*tensors):
        return npu.npu_conv2d(*tensors, [1, 1], [1, 1], [1, 1], 1)

    def convolve_backward(*tensors):
        return npu.npu_conv2d_backward(*tensors, [1, 1], [0, 0], [1, 1], 1, [True] * 3)

    image = [randn(4, 3, 5, 5), randn(4, 6, 3, 3), randn(6, 3, 3, 3)]
    for case in [
        (lambda x: npu.npu_transpose(x, [2, 0, 1]), [x], [S0], S1),
        (npu.npu_add_rms_norm, [x, x, gamma], [R, S1, R], S1),
        (lambda x, gamma: npu.npu_layer_norm_eval(x, [8], gamma), [x, gamma], [S0, S0], S0),
        (grouped, [randn(4, 6), randn(2, 6, 8), ends], [S1, S1, R], P),
        (grouped, [randn(4, 6), randn(2, 6, 8), ends, randn(2, 8)], [S1, S2, R, R], S1),
        (apart, [randn(4, 6), randn(2, 6), randn(6, 8)], [S0, S0, R], S0),
        (attention_backward, [q, q + 1], [S1, R], S1),
        (norm_backward, [x, gamma, x + 1], [S0, R, R], S0),
        (npu.npu_rotary_mul_backward, [q + 1, q, q[:1, :1], q[1:, :1]], [R, S1, R, R], S1),
        (npu.npu_swiglu_backward, [x[..., :4], x], [S0, R], S0),
        (convolve, [*image[::2], randn(6)], [S0, R, R], S0),
        (convolve, [*image[::2], randn(6)], [R, S0, R], S1),
        (convolve_backward, image, [S0, R, R], S0),
        (convolve_backward, image, [R, S1, R], P),
        (npu.npu_moe_token_permute_grad, [x[0, :3], x[0], order.view(3, 2), order], [R, S1, R, R], S1),
        (npu.npu_moe_token_unpermute_grad, [x[0], x[1, :3], order, randn(3, 2)], [S1, R, R, R], S1),
    ]:
        compare(mesh, *case, differentiate=False)

    def step(grad, *state):
        torch_npu.npu_apply_adam_w(
            0.9,
            0.99,
            0.1,
            0.0,
            0.9,
            0.99,
            1e-8,
            grad,
            None,
            False,
            False,
            out=tuple(state := [each.clone() for each in state]),
        )
        return state

    compare(mesh, step, [x, x + 1, x + 2, x.abs()], [R, S1, S1, S1], S1, differentiate=False)
    refused("writes into m", step, *(place(x, mesh, how) for how in (R, S1, S0, S1)))
    refused("mixed torch.Tensor and DTensor", npu.npu_rms_norm, place(x, mesh, S0), gamma)
    with torch.inference_mode():
        compare(mesh, npu.npu_rms_norm, [x, gamma], [S0, R], S0, differentiate=False)

    a, b = (torch.randint(-2, 3, shape).half().npu() for shape in ((4, 512), (512, 6)))
    product, gathered = npu.npu_all_gather_base_mm(place(a, mesh, S0), place(b, mesh, S1), hcom(), size)
    scattered = npu.npu_mm_reduce_scatter_base(place(a, mesh, S1), place(b, mesh, R), hcom(), size)
    assert [each.placements for each in (product, gathered, scattered)] == [(S1,), (R,), (S0,)]
    torch.testing.assert_close([each.full_tensor() for each in (product, gathered, scattered)], [a @ b, a, a @ b])


@on_ranks(2)
def test_context_parallel(rank, size):
    mesh, wholes = init_device_mesh("npu", (size,)), [randn(2, 2, 8, 4) for _ in range(4)]

    def attend(*tensors):
        *inputs, seed = (tensor.detach().requires_grad_() for tensor in tensors)
        out = torch.nn.functional.scaled_dot_product_attention(*inputs, is_causal=True)
        return [out.detach(), *torch.autograd.grad(out, inputs, seed)]

    expected, parts = attend(*wholes), [whole.clone() for whole in wholes]
    with context_parallel(mesh, buffers=parts, buffer_seq_dims=[2] * 4):
        found = attend(*parts)
    assert found[0].shape == (2, 2, 4, 4)
    torch.testing.assert_close(context_parallel_unshard(mesh, found, [2] * 4), expected)


@on_ranks(4)
def test_a_mesh_of_two_axes(rank, size):
    mesh = init_device_mesh("npu", (2, 2))
    q, kv = randn(2, 4, 6, 8), randn(2, 2, 6, 8)
    compare(mesh, attention("BNSD"), [q, kv, kv], [[S0, S1], [S0, S1], [R, R]], [S0, S1])
    compare(mesh, attention("BNSD"), [q, kv, kv], [[S1, S1], [R, R], [R, R]], [S1, R])  # two key heads, four ranks
    compare(mesh, npu.npu_rms_norm, [q, randn(8)], [[S1, S1], [R, S0]], [S1, S1])
