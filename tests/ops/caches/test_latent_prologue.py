import pytest
import torch
from formulas import assert_near, bfloat, call, exact, half, ints, refused, rms, rotated
from support import run_op

pytestmark = pytest.mark.filterwarnings("ignore:.*deprecated")

SLOTS = torch.tensor([5, 0, 18])
V3 = "npu_mla_prolog_v3_functional"


@pytest.fixture
def inputs():
    """Three tokens of 64 features, a query of rank 32, and two heads of 16 and 64 rotated features."""
    weights = bfloat(64, 32) / 8, bfloat(32, 160) / 8, bfloat(2, 16, 512) / 8, bfloat(64, 576) / 8
    return [bfloat(3, 64), *weights, bfloat(32), bfloat(512), bfloat(3, 64).tanh(), bfloat(3, 64).tanh()]


def prologue(inputs):
    """The query, its rotated part, the latent and the rotated key."""
    x, down, up, absorb, joint, query_gamma, latent_gamma, sin, cos = exact(inputs)
    heads, keys = (rms(x @ down, query_gamma, 1e-5) @ up).reshape(3, 2, 80), x @ joint
    query = (heads[:, :, None, :16] @ absorb)[:, :, 0]
    query_rope = rotated(heads[..., 16:], cos[:, None], sin[:, None], "interleave-half")
    return (
        query,
        query_rope,
        rms(keys[:, :512], latent_gamma, 1e-5),
        rotated(keys[:, 512:], cos, sin, "interleave-half"),
    )


def caches(dtype=torch.bfloat16):
    return torch.zeros(2, 16, 1, 512, dtype=dtype), torch.zeros(2, 16, 1, 64).bfloat16()


def stored(cache):
    return cache.reshape(32, -1)[SLOTS]


def assert_quantised(found, expected):
    """The error is that of a few roundings to 8 bits."""
    for ours, theirs in zip(found, expected, strict=True):
        assert (ours.double() - theirs).norm() < 0.06 * theirs.norm()


def test_every_version(inputs):
    expected = prologue(inputs)
    for name in ("npu_mla_prolog", "npu_mla_prolog_v2"):
        found = call(name, *inputs, SLOTS, *caches())
        assert_near([*found[:2], *map(stored, found[2:4])], expected)
    assert_near(run_op("npu_mla_prolog_v3", *inputs, *caches(), cache_index=SLOTS)[:2], expected[:2])
    found = run_op(V3, *inputs, *caches(), cache_index=SLOTS, cache_mode="PA_NZ")
    assert_near([stored(cache.reshape(2, -1, 16, 16).transpose(1, 2)) for cache in found[5:]], expected[2:])


def test_other_cache_modes(inputs):
    latent = prologue(inputs)[2]
    assert_near(call(V3, *inputs, bfloat(3, 1, 512), bfloat(3, 1, 64), cache_mode="TND")[5][:, 0], latent)
    blocks = {"cache_mode": "PA_BLK_BSND", "cache_index": torch.tensor([1, 0]), "actual_seq_len": ints(2, 3)}
    assert_near(call(V3, *inputs, *caches(), **blocks)[5].reshape(32, -1)[[16, 17, 0]], latent)


def to_bytes(tensor, dim, dtype):
    scale = tensor.float().abs().amax(dim, keepdim=True) / 127
    return (tensor / scale).round().to(dtype), scale


def quantised(inputs, dtype):
    """The inputs with the token and three projections in 8 bits, their scales, and what they now stand for."""
    codes, scales, meant = list(inputs), {"cache_index": SLOTS}, list(inputs)
    for position, name in ((0, "x"), (1, "w_dq"), (2, "w_uq_qr"), (4, "w_dkv_kr")):
        codes[position], scale = to_bytes(inputs[position], int(name == "x"), dtype)
        scales[f"dequant_scale_{name}"], meant[position] = scale, codes[position].float() * scale
    return codes, scales, prologue(meant)


@pytest.mark.parametrize(("chip", "dtype", "mode"), [("910B", torch.int8, 2), ("950", torch.float8_e4m3fn, 4)])
def test_quantised_weights(inputs, use_chip, chip, dtype, mode):
    use_chip(chip)
    codes, scales, expected = quantised(inputs, dtype)
    found = call(V3, *codes, *caches(), weight_quant_mode=mode, **scales)
    assert_quantised([*found[:2], *map(stored, found[5:])], expected)


def test_a_cache_quantised_per_tensor_quantises_the_query(inputs):
    codes, scales, expected = quantised(inputs, torch.int8)
    modes = {"weight_quant_mode": 2, "kv_cache_quant_mode": 1, "query_quant_mode": 1}
    query, rope, scale, _, _, cache, _ = call(
        V3, *codes, *caches(torch.int8), quant_scale_ckv=torch.tensor([16.0]), **modes, **scales
    )
    assert_quantised([query * scale, rope * scale / 16, stored(cache) / 16], expected[:3])


def test_a_cache_quantised_per_tile_holds_its_rope_and_scales(inputs):
    codes, scales, expected = quantised(inputs, torch.int8)
    modes = {"weight_quant_mode": 2, "kv_cache_quant_mode": 3, "ckvkr_repo_mode": 1, "quant_scale_repo_mode": 1}
    rows = stored(call(V3, *codes, torch.zeros(2, 16, 1, 656, dtype=torch.int8), bfloat(0), **modes, **scales)[5])
    latent = rows[:, :512] * rows[:, 640:].view(torch.float32).repeat_interleave(128, 1)
    assert_quantised([latent, rows[:, 512:640].view(torch.bfloat16)], expected[2:])


def test_refusals(inputs):
    with refused("cache_index must be given"):
        call(V3, *inputs, *caches())
    with refused("weight_uq_qr must hold int8"):
        call(V3, *inputs, *caches(), cache_index=SLOTS, weight_quant_mode=1)
    inputs[3], inputs[4], inputs[6] = inputs[3][..., :256], inputs[4][:, :320], inputs[6][:256]
    with refused("[npu_mla_prolog_v3.sizes]"):
        call(V3, *inputs, *caches(), cache_index=SLOTS)


@pytest.mark.parametrize("mode", ["per_tensor_quant_asymm", "per_token_quant_symm"])
def test_atb_preprocess(mode):
    (down, down_scale), (up, up_scale) = (to_bytes(half(*shape) / 8, 1, torch.int8) for shape in ((608, 64), (160, 32)))
    x, absorb, cos, sin = half(3, 64), half(2, 16, 512) / 8, half(3, 64), half(3, 64)
    gammas, betas = [half(size).tanh() for size in (64, 32, 512)], [half(size) / 8 for size in (64, 32)]
    merged = (rms(exact(x), gammas[0], 1e-5) + betas[0]) @ exact(down * down_scale).T
    heads = ((rms(merged[:, 576:], gammas[1], 1e-5) + betas[1]) @ exact(up * up_scale).T).reshape(3, 2, 80)
    query, query_rope = (
        (heads[:, :, None, :16] @ exact(absorb))[:, :, 0],
        rotated(heads[..., 16:], cos[:, None], sin[:, None]),
    )
    expected = query, rms(merged[:, :512], gammas[2], 1e-5), query_rope, rotated(merged[:, 512:576], cos, sin)

    step = 1 / 32 if mode == "per_tensor_quant_asymm" else 1
    first, second = (
        (gammas[0], betas[0], down, down_scale[:, 0] * step),
        (gammas[1], betas[1], up, up_scale[:, 0] * step),
    )
    empty = [cache.half() for cache in caches()]
    arguments = x, *first, *second, gammas[2], cos, sin, absorb, *empty, SLOTS.int()
    options = {
        "quant_mode": mode,
        "quant_scale0": torch.tensor([step]).half(),
        "quant_scale1": torch.tensor([step]).half(),
    }
    outputs = {
        "q_out0": half(3, 2, 512),
        "kv_cache_out0": empty[0],
        "q_out1": half(3, 2, 64),
        "kv_cache_out1": empty[1],
    }
    if mode == "per_token_quant_symm":
        with pytest.warns(UserWarning, match="quant_scale. has no effect"):
            call("atb::npu_mla_preprocess", *arguments, **options)
    for found in (
        run_op("atb::npu_mla_preprocess", *arguments, **options),
        call("atb::npu_mla_preprocess.out", *arguments, **options, **outputs),
    ):
        assert_quantised([found[0], stored(found[1]), found[2], stored(found[3])], expected)


@pytest.mark.parametrize("name", ["dequant_scale_x", "quant_scale_ckv", "smooth_scales_cq", "k_nope_clip_alpha"])
def test_a_scale_that_the_modes_do_not_read_is_refused(inputs, name):
    with refused(f"{name} has no use"):
        call(V3, *inputs, *caches(), cache_index=SLOTS, **{name: torch.ones(1)})


def test_tile_size_warns_without_tiles(inputs):
    with pytest.warns(UserWarning, match="tile_size has no effect"):
        call(V3, *inputs, *caches(), cache_index=SLOTS, tile_size=64)


def test_modes_that_the_chip_lacks_are_computed_without_their_rules(inputs, request):
    codes, scales, expected = quantised(inputs, torch.int8)
    index = scales.pop("cache_index")
    modes = {"weight_quant_mode": 2, "kv_cache_quant_mode": 1, "quant_scale_ckv": torch.tensor([16.0])}
    with refused("[npu_mla_prolog_v3.modes]"):
        call(V3, *codes, *caches(torch.int8), cache_index=index, **modes, **scales)
    with refused("[npu_mla_prolog.int8_tokens]"):
        call("npu_mla_prolog", *codes, index, *caches(), **scales)
    request.getfixturevalue("rules_off")
    found = call(V3, *codes, *caches(torch.int8), cache_index=index, **modes, **scales)
    assert_quantised([*found[:2], stored(found[5]) / 16], expected[:3])
    assert_quantised(call("npu_mla_prolog", *codes, index, *caches(), **scales)[:2], expected[:2])


def test_mx_weights(inputs, on_950):
    codes, scales = list(inputs), {}
    for position, name in ((0, "x"), (1, "w_dq"), (2, "w_uq_qr"), (4, "w_dkv_kr")):
        codes[position] = (inputs[position] * 8).to(torch.float8_e4m3fn)
        inputs[position] = codes[position].float() / 8
        rows, inner = (inputs[position] if name == "x" else inputs[position].T).shape
        scales[f"dequant_scale_{name}"] = torch.full((rows, inner // 32), 1 / 8).to(torch.float8_e8m0fnu)
    found = call(V3, *codes, *caches(), cache_index=SLOTS, weight_quant_mode=3, **scales)
    assert_quantised([*found[:2], *map(stored, found[5:])], prologue(inputs))
