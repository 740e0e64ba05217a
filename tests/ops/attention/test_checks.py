"""What the attention operators check without values and under tracing, and the arguments that only some modes read."""

import contextlib

import pytest
import torch
from attention_formulas import TRIANGLE, assert_rounds_to, attention, band, operands
from sample_calls import on_chip
from support import to_npu
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv, StatelessSymbolicContext, is_concrete_int

import torch_npu  # noqa: F401
from npusim.device.calls import mapped, tensors
from npusim.device.dry_runs import DryRun
from npusim.ops import samples
from npusim.ops.gradients import call_operator

SCORE = "npu::npu_fused_infer_attention_score"
FUSION = "npu::npu_fusion_attention"
RING = "npu::npu_ring_attention_update"
SOURCES = samples.load()

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def run(name, position=0, /, **changes):
    """One of the operator's samples, with some arguments changed."""
    declared = SOURCES[name][0].operator
    arguments = [each for source in SOURCES[name] for each in source.make()][position]
    return call_operator(declared, samples.on_device(declared, arguments | changes))


def halves(*shape):
    return torch.ones(shape, dtype=torch.float16)


ONE = torch.ones(1)
NO_PADDING = {"query_padding_size": None, "kv_padding_size": None}
ONE_QUERY = {"query": halves(2, 4, 1, 16), "atten_mask": None, **NO_PADDING}
UNREAD = [  # the operator and sample, what both calls change, the argument, and its value
    (FUSION, 1, {}, "sparse_mode", 3),
    (FUSION, 1, {}, "actual_seq_qlen", [3]),
    (FUSION, 1, {"keep_prob": 0.5}, "seed", 5),
    (SCORE, 0, {}, "key_rope_antiquant_scale", ONE),
    (SCORE, 0, {}, "block_size", 128),
    (SCORE, 0, {"actual_seq_lengths_kv": None, **NO_PADDING}, "kv_padding_size", ONE.long()),
    (SCORE, 0, ONE_QUERY, "query_padding_size", ONE.long()),
    (SCORE, 0, ONE_QUERY, "sparse_mode", 4),
    (SCORE, 1, {}, "antiquant_scale", torch.ones(2)),
    (RING, 0, {}, "input_softmax_layout", "TND"),
    (RING, 0, {}, "actual_seq_qlen", ONE.long()),
    ("atb::_npu_flash_attention_v2.out", 0, {}, "slopes", torch.rand(4)),
    ("atb::_npu_paged_attention_v2.out", 0, {"mask_type": 0, "mask": None}, "mask", halves(2, 4, 1, 20)),
]


@pytest.mark.parametrize(("name", "position", "changes", "argument", "value"), UNREAD)
def test_an_argument_that_the_chip_ignores_warns(name, position, changes, argument, value):
    torch.npu.manual_seed(0)
    expected = tensors(run(name, position, **changes))[0]
    torch.npu.manual_seed(0)
    with pytest.warns(UserWarning, match=f"{argument} has no effect"):
        assert torch.equal(tensors(run(name, position, **changes | {argument: value}))[0], expected)


REFUSED = [  # the operator and sample, the argument, a value that is refused, and one that is taken
    (f"{FUSION}_v2", 2, "key_rope", halves(7, 2, 4), halves(7, 2, 8)),
    (f"{FUSION}_grad_v2", 1, "numels", 8, 72),
    (f"{FUSION}_grad_v3", 1, "seed", torch.tensor([1, 2]), torch.tensor([1])),
    (SCORE, 0, "actual_shared_prefix_len", [3], []),
    (SCORE, 0, "antiquant_offset", torch.ones(2), None),
    (SCORE, 0, "kv_padding_size", torch.tensor([1, 1]), torch.tensor([1])),
    (SCORE, 1, "key_antiquant_scale", torch.ones(2, 32), torch.ones(3, 32)),
    (SCORE, 2, "value_shared_prefix", halves(1, 2, 2, 32).char(), halves(1, 2, 4, 32).char()),
    (f"{SCORE}_v2", 0, "actual_seq_kvlen", [3, 9], [2, 7]),
    (f"{SCORE}_v2", 0, "out_dtype", torch.bfloat16, torch.float16),
    (f"{SCORE}_v2", 0, "key_dtype", torch.bfloat16, torch.float16),
    (f"{SCORE}_v2", 1, "dequant_scale_key_dtype", torch.float16, torch.float32),
    ("npu::npu_incre_flash_attention", 0, "actual_seq_lengths", [6], [3]),
    ("atb::npu_multi_head_latent_attention", 0, "qk_descale", torch.ones(4), None),
    ("atb::npu_ring_mla", 0, "prev_lse", torch.ones(4, 5), None),
    ("atb::npu_self_attention_prefix_encoder", 0, "kv_seqlen", [2], [2, 3]),
]


@pytest.mark.parametrize("mode", [contextlib.nullcontext, DryRun])
@pytest.mark.parametrize(("name", "position", "argument", "refused", "twin"), REFUSED)
def test_a_refusal_names_its_argument_with_values_or_without(name, position, argument, refused, twin, mode):
    declared = SOURCES[name][0].operator
    sample = [each for source in SOURCES[name] for each in source.make()][position]
    bad, good = (samples.on_device(declared, sample | {argument: value}) for value in (refused, twin))
    with mode():
        assert tensors(call_operator(declared, good))
        with pytest.raises(RuntimeError, match=rf"\b{argument}\b"):
            call_operator(declared, bad)


@pytest.mark.parametrize("name", [f"{FUSION}_v3.out", f"{FUSION}_grad_v3.out"])
def test_out_holds_every_result(name):
    with pytest.raises(RuntimeError, match=r"out must hold \d tensors, but has 1"):
        run(name, out=[halves(5, 4, 16).npu()])


def test_padding_that_leaves_no_room_gives_zeros_only_when_decoding():
    with pytest.raises(RuntimeError, match="kv_padding_size, 2, leaves no room"):
        run(SCORE, kv_padding_size=torch.tensor([2]))
    out = run(SCORE, **ONE_QUERY | {"kv_padding_size": torch.tensor([2])})[0]
    assert not out[0].any() and out[1].any()


def test_sparse_modes_7_and_8_need_packed_sequences(monkeypatch):
    given = operands()

    def attend(mode):
        options = {"atten_mask": TRIANGLE.npu(), "sparse_mode": mode, "next_tockens": 0}
        return torch.ops.npu.npu_fusion_attention(*to_npu(given), 4, "BNSD", **options)[0]

    exact = attention(*given, discard=band(5, 7, high=2))
    assert_rounds_to(attend(4), exact)
    with pytest.raises(RuntimeError, match=r"\[npu_fusion_attention\.mode_layout\]"):
        attend(7)
    monkeypatch.setenv("NPUSIM_RULES", "off")
    assert_rounds_to(attend(7), exact)


def test_a_ring_merges_one_dtype(monkeypatch):
    expected, wider = run(RING, cur_attn_out=halves(3, 2, 32))[0], torch.ones(3, 2, 32)
    with pytest.raises(RuntimeError, match=r"\[npu_ring_attention_update\.same_dtype\]"):
        run(RING, cur_attn_out=wider)
    monkeypatch.setenv("NPUSIM_RULES", "off")
    assert torch.equal(run(RING, cur_attn_out=wider)[0], expected)


@pytest.mark.parametrize("name", [name for name, each in SOURCES.items() if each[0].operator.family == "attention"])
def test_tracing_leaves_the_first_size_of_the_first_tensor_symbolic(name):
    def faked(tensor):
        context = StatelessSymbolicContext([DimDynamic.DYNAMIC] * tensor.dim())
        return mode.from_tensor(tensor, symbolic_context=context)

    for source in SOURCES[name]:
        with on_chip(source.chip):
            for sample in source.make():
                arguments, mode = samples.on_device(source.operator, sample), FakeTensorMode(shape_env=ShapeEnv())
                with mode:
                    fakes = mapped(faked, torch.Tensor, arguments)
                    call_operator(source.operator, fakes)
                first = tensors(fakes)[0].shape
                assert not is_concrete_int(first[2 if "floyd" in name else 0])
                if sample.get("input_layout") == "BNSD" and sample["query"].shape[2] > 1:
                    assert not is_concrete_int(first[2])
