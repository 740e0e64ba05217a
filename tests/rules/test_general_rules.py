"""The rules that are about no single operator, each from both sides."""

import warnings

import pytest
import torch
import torch.nn.functional as F

import torch_npu
from npusim.rules import notices

pytestmark = pytest.mark.filterwarnings("error:.*fall back")


def nz(tensor):
    return torch_npu.npu_format_cast(tensor.npu(), torch_npu.Format.FRACTAL_NZ)


@pytest.mark.parametrize(
    "call",
    [
        lambda x, layout: x.to(memory_format=layout),
        lambda x, layout: x.contiguous(memory_format=layout),
        lambda x, layout: torch.empty(x.shape, device="npu", memory_format=layout).copy_(x),
    ],
)
@pytest.mark.parametrize(("rank", "layout"), [(4, torch.channels_last), (5, torch.channels_last_3d)])
def test_channels_last_is_refused(call, rank, layout):
    values = torch.randn([2] * rank)
    with pytest.raises(RuntimeError, match=r"\[channels-last\]"):
        call(values.npu(), layout)
    assert torch.equal(call(values.npu(), torch.contiguous_format).cpu(), values)


def test_a_tensor_that_is_channels_last_already_may_say_so():
    values = torch.randn(2, 2, 2, 3).npu().permute(0, 3, 1, 2)
    assert values.contiguous(memory_format=torch.channels_last) is values


@pytest.mark.parametrize("copy", [torch.clone, lambda x: x.half(), lambda x: x.mT.reshape(-1), lambda x: x.mT.cpu()])
def test_copies_refuse_nine_dimensions(copy):
    values = torch.randn([2] * 9)
    with pytest.raises(RuntimeError, match=r"\[rank-limit\]"):
        copy(values.npu())
    assert torch.equal(copy(values.npu()[0]).cpu(), copy(values[0]))


def test_nine_dimensions_may_be_viewed_and_transferred():
    values = torch.randn([2] * 9)
    assert torch.equal(values.npu().flatten().view(values.shape).to("npu:1").cpu(), values)


def test_a_whole_operator_may_pass_through_nine_dimensions():
    values = torch.randn([2] * 8)
    assert torch.equal(values.npu().repeat_interleave(2, 0).cpu(), values.repeat_interleave(2, 0))


def test_a_transfer_that_does_not_block_casts_on_the_device(use_chip):
    use_chip("910A")
    with pytest.raises(RuntimeError, match=r"\[bfloat16-cast\]"):
        torch.ones(2).to("npu", torch.bfloat16, non_blocking=True)
    assert torch.ones(2, dtype=torch.bfloat16).npu().clone().cpu().tolist() == [1, 1]


@pytest.mark.parametrize(
    ("rule", "call"),
    [
        ("float64-stable-sort", lambda x: x.sort(stable=True).values),
        ("float64-bilinear", lambda x: F.interpolate(x[None, None], scale_factor=2, mode="bilinear")),
    ],
)
def test_operators_that_refuse_float64_themselves(rule, call):
    values = torch.randn(2, 3)
    with pytest.raises(RuntimeError, match=rf"\[{rule}\]"):
        call(values.double().npu())
    torch.testing.assert_close(call(values.npu()).cpu(), call(values))


@pytest.mark.parametrize(
    ("reported", "call"),
    [
        ("aten::fmax.out", lambda x: torch.fmax(x, x.T)),
        ("aten::lgamma.out", lambda x: x.clone().lgamma_()),
        ("aten::huber_loss", lambda x: F.huber_loss(x, x.T)),
        ("aten::linalg_inv_ex.inverse", torch.linalg.inv),
    ],
)
def test_a_fallback_warns_once_and_gives_the_answer(reported, call):
    values = torch.rand(3, 3) + torch.eye(3)
    with pytest.warns(
        UserWarning, match=f"CAUTION: The operator '{reported}' .* fall back to run on the CPU"
    ) as caught:
        results = [call(values.npu()) for _ in range(2)]
    assert [warning.filename for warning in caught] == [__file__]
    torch.testing.assert_close(results[1].cpu(), call(values))


def on(x, module):
    return module.to(x.device)


@pytest.mark.parametrize(
    "call",
    [
        torch.inverse,
        lambda x: torch.slogdet(x)[1],
        lambda x: torch.linalg.cholesky(x @ x.T),
        lambda x: F.scaled_dot_product_attention(*[x[None, None]] * 3),
        lambda x: torch._weight_norm(x, x[:, :1], 0),
        lambda x: on(x, torch.nn.GRUCell(4, 4))(x),
        lambda x: on(x, torch.nn.LSTMCell(4, 4))(x)[0],
        lambda x: on(x, torch.nn.GRU(4, 4))(x)[0],
        lambda x: on(x, torch.nn.LSTM(4, 4))(x)[0],
        lambda x: on(x, torch.nn.BatchNorm1d(4))(x),
        lambda x: on(x, torch.nn.RMSNorm(4))(x),
        lambda x: on(x, torch.nn.TransformerEncoderLayer(4, 2, 8))(x),
        lambda x: torch.stft(x.flatten(), 4, window=x[0].detach(), return_complex=True).real,
        lambda x: torch.cdist(x, x + 1),
        lambda x: torch.fft.fftshift(torch.fft.fft(x)).abs(),
    ],
)
def test_an_operator_with_a_kernel_is_not_blamed_for_our_way_of_computing_it(call):
    values = (torch.rand(4, 4) + 2 * torch.eye(4)).npu().requires_grad_()
    call(values).square().sum().backward()
    assert values.grad.isfinite().all()
    assert not any("fall back" in message for message in notices._warned)


@pytest.mark.parametrize("call", [torch.nansum, lambda x: torch._foreach_neg([x])[0]])
def test_an_operator_with_only_an_aclnn_kernel_refuses_private_formats(internal_formats, call):
    values = torch.randn(4, 4)
    with pytest.raises(RuntimeError, match=r"(?s)do not support internal format.*\[private-format\]"):
        call(nz(values))
    torch.testing.assert_close(call(torch_npu.npu_format_cast(nz(values), 2)).cpu(), call(values))


@pytest.mark.parametrize("chip", ["910A", "310P"])
def test_default_training_on_older_chips_keeps_private_weights_from_foreach(use_chip, chip):
    use_chip(chip)
    layer = torch.nn.Conv2d(1, 1, 1, bias=False).npu()
    before = layer.weight.item()
    layer(torch.ones(1, 1, 1, 1).npu()).sum().backward()
    with pytest.raises(RuntimeError, match=r"(?s)_foreach_norm.*\[private-format\]"):  # as in ultralytics#22270
        torch.nn.utils.clip_grad_norm_(layer.parameters(), 10)
    torch.nn.utils.clip_grad_norm_(layer.parameters(), 10, foreach=False)
    torch.optim.SGD(layer.parameters(), lr=1).step()
    assert layer.weight.item() == pytest.approx(before - 1)
    with pytest.raises(RuntimeError, match=r"\[private-format\]"):
        torch.optim.SGD(layer.parameters(), lr=1, foreach=True).step()


def test_the_950_takes_private_formats_only_in_products(internal_formats, use_chip):
    values = torch.ones(4, 4, dtype=torch.float16)
    assert torch.equal((nz(values) + 1).cpu(), values + 1)
    use_chip("950")
    with pytest.raises(RuntimeError, match=r"(?s)only support aclnn operator.*\[private-format-950\]"):
        nz(values) + 1
    assert torch.equal((values.npu() @ nz(values)).cpu(), values * 4)


@pytest.mark.parametrize(
    ("chip", "setting", "saturates"),
    [
        ("910A", {}, True),
        ("310P", {}, True),
        ("310B", {}, True),
        ("910B", {}, False),
        ("950", {"INF_NAN_MODE_FORCE_DISABLE": "1"}, False),
        ("910B", {"INF_NAN_MODE_FORCE_DISABLE": "1"}, True),
        ("910A", {"NPUSIM_DISABLE": "float16-saturation"}, False),
    ],
)
def test_float16_saturates_only_on_the_chips_that_do(use_chip, monkeypatch, chip, setting, saturates):
    for variable, value in setting.items():
        monkeypatch.setenv(variable, value)
    use_chip(chip)
    values = torch.tensor([12.0, -1.0], dtype=torch.float16).npu()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        found = [values.exp()[0].item(), values.sqrt()[1].item(), values.clone().mul_(-60000)[0].item()]
    expected = [65504.0, 0.0, -65504.0] if saturates else [torch.inf, torch.nan, -torch.inf]
    torch.testing.assert_close(found, expected, equal_nan=True, rtol=0, atol=0)


def test_a_saturating_chip_still_moves_and_detects_an_uploaded_infinity(use_chip):
    use_chip("910A")
    values = torch.tensor([torch.inf, 1.0], dtype=torch.float16).npu()
    assert values.flip(0).tolist() == [1, torch.inf]
    assert values.isfinite().tolist() == [False, True]
