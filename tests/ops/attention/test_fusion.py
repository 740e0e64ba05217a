import itertools

import numpy as np
import pytest
import torch
from attention_formulas import (
    TRIANGLE,
    arrange,
    assert_rounds_to,
    attention,
    band,
    causal,
    operands,
    packed_attention,
    scores_of,
)
from support import run_op, to_npu

import torch_npu
from npusim.numerics.attention import tiles


def fused(*args, op="npu_fusion_attention", **kwargs):
    return getattr(torch_npu, op)(*to_npu(args), **to_npu(kwargs))


def check(formula, tensors, heads, layout="BNSD", op="npu_fusion_attention", learned=None, **options):
    """The result and every gradient agree with `formula(query, key, value, **learned)`."""
    leaves = [tensor.requires_grad_() for tensor in (*tensors, *(learned or {}).values())]
    exact = formula(*tensors, **(learned or {}))
    on_chip = to_npu(leaves)
    found = getattr(torch_npu, op)(
        *on_chip[:3], heads, layout, **dict(zip(learned or {}, on_chip[3:])), **to_npu(options)
    )
    assert_rounds_to(found[0], exact)
    seed = torch.randn(exact.shape)
    wanted = torch.autograd.grad(exact, leaves, seed)
    for grad, expected in zip(torch.autograd.grad(found[0], on_chip, seed.npu()), wanted):
        torch.testing.assert_close(grad.cpu(), expected, rtol=1e-4, atol=1e-4)
    return found


def tokens(query_lengths, key_lengths, size=16):
    return torch.randn(sum(query_lengths), 4, size), *torch.randn(2, sum(key_lengths), 2, size)


def totals(query_lengths, key_lengths):
    ends = [list(itertools.accumulate(lengths)) for lengths in (query_lengths, key_lengths)]
    return {"actual_seq_qlen": ends[0], "actual_seq_kvlen": ends[1]}


@pytest.mark.parametrize("layout", ["BNSD", "BSND", "BSH", "SBH"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_layouts_and_statistics(layout, dtype):
    query, key, value = operands(value_size=8, dtype=dtype)
    out, maximum, total, unused, _, _, count = fused(
        *(arrange(tensor, layout) for tensor in (query, key, value)), 4, layout.lower(), scale=0.3
    )
    scores = scores_of(query, key, 0.3)
    assert (out.dtype, unused.numel(), count) == (dtype, 0, scores.numel())
    assert_rounds_to(out, arrange(attention(query, key, value, 0.3), layout))
    assert_rounds_to(maximum, scores.amax(3, keepdim=True).expand(-1, -1, -1, 8))
    assert_rounds_to(maximum + total.log(), scores.logsumexp(3, keepdim=True).expand(-1, -1, -1, 8))


@pytest.mark.parametrize("name", ["npu_fusion_attention", "npu_fusion_attention_v2", "npu_fusion_attention_v3"])
def test_registration(name):
    tensors = [tensor.requires_grad_() for tensor in operands()]
    assert_rounds_to(run_op(name, *tensors, 4, "BNSD")[0], attention(*tensors))


@pytest.mark.parametrize("version", ["", "_v2", "_v3"])
def test_gradient_operators(version):
    query, key, value = (tensor.requires_grad_() for tensor in operands())
    exact, dy = attention(query, key, value, 0.5), torch.randn(query.shape)
    out, maximum, total = (part.detach() for part in fused(query, key, value, 4, "BNSD", scale=0.5)[:3])
    saved = {"attention_in": out, "softmax_max": maximum, "softmax_sum": total, "scale_value": 0.5}
    plain = [tensor.detach() for tensor in (query, key, value)]
    found = run_op(f"npu_fusion_attention_grad{version}", *plain, dy, 4, "BNSD", **saved)
    torch.testing.assert_close(found[:3], torch.autograd.grad(exact, (query, key, value), dy), rtol=1e-4, atol=1e-5)
    assert found[3] is None and found[-1].numel() == 0


@pytest.mark.parametrize(("queries", "keys"), [(300, 300), (140, 290), (290, 140)])
@pytest.mark.parametrize("mode", [0, 1, 2, 3, 4])
def test_sparse_modes_across_tiles(mode, queries, keys):
    shift = keys - queries
    discard = {
        0: band(queries, keys, -200, 20),
        1: (torch.rand(2, 1, queries, keys) < 0.5) & (torch.arange(keys) != 3),
        2: band(queries, keys),
        3: causal(queries, keys),
        4: band(queries, keys, shift - 200, shift + 20),
    }[mode]
    options = {"atten_mask": discard if mode < 2 else TRIANGLE, "pre_tockens": 200, "next_tockens": 20}
    tensors = operands(queries=queries, keys=keys)
    check(lambda *given: attention(*given, 0.25, discard), tensors, 4, scale=0.25, sparse_mode=mode, **options)


def test_tiles_of_one_head_at_a_time(monkeypatch):
    monkeypatch.setattr(tiles, "_FLOATS_PER_THREAD", 1)
    monkeypatch.setattr(tiles, "_MOST_FLOATS", 30)
    discard = (torch.rand(2, 4, 5, 7) < 0.5) & (torch.arange(7) != 2)
    check(lambda *given: attention(*given, discard=discard), operands(), 4, atten_mask=discard.to(torch.uint8))


@pytest.mark.parametrize("mode", [5, 6])
def test_prefix_modes(mode):
    prefix = [3, 6]
    discard = torch.stack([causal(5, 7) & (torch.arange(7) >= length) for length in prefix])[:, None]
    compressed = torch.cat((TRIANGLE, (torch.arange(2048) >= 1024).expand(1024, -1)))
    options = {"atten_mask": discard if mode == 5 else compressed, "sparse_mode": mode, "prefix": prefix}
    check(lambda *given: attention(*given, discard=discard), operands(), 4, **options)


def test_without_a_mask_the_mode_has_no_effect():
    check(attention, operands(), 4, sparse_mode=3, next_tockens=0)


@pytest.mark.filterwarnings("error")
def test_a_set_element_discards_unlike_in_sdpa():
    query, key, value = operands(key_heads=4)
    keep = ~causal(5, 7) & (torch.arange(7) < 6)
    stock = torch.nn.functional.scaled_dot_product_attention(query, key, value, keep, scale=1)
    assert_rounds_to(fused(query, key, value, 4, "BNSD", atten_mask=~keep)[0], stock)
    assert_rounds_to(fused(query, key, value, 4, "BNSD", atten_mask=keep)[0], attention(query, key, value, 1, keep))


def test_a_row_with_no_key_averages_the_values_unless_repaired():
    query, key, value = operands(key_heads=4)
    discard = torch.zeros(5, 7, dtype=torch.bool).index_fill(0, torch.tensor(1), True)
    assert_rounds_to(fused(query, key, value, 4, "BNSD", atten_mask=discard)[0][:, :, 1], value.mean(2))
    assert not fused(query, key, value, 4, "BNSD", atten_mask=discard, inner_precise=2)[0][:, :, 1].any()


@pytest.mark.parametrize("mode", [0, 2, 3])
def test_packed_sequences(mode):
    lengths = [3, 0, 150, 2], [5, 0, 160, 2]
    mask_of = {0: None, 2: lambda _, *sizes: band(*sizes), 3: lambda _, *sizes: causal(*sizes)}[mode]
    options = {"atten_mask": TRIANGLE if mode else None, "sparse_mode": mode, **totals(*lengths)}
    check(lambda *given: packed_attention(*given, *lengths, 1, mask_of), tokens(*lengths), 4, "TND", **options)


def test_packed_sequences_share_a_mask_of_the_longest():
    lengths, discard = ([3, 6], [4, 5]), band(6, 5, high=1)
    formula = lambda *given: packed_attention(*given, *lengths, 1, lambda _, q, k: discard[:q, :k])  # noqa: E731
    check(formula, tokens(*lengths), 4, "TND", atten_mask=discard, **totals(*lengths))


def test_trailing_zeros_leave_sequences_out():
    query, key, value = tokens([6], [6])
    out = fused(query, key, value, 4, "TND", actual_seq_qlen=[4, 0], actual_seq_kvlen=[4, 0])[0]
    assert_rounds_to(out[:4], packed_attention(query[:4], key[:4], value[:4], [4], [4]))


@pytest.mark.parametrize(("mode", "shared", "after"), [(7, 1, -2), (8, 0, 1)])
def test_modes_for_a_sequence_split_across_devices(mode, shared, after):
    lengths = [3, 2], [4, 6]

    def mask_of(number, queries, keys):
        shift = keys - queries
        return band(queries, keys, high=shift + after if number == shared else shift * (mode == 7))

    options = {"atten_mask": TRIANGLE, "sparse_mode": mode, "pre_tockens": 6, "next_tockens": after, **totals(*lengths)}
    check(lambda *given: packed_attention(*given, *lengths, 1, mask_of), tokens(*lengths), 4, "TND", **options)


def test_packed_statistics_run_head_by_head_unless_asked():
    lengths = [2, 3], [4, 3]
    tensors = tokens(*lengths)
    by_token = fused(*tensors, 4, "TND", softmax_layout="TND", **totals(*lengths))[1].cpu()
    first = scores_of(tensors[0][:2].transpose(0, 1), tensors[1][:4].transpose(0, 1))
    assert_rounds_to(by_token[:2, :, 0], first.amax(2).T)
    by_head = torch.cat([part.transpose(0, 1).flatten() for part in by_token.split(lengths[0])])
    assert torch.equal(fused(*tensors, 4, "TND", **totals(*lengths))[1].cpu().flatten(), by_head)


@pytest.mark.parametrize("shape", [(2, 4, 5, 7), (1, 4, 5, 7), (2, 4, 1, 7)])
def test_pse_is_added_before_scaling(shape):
    def formula(query, key, value, pse):
        return attention(query, key, value, 0.5, bias=0.5 * pse)

    with pytest.warns(UserWarning, match="npu_fusion_attention.pse_gradient"):
        check(formula, operands(), 4, learned={"pse": torch.randn(shape)}, scale=0.5)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("kind", [0, 2, 3])
def test_pse_types(kind):
    slopes, distance = torch.rand(4), (torch.arange(6) + 1 - torch.arange(6)[:, None] - 3).abs()
    bias = -slopes[:, None, None] * (distance.sqrt() if kind == 3 else distance)
    options = {"pse": slopes if kind else bias[None], "pse_type": kind, "q_start_idx": [3], "kv_start_idx": [1]}
    tensors = operands(queries=6, keys=6)
    check(
        lambda *given: attention(*given, 0.5, bias=bias), tensors, 4, op="npu_fusion_attention_v2", scale=0.5, **options
    )


def test_compressed_alibi():
    query, key, value = operands(batch=1, heads=1, key_heads=1, queries=1100, keys=1100)
    bias = -0.01 * (torch.arange(1100)[:, None] - torch.arange(1100)).float()
    out = fused(query, key, value, 1, "BNSD", pse=bias[None, None, -1024:], atten_mask=TRIANGLE, sparse_mode=2)[0]
    assert_rounds_to(out, attention(query, key, value, 1, causal(1100, 1100), bias))


def test_sink():
    formula = lambda query, key, value, sink: attention(query, key, value, sink=sink)  # noqa: E731
    check(formula, operands(), 4, learned={"sink": torch.randn(4) + 3})


def test_rotary_parts():
    lengths = [3, 2], [4, 5]

    def formula(query, key, value, query_rope, key_rope):
        return packed_attention(torch.cat((query, query_rope), 2), torch.cat((key, key_rope), 2), value, *lengths)

    ropes = dict(zip(("query_rope", "key_rope"), tokens(*lengths, size=8)))
    check(formula, tokens(*lengths), 4, "TND", "npu_fusion_attention_v2", ropes, **totals(*lengths))


def kept_weights(shape, keep_prob, seed, offset):
    packed = torch_npu._npu_dropout_gen_mask(torch.empty(0).npu(), shape, 1 - keep_prob, seed, offset)
    bits = np.unpackbits(packed.cpu().numpy(), count=np.prod(shape), bitorder="little")
    return packed, torch.from_numpy(bits).view(shape) / keep_prob


@pytest.mark.parametrize("op", ["npu_fusion_attention", "npu_fusion_attention_v3"])
def test_dropout_follows_the_generator(op):
    torch.npu.manual_seed(7)
    _, factors = kept_weights([2, 4, 131, 7], 0.6, 7, 0)
    tensors = operands(queries=131)
    first = check(lambda *given: attention(*given, factors=factors), tensors, 4, op=op, keep_prob=0.6)
    second = fused(*tensors, 4, "BNSD", op=op, keep_prob=0.6)
    assert (int(first[4]), int(first[5]), int(second[4])) == (7, 0, 7)
    assert int(second[5]) > 0 and not torch.equal(first[0], second[0])


def test_dropout_with_a_given_mask():
    packed, factors = kept_weights([2, 4, 5, 7], 0.5, 11, 24)
    options = {"keep_prob": 0.5, "dropout_mask": packed, "seed": 11, "offset": 24}
    check(lambda *given: attention(*given, factors=factors), operands(), 4, **options)


def test_the_950_takes_the_seed_that_v2_is_given(use_chip):
    use_chip("950")
    _, factors = kept_weights([2, 4, 5, 7], 0.5, 11, 24)
    options = {"op": "npu_fusion_attention_v2", "keep_prob": 0.5, "seed": 11, "offset": 24}
    check(lambda *given: attention(*given, factors=factors), operands(), 4, **options)


def test_v3_into_given_tensors():
    lengths = [3, 2], [4, 5]
    leaves = [tensor.requires_grad_() for tensor in tokens(*lengths)]
    exact, dy = packed_attention(*leaves, *lengths), torch.randn(5, 4, 16)
    tensors = [tensor.detach().npu() for tensor in leaves]
    ends = {name: torch.tensor(values) for name, values in totals(*lengths).items()}
    workspace = torch_npu._npu_fusion_attention_v3_get_max_workspace(*tensors, 4, "TND", **ends)
    out = [*torch_npu._npu_fusion_attention_v3_infer_output(*tensors, 4, "TND"), torch.empty(0).npu()]
    out += [torch.empty(1, dtype=torch.int64).npu() for _ in range(2)]
    torch_npu.npu_fusion_attention_v3.out(*tensors, 4, "TND", workspace=workspace, out=out, **ends)
    assert_rounds_to(out[0], exact)

    backward = (*tensors, dy.npu(), 4, "TND")
    saved = {"attention_in": out[0], "softmax_max": out[1], "softmax_sum": out[2], **ends}
    workspace = torch_npu._npu_fusion_attention_grad_v3_get_max_workspace(*backward, **saved)
    grads = torch_npu._npu_fusion_attention_grad_v3_infer_output(*tensors)
    torch_npu.npu_fusion_attention_grad_v3.out(*backward, workspace=workspace, out=list(grads), **saved)
    for grad, expected in zip(grads, torch.autograd.grad(exact, leaves, dy)):
        assert_rounds_to(grad, expected)


def test_half_precision_gradients_have_the_inputs_dtype():
    leaves = [tensor.npu().requires_grad_() for tensor in operands(dtype=torch.bfloat16)]
    torch_npu.npu_fusion_attention(*leaves, 4, "BNSD")[0].sum().backward()
    assert {leaf.grad.dtype for leaf in leaves} == {torch.bfloat16}


def mask(*shape):
    return torch.zeros(shape, dtype=torch.bool)


PREFIX = {"atten_mask": torch.cat((TRIANGLE, TRIANGLE[:1024])), "sparse_mode": 6}
RULES = [
    ("mask_shape", {"atten_mask": mask(2, 1, 1, 7)}, {"atten_mask": mask(2, 1, 5, 7)}),
    ("mask_shape", {"atten_mask": mask(1, 4, 5, 7)}, {"atten_mask": mask(2, 4, 5, 7)}),
    ("mask_shape", {"atten_mask": mask(2, 5, 7)}, {"atten_mask": mask(1, 1, 5, 7)}),
    ("compressed_mask", {"atten_mask": causal(5, 7), "sparse_mode": 3}, {"atten_mask": TRIANGLE, "sparse_mode": 3}),
    (
        "empty_band",
        {"atten_mask": TRIANGLE, "sparse_mode": 4, "pre_tockens": 1, "next_tockens": -2},
        {"atten_mask": TRIANGLE, "sparse_mode": 4, "pre_tockens": 2, "next_tockens": -2},
    ),
    ("prefix", {**PREFIX, "prefix": [1, 2]}, {**PREFIX, "prefix": [2, 2]}),
    ("same_dtype", {"pse": torch.zeros(1, 4, 5, 7).half()}, {"pse": torch.zeros(1, 4, 5, 7)}),
    ("dtype", {"atten_mask": torch.zeros(5, 7)}, {"atten_mask": torch.zeros(5, 7, dtype=torch.uint8)}),
]


@pytest.mark.parametrize(("rule", "refused", "twin"), RULES)
def test_rules(rule, refused, twin):
    with pytest.raises(RuntimeError, match=rf"\[npu_fusion_attention\.{rule}\]"):
        fused(*operands(), 4, "BNSD", **refused)
    assert fused(*operands(), 4, "BNSD", **twin)[0].isfinite().all()


@pytest.mark.parametrize("shape", [(2, 4, 5, 7), (2, 1, 5, 7), (1, 1, 5, 7), (5, 7)])
def test_each_mask_shape_that_the_chip_lists(shape):
    tensors, discard = operands(), (torch.rand(shape) < 0.5) & (torch.arange(7) != 3)
    assert_rounds_to(fused(*tensors, 4, "BNSD", atten_mask=discard)[0], attention(*tensors, 1, discard))


def test_a_padding_mask_broadcasts_over_one_query_only(monkeypatch):
    padding = (torch.arange(7) >= torch.tensor([[7], [4]]))[:, None, None]
    single, several = operands(queries=1), operands()
    assert_rounds_to(fused(*single, 4, "BNSD", atten_mask=padding)[0], attention(*single, 1, padding))
    with pytest.raises(RuntimeError, match=r"(?s)561103.*unsupported atten_mask shape"):
        fused(*several, 4, "BNSD", atten_mask=padding)
    expanded = padding.expand(-1, -1, 5, -1)
    assert_rounds_to(fused(*several, 4, "BNSD", atten_mask=expanded)[0], attention(*several, 1, padding))
    monkeypatch.setenv("NPUSIM_RULES", "off")
    assert_rounds_to(fused(*several, 4, "BNSD", atten_mask=padding)[0], attention(*several, 1, padding))


@pytest.mark.parametrize(("refused", "twin"), [((784, 16), (768, 16)), ((16, 32), (32, 16))])
def test_head_size_rule(refused, twin):
    with pytest.raises(RuntimeError, match=r"\[npu_fusion_attention\.head_size\]"):
        fused(*operands(size=refused[0], value_size=refused[1]), 4, "BNSD")
    assert fused(*operands(size=twin[0], value_size=twin[1]), 4, "BNSD")[0].shape[3] == twin[1]


def test_what_the_950_adds_and_drops(use_chip):
    query, key, value = operands()
    ropes = {"op": "npu_fusion_attention_v2", "query_rope": query, "key_rope": key}
    with pytest.raises(RuntimeError, match=r"\[npu_fusion_attention\.rope_layout\]"):
        fused(query, key, value, 4, "BNSD", **ropes)
    use_chip("950")
    assert_rounds_to(fused(query, key, value, 4, "BNSD", **ropes)[0], attention(query, key, value, 2))
    with pytest.raises(RuntimeError, match=r"\[npu_fusion_attention_v3\.chip\]"):
        fused(query, key, value, 4, "BNSD", op="npu_fusion_attention_v3")


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("rule", "doubtful", "twin"),
    [
        ("compressed_mask_values", {"atten_mask": ~TRIANGLE, "sparse_mode": 2}, {"atten_mask": TRIANGLE}),
        ("mask_outside_band", {"atten_mask": mask(5, 7), "next_tockens": 0}, {"atten_mask": band(5, 7)}),
    ],
)
def test_masks_that_contradict_their_mode_warn(rule, doubtful, twin):
    fused(*operands(), 4, "BNSD", **doubtful | twin)
    with pytest.warns(UserWarning, match=rf"\[attention\.{rule}\]"):
        fused(*operands(), 4, "BNSD", **doubtful)


@pytest.mark.parametrize(
    ("heads", "layout", "options", "message"),
    [
        (3, "BNSD", {}, "head_num is 3"),
        (0, "BNSD", {}, "head_num must > 0"),
        (4, "NBSD", {}, "input_layout"),
        (4, "BSH", {}, "query must have 3 dimensions"),
        (4, "BNSD", {"keep_prob": 0.0}, "keep_prob"),
        (4, "BNSD", {"sparse_mode": 7}, "sparse_mode"),
        (4, "BNSD", {"pse": torch.zeros(5, 7)}, "pse shape"),
        (4, "BNSD", {"sink": torch.zeros(2)}, "sink must have shape"),
        (4, "BNSD", {"softmax_layout": "TND"}, "softmax_layout"),
        (4, "BNSD", {"keep_prob": 0.5, "dropout_mask": torch.zeros(3, dtype=torch.uint8)}, "dropout_mask"),
        (4, "BNSD", {"padding_mask": mask(2, 7)}, "padding_mask"),
    ],
)
def test_bad_arguments(heads, layout, options, message):
    with pytest.raises(RuntimeError, match=message):
        fused(*operands(), heads, layout, **options)


@pytest.mark.parametrize("ends", [None, [3, 2], [2, 9], [-1, 5]])
def test_bad_totals(ends):
    with pytest.raises(RuntimeError, match="actual_seq_qlen"):
        fused(*tokens([5], [5]), 4, "TND", actual_seq_qlen=ends, actual_seq_kvlen=[2, 5])


def test_v3_reads_its_lengths_on_the_host():
    ends = torch.tensor([5])
    with pytest.raises(RuntimeError, match="must be on CPU"):
        fused(*tokens([5], [5]), 4, "TND", op="npu_fusion_attention_v3", actual_seq_qlen=ends, actual_seq_kvlen=ends)
