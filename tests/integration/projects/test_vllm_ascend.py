"""vllm-ascend's operators, called as its Python code calls them."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from sparse_formulas import attend_to, index_scores, listed, paged, pick, totals, visible
from support import run_op, to_cpu, to_npu
from torch._subclasses import FakeTensorMode
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves, tree_map_only

import npusim.integration.projects.vllm_ascend  # noqa: F401

OPS = torch.ops._C_ascend


def run(name, *args, **kwargs):
    """The results and the arguments afterwards. Fake tensors must give results of the same shapes and dtypes."""
    args, kwargs = to_npu((args, kwargs))
    results = getattr(OPS, name)(*args, **kwargs)
    with FakeTensorMode() as mode:
        fake_args, fake_kwargs = tree_map_only(torch.Tensor, mode.from_tensor, (args, kwargs))
        fakes = getattr(OPS, name)(*fake_args, **fake_kwargs)
    for real, fake in zip(tree_leaves(results), tree_leaves(fakes), strict=True):
        assert real is None or (real.shape, real.dtype) == (fake.shape, fake.dtype)
    return to_cpu(results), to_cpu(args)


def ints(*values, dtype=torch.int32):
    return torch.tensor(values, dtype=dtype)


def codes(*shape):
    return torch.randint(-8, 8, shape, dtype=torch.int8)


def assert_quantised(found, scale, expected):
    assert found.dtype == torch.int8
    assert_close(scale, expected.abs().amax(-1) / 127)
    assert ((found * scale[..., None] - expected).abs() <= 0.501 * scale[..., None]).all()


@pytest.mark.parametrize("beta", [None, torch.linspace(-1, 1, 8)])
def test_norms(beta):
    x, residual, gamma, smooth = torch.randn(3, 8), torch.randn(3, 8), torch.randn(8), torch.rand(8)
    shift = 0 if beta is None else beta
    y, rstd, total = run_op("_C_ascend::npu_add_rms_norm_bias", x, residual, gamma, beta, 0.1)
    assert_close((y, total), (F.rms_norm(x + residual, [8], gamma, 0.1) + shift, x + residual))
    assert_close(rstd, (total.square().mean(1, keepdim=True) + 0.1) ** -0.5)
    assert_close(run("npu_gemma_rms_norm", x, gamma, 0.1)[0][0], F.rms_norm(x, [8], gamma + 1, 0.1))
    found, _ = run("npu_rms_norm_dynamic_quant", x, gamma, smooth, beta, 0.1)
    assert_quantised(*found, (F.rms_norm(x, [8], gamma, 0.1) + shift) * smooth)


def test_a_slice_is_rotated_in_place():
    x, angles = torch.randn(3, 1, 2, 12), torch.randn(3, 1, 1, 2)
    cos, sin = (table.repeat_interleave(2, -1) for table in (angles.cos(), angles.sin()))
    _, (found, *_) = run("inplace_partial_rotary_mul", x, cos, sin, "interleave", [6, 10])
    turned = torch.view_as_complex(x[..., 6:10].unflatten(-1, (2, 2))) * (1j * angles).exp()
    assert_close(found, torch.cat((x[..., :6], torch.view_as_real(turned).flatten(-2), x[..., 10:]), -1))


def test_hyper_connections():
    x, weight, scale, base = torch.randn(5, 2, 6), torch.randn(8, 12) / 4, torch.rand(3), torch.randn(8)
    (mixed, post, comb), _ = run("npu_hc_pre_v2", x, weight, scale, base, 2, 3, 1e-3, 0.0)
    logits = F.rms_norm(x.flatten(1), [12], eps=1e-3) @ weight.T * scale[[0, 0, 1, 1, 2, 2, 2, 2]] + base
    expected = logits[:, 4:].exp().view(5, 2, 2)
    for dim in (2, 1) * 3:
        expected = F.normalize(expected, 1, dim)
    assert_close(mixed, torch.einsum("tn,tnd->td", logits[:, :2].sigmoid(), x))
    assert_close((post, comb), (2 * logits[:, 2:4].sigmoid(), expected))
    found, _ = run("npu_hc_post", mixed[None], x[None], post[None], comb[None])
    assert_close(found[0], torch.einsum("tn,td->tnd", post, mixed) + torch.einsum("tmn,tmd->tnd", comb, x))


def test_gates():
    x, bias = torch.randn(6, 8), torch.randn(8)
    (weights, experts, _), _ = run("moe_gating_top_k", x, 2, 1, 2, 1, 0, 1, False, 2.5, 1e-20, bias)
    for row, found_weights, found_experts in zip(x.sigmoid(), weights, experts):
        chosen = max(
            (pair for start in (0, 4) for pair in itertools.permutations(range(start, start + 4), 2)),
            key=lambda pair: (sum((row + bias)[list(pair)].tolist()), (row + bias)[pair[0]]),
        )
        assert tuple(found_experts.tolist()) == chosen
        assert_close(found_weights, 2.5 * F.normalize(row[list(chosen)], 1, 0))
    table, ids = ints([0, 7], [3, 2]), ints(1, 0, 0, 1, 1, 0, dtype=torch.int64)
    (weights, experts, _), _ = run("moe_gating_top_k_hash", x, 2, input_ids=ids, tid2eid=table, norm_type=2)
    assert_close((experts, weights), (table[ids], F.normalize(x.exp().log1p().sqrt().gather(1, table[ids].long()), 1)))


def gated(x, limit, alpha=1, bias=0):
    gate, up = x.chunk(2, -1)
    if limit:
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    return gate * (alpha * gate).sigmoid() * (up + bias)


@pytest.mark.parametrize("limit", [0.0, 1.5])
@pytest.mark.parametrize("form", ["", "_weight_nz", "_weight_nz_tensor_list", "_v2"])
def test_grouped_products_with_swiglu(form, limit):
    x, weight, x_scale, weight_scale = codes(5, 16), codes(3, 16, 8), torch.rand(5), torch.rand(3, 8) / 20
    stacked = {"_weight_nz_tensor_list": list, "_v2": lambda each: [each]}.get(form, lambda each: each)
    ends, owner = torch.tensor([2, 2, 5]), [0, 0, 2, 2, 2]
    groups, options = (torch.tensor([2, 0, 3]), {"group_list_type": 1}) if form == "_v2" else (ends, {})
    operands = x, stacked(weight), stacked(weight_scale), x_scale, groups
    found, _ = run(f"grouped_matmul_swiglu_quant{form}", *operands, swiglu_limit=limit, **options)
    product = torch.einsum("tk,tkn->tn", x.float(), weight[owner].float()) * weight_scale[owner] * x_scale[:, None]
    assert_quantised(*found[:2], gated(product, limit))


@pytest.mark.parametrize("clipped", [{}, {"clamp_limit": 0.0}, {"clamp_limit": 1.0, "glu_alpha": 1.7, "glu_bias": 1.0}])
def test_dequantised_swiglu(clipped):
    x, by_column, by_row = codes(5, 8).int(), torch.rand(2, 8), torch.rand(5)
    options = {"group_index": torch.tensor([1, 4]), "quant_mode": 1, "swiglu_mode": int(bool(clipped)), **clipped}
    found, _ = run("npu_dequant_swiglu_quant", x, weight_scale=by_column, activation_scale=by_row, **options)
    assert_quantised(*found, gated(x * by_column[[0, 1, 1, 1, 1]] * by_row[:, None], *(clipped.values() or [0])))


@pytest.mark.parametrize("kind", ["bgmv", "sgmv"])
def test_lora(kind):
    x, down, up, y = torch.randn(5, 8), torch.randn(2, 1, 4, 8), torch.randn(2, 1, 6, 4), torch.randn(5, 10)
    owners = [1, 1, -1, 0, 0]
    indices = [torch.tensor(owners)] if kind == "bgmv" else [torch.tensor([1, -1, 0]), torch.tensor([2, 1, 2])]
    narrow = run(f"{kind}_shrink", x, down, *indices, torch.zeros(5, 4), 0.5)[1][-2]
    returned, arguments = run(f"{kind}_expand", narrow, up, *indices, y, 3, 6)
    for row, owner in enumerate(owners):
        y[row, 3:9] += up[owner, 0] @ down[owner, 0] @ x[row] / 2 * (owner >= 0)
    assert_close((returned, arguments[-3]), (y, y))
    with pytest.raises(RuntimeError, match=r"indices must lie in \[-1, 2\)"):
        run(f"{kind}_shrink", x, down, indices[0] + 1, *indices[1:], narrow, 1.0)


def test_scatter_skips_padding():
    cache, update = torch.zeros(3, 4, 1, 2), torch.randn(3, 1, 1, 2)
    _, (found, *_) = run("npu_scatter_nd_update_v2", cache, ints([2, 1], [-1, 3], [0, 0]), update)
    cache[2, 1], cache[0, 0] = update[0, 0], update[2, 0]
    assert_close(found, cache)


def test_blocks_from_several_ranks_are_put_in_token_order():
    wanted = torch.randn(3, 4, 6, 2)
    received = wanted.clone()
    received[1] = torch.cat([heads.flatten() for heads in wanted[1].chunk(3, 1)]).view(4, 6, 2)
    _, (keys, values, *_) = run("transpose_kv_cache_by_block", [received], [-received], ints(1), 4, 6, 2, 3, 1)
    assert_close((keys, values), ([wanted], [-wanted]))


def test_blocks_are_copied_by_address():
    card, host = torch.arange(8.0).view(4, 2).npu(), torch.zeros(2, 2)
    sources, targets = (torch.tensor([row.data_ptr() for row in rows]) for rows in ((card[3], card[1]), host))
    OPS.swap_blocks_batch(sources, targets, torch.tensor([8, 4]), 1)
    assert host.tolist() == [[6, 7], [2, 0]]


def test_inputs_of_a_draft_model():
    inputs = ints(10, 11, 12, 20, 21), ints(5, 6, 7, 0, 1), ints(13, 22), ints(0, 3, 5), ints(1, 4), -1, 99, 2
    found, _ = run("npu_copy_and_expand_eagle_inputs", *inputs, False, 9)
    assert [each.tolist() for each in found[:5]] == [
        [10, 11, 13, 99, -1, 20, 21, 22, 99],
        [5, 6, 7, 8, 0, 0, 1, 2, 3],
        [0, 0, 0, 0, 1, 0, 0, 0, 0],
        [0, 0, 0, 1, 0, 0, 0, 0, 1],
        [2, 3, 7, 8],
    ]
    (ids, positions, *_, moved_to), _ = run("npu_copy_and_expand_eagle_inputs", *inputs, True, 7)
    assert (ids.tolist(), positions.tolist()) == ([11, 13, 99, -1, 21, 22, 99], [5, 6, 7, 0, 0, 1, 2])
    assert moved_to.tolist() == [0, 1, 2, 4, 5]


def test_a_convolution_in_steps_is_the_whole_one():
    x, weight, bias, state = torch.randn(12, 5), torch.randn(4, 5), torch.randn(5), torch.randn(3, 5, 5)
    expected = F.silu(F.conv1d(F.pad(x.T, (3, 0)), weight.T[:, None], bias, groups=5)).T

    def step(tokens, mode, has_past=None, accepted=None):
        nonlocal state
        padded, starts = F.pad(tokens, (0, 0, 1, 0)), ints(0, 1, 1 + len(tokens))  # a sequence of padding comes first
        operands = padded, weight, state, bias, starts, ints(-1, 2), has_past, accepted
        _, (out, _, _, state, *_) = run("npu_causal_conv1d_custom", torch.zeros_like(padded), *operands, 1, -1, mode)
        return out[1:]

    assert_close(step(x[:2], 0, torch.tensor([False, False])), expected[:2])
    assert_close(step(x[2:6], 0, torch.tensor([False, True])), expected[2:6])
    assert_close(step(x[6:7], 1), expected[6:7])
    assert_close(step(torch.cat((x[7:9], torch.randn(1, 5))), 1, accepted=ints(1, 1))[:2], expected[7:9])
    assert_close(step(x[9:], 1, accepted=ints(1, 2)), expected[9:])  # the third of those drafts was rejected


def delta_rule(state, query, key, value, beta, log_decay):
    """For one head, token by token. The state is [key size, value size]."""
    out = []
    for q, k, v, b, g in zip(query, key, value, beta, log_decay):
        state = state * g.exp()
        state = state + torch.outer(k, b * (v - k @ state))
        out.append(q @ state)
    return torch.stack(out), state


def test_the_delta_rule_by_steps():
    query, key, value, beta, g = *torch.randn(2, 4, 1, 3), torch.randn(4, 1, 2), torch.rand(4, 1), -torch.rand(4, 1)
    states = torch.randn(3, 1, 2, 3)
    options = {"actual_seq_lengths": ints(1, 2, 1), "ssm_state_indices": ints(-1, 2, 2, 0), "scale": 0.5}
    out, (*_, after) = run("npu_recurrent_gated_delta_rule", query, key, value, states, beta=beta, g=g, **options)
    for slot, rows in ((2, slice(1, 3)), (0, slice(3, 4))):
        expected = delta_rule(states[slot, 0].T, *(part[rows, 0] for part in (query / 2, key, value, beta, g)))
        assert_close((out[rows, 0], after[slot, 0].T), expected)


def test_the_delta_rule_by_chunks():
    query, key, value = *F.normalize(torch.randn(2, 1, 1, 9, 3), dim=-1), torch.randn(1, 2, 9, 5)
    beta, g, states = torch.rand(2, 9), -torch.rand(2, 9), torch.randn(2, 2, 3, 5)
    w, u, elapsed = torch.empty(1, 2, 9, 3), torch.empty_like(value), torch.empty(1, 2, 9)
    for head, rows in itertools.product(range(2), (slice(0, 4), slice(4, 6), slice(6, 9))):  # what the caller prepares
        k, b, total = key[0, 0, rows], beta[head, rows, None], g[head, rows, None].cumsum(0)
        solve = (torch.eye(len(k)) + (b * k @ k.T * (total - total.T).exp()).tril(-1)).inverse()
        w[0, head, rows], u[0, head, rows] = solve @ (b * k * total.exp()), solve @ (b * value[0, head, rows])
        elapsed[0, head, rows] = total[:, 0]
    options = {"g": elapsed, "chunk_size": 4, "cu_seqlens": [0, 6, 9], "chunk_indices": [0, 0, 0, 1, 1, 0]}
    (h, added, final), _ = run(
        "chunk_gated_delta_rule_fwd_h", key, w, u, initial_state=states, output_final_state=True, **options
    )
    out, _ = run("chunk_fwd_o", query, key, added, h, 0.5, **options)
    for head, (number, rows) in itertools.product(range(2), enumerate((slice(0, 6), slice(6, 9)))):
        parts = query[0, 0] / 2, key[0, 0], value[0, head], beta[head], g[head]
        expected = delta_rule(states[number, head], *(part[rows] for part in parts))
        assert_close((out[0, head, rows], final[number, head]), expected)


def test_each_head_is_multiplied_by_its_matrix():
    x, weight = torch.randn(3, 2, 4), torch.randn(2, 4, 5)
    _, (*_, found) = run("batch_matmul_transpose", x, weight, torch.empty(3, 2, 5))
    assert_close(found, torch.einsum("tnk,nkv->tnv", x, weight))


QUERIES, KEYS = [2, 1], [20, 9]
PACKED = {"actual_seq_lengths_query": totals(QUERIES), "layout_query": "TND"}


@pytest.mark.parametrize("quantised", [False, True])
def test_the_indexer_picks_the_best_keys(quantised):
    query, key, weights = codes(3, 4, 16), codes(29, 1, 16), torch.rand(3, 4).half()
    scales = torch.rand(3, 4).half() + 1, torch.rand(29, 1).half() + 1
    table, pages, scale_pages = paged(KEYS, key if quantised else key.half(), scales[1])
    options = {"actual_seq_lengths_key": ints(*KEYS), "block_table": table, "layout_key": "PA_BSND", **PACKED}
    if quantised:
        operands = query, pages, weights, scales[0], scale_pages
        found, _ = run("npu_lightning_indexer_quant", *operands, sparse_count=3, **options)
        query, key = query * scales[0][..., None].float(), key * scales[1][..., None].float()
    else:
        (found, _), _ = run("npu_lightning_indexer", query.half(), pages, weights, sparse_count=3, **options)
    scores = index_scores(query.float(), key.float(), weights.float())
    for row, picks, seen in zip(scores, found[:, 0], visible(QUERIES, KEYS)):
        assert_close(row[seen][picks], row[seen].topk(3).values, rtol=2e-3, atol=0)


@pytest.mark.parametrize("quantised", [False, True])
def test_sparse_attention(quantised):
    query, latent, rope, scales = torch.randn(3, 2, 24).half(), codes(29, 1, 16), torch.randn(29, 1, 8).half(), 0.25
    ranges = visible(QUERIES, KEYS)
    picks, values = pick(ranges, 4, 4), latent.half() * scales
    options = {"actual_seq_lengths_kv": ints(*KEYS), "layout_kv": "PA_BSND", **PACKED}
    if quantised:
        stored = torch.cat((latent, rope.view(torch.int8), torch.full((29, 1, 1), scales).view(torch.int8)), 2)
        options["block_table"], pages = paged(KEYS, stored)
        options |= {"key_quant_mode": 2, "value_quant_mode": 2, "tile_size": 16, "rope_head_dim": 8}
        found, _ = run("npu_kv_quant_sparse_flash_attention", query, pages, pages, picks, 0.2, **options)
    else:
        options["block_table"], pages, options["key_rope"] = paged(KEYS, values, rope)
        options["query_rope"] = query[..., 16:]
        found, _ = run("npu_sparse_flash_attention", query[..., :16], pages, pages, picks, 0.2, **options)
    keys = torch.cat((values, rope), 2).float()
    expected = attend_to(query.float(), keys, values.float(), listed(picks, ranges), 0.2)[0]
    assert_close(found[0].float(), expected.float(), atol=4e-3, rtol=2e-3)


@pytest.mark.parametrize("mode", ["krope_ctkv", "nzcache"])
def test_the_prologue_of_latent_attention(mode):
    x, wuk, gamma1, beta1, gamma2 = torch.randn(3, 64), torch.randn(2, 4, 16), *torch.randn(2, 32), torch.randn(16)
    down, up, angles, slots = codes(16 + 8 + 32, 64), codes(2 * 12, 32), torch.randn(3, 4), ints(5, -1, 0)
    step, offset = torch.tensor([0.05]), ints(3, dtype=torch.int8)
    (descale0, bias0), (descale1, bias1) = ((torch.rand(n) / 100, codes(n).int()) for n in (56, 24))

    def linear(x, weight, descale, bias):
        return F.linear((x / step + 3).round().clamp(-128, 127), weight.float(), bias.float()) * descale

    def turned(x):
        pairs = torch.complex(*x.chunk(2, -1)) * (1j * angles[:, None]).exp()
        return torch.cat((pairs.real, pairs.imag), -1)

    merged = linear(x, down, descale0, bias0)
    narrow = F.rms_norm(merged[:, 24:], [32], gamma1, 1e-6) + beta1
    query = linear(narrow, up, descale1, bias1).view(3, 2, 12)
    expected = [torch.zeros(2, 4, 1, 16), torch.zeros(2, 4, 1, 8)]
    for cache, tokens in zip(
        expected, (F.rms_norm(merged[:, :16], [16], gamma2, 1e-6), turned(merged[:, None, 16:24]))
    ):
        cache[1, 1], cache[0, 0] = tokens[0], tokens[2]

    down, up = (torch.stack(weight.split(32, 1))[None] for weight in (down, up))
    caches, tables = (
        [torch.zeros_like(each) for each in expected],
        (angles.cos().repeat(1, 2), angles.sin().repeat(1, 2)),
    )
    operands = x, down, descale0, gamma1, beta1, up, descale1, gamma2, *tables, wuk, *caches, slots
    options = step, offset, bias0, step, offset, bias1, None, None, mode, "per_tensor_quant_asymm", True
    outputs = torch.empty(3, 2, 16), caches[0], torch.empty(3, 2, 8), caches[1], torch.empty(3, 32)
    *_, absorbed, latents, rope, keys, inner = run("mla_preprocess", *operands, *options, *outputs)[1]
    if mode == "nzcache":  # strips of 32 bytes
        expected = [torch.stack(cache.split(8, 3), 1).view_as(cache) for cache in expected]
    assert_close((absorbed, rope, inner), ((query[:, :, None, :4] @ wuk)[:, :, 0], turned(query[..., 4:]), narrow))
    assert_close([latents, keys], expected)


def test_a_graph_prints_at_each_replay(capsys):
    x, graph = torch.zeros(1, device="npu"), torch.npu.NPUGraph()
    with torch.npu.graph(graph):
        OPS.device_print("x is")
        OPS.device_print_tensor(x.add_(1))
    for _ in range(2):
        graph.replay()
    assert capsys.readouterr().out == "x is\ntensor([1.])\nx is\ntensor([2.])\n"


def test_a_visible_card_has_its_own_number(monkeypatch):
    monkeypatch.setenv("ASCEND_RT_VISIBLE_DEVICES", "2,5")
    assert OPS.get_physical_device_id(1) == 5
