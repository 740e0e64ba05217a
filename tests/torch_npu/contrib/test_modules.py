import numpy as np
import pytest
import torch
from support import assert_same_gradients
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

from torch_npu.contrib import module
from torch_npu.contrib.module import channel_shuffle
from torch_npu.contrib.module.multihead_attention import _MHAConfig

pytestmark = pytest.mark.filterwarnings("ignore:.*deprecated")


@pytest.mark.parametrize(("ours", "theirs"), [(module.Mish, nn.Mish), (module.Swish, nn.SiLU)])
def test_activations(ours, theirs):
    assert_same_gradients(ours(), theirs(), torch.randn(9))


def test_bilstm_is_a_bidirectional_lstm():
    ours, theirs = module.BiLSTM(3, 2), nn.LSTM(3, 2, bidirectional=True)
    theirs.load_state_dict(ours.fw_rnn.state_dict() | {f"{k}_reverse": v for k, v in ours.bw_rnn.state_dict().items()})
    assert_same_gradients(ours.npu(), lambda x: theirs(x)[0], torch.randn(4, 2, 3))


@pytest.mark.parametrize("split", [False, True])
def test_channel_shuffle(split):
    def plain(*branches):
        return functional.channel_shuffle(torch.cat(branches, 1), 2).chunk(1 + split, 1)

    branches = torch.randn(2, 1, 4, 2, 2)
    assert_same_gradients(module.ChannelShuffle(8, 2, split), plain, *branches)
    kind = channel_shuffle.IndexSelectHalfImplementation if split else channel_shuffle.IndexSelectFullImplementation
    order, inverse = torch.tensor([0, 4, 1, 5, 2, 6, 3, 7]).npu(), torch.tensor([[0, 2, 4, 6], [1, 3, 5, 7]]).npu()
    assert_same_gradients(lambda *x: kind.apply(*x, *order.chunk(1 + split), *inverse), plain, *branches)


def test_label_smoothing():
    loss, target = module.LabelSmoothingCrossEntropy(5, 0.2), torch.tensor([4, 0, 1])
    plain = nn.CrossEntropyLoss(label_smoothing=0.25)  # the same 0.05 for each wrong class
    assert_same_gradients(lambda x: loss(x, target.npu()), lambda x: plain(x, target), torch.randn(3, 5))


def test_focus():
    focus, x = module.Focus(1, 2, 3).eval(), torch.randn(1, 1, 4, 6)
    patches = functional.pixel_unshuffle(x, 2)[:, [0, 2, 1, 3]]
    expected = functional.conv2d(patches, focus.conv.conv.weight, padding=1) / (1 + 1e-5) ** 0.5
    assert_close(focus.npu()(x.npu()).cpu(), functional.leaky_relu(expected, 0.1))


def test_region_pooling():
    images = torch.randn(1, 4, 4, 6)
    align, rois = module.ROIAlign((2, 3), 1.0, 2), torch.tensor([[0.0, 0, 0, 6, 4]]).npu()
    assert_same_gradients(lambda x: align(x, rois), nn.AvgPool2d(2), images)
    pooled = module.PSROIPool(1, 1, 1.0, 1, 4)(images.npu(), rois[..., None])
    assert_close(pooled.cpu(), images.mean((2, 3), keepdim=True))
    with pytest.raises(ValueError, match="must be equal"):
        module.PSROIPool(3)


def test_deformable_convolution_starts_as_half_a_plain_one():
    conv = module.DCNv2(2, 3, 3, padding=1, bias=False)
    weight = conv.weight.detach().clone()
    assert_same_gradients(conv.npu(), lambda x: functional.conv2d(x, weight, padding=1) / 2, torch.randn(1, 2, 4, 4))


def test_deformable_offsets_are_y_then_x():
    conv = module.ModulatedDeformConv(1, 1, 1, pack=False).npu()
    nn.init.ones_(conv.weight)
    ramp = (10 * torch.arange(3.0)[:, None] + torch.arange(3)).expand(1, 1, 3, 3).npu()
    offset = torch.tensor([0.5, 0.25]).view(1, 2, 1, 1).repeat(1, 1, 3, 3).npu().requires_grad_()
    corner = conv((ramp, offset, torch.ones_like(ramp)))[0, 0, 0, 0]
    corner.backward()
    assert (corner.item(), offset.grad[0, :, 0, 0].tolist(), conv.bias.grad.item()) == (5.25, [10, 1], 1)


@pytest.mark.parametrize(
    ("kind", "enable"),
    [
        (module.NpuCachedDropout, "enable_dropout_ensemble"),
        (module.NpuFairseqDropout, "enable_dropout_ensemble"),
        (module.NpuDropPath, "enable_droppath_ensemble"),
    ],
)
def test_stocked_dropout_starts_in_the_second_pass(kind, enable, monkeypatch):
    monkeypatch.setattr(kind, "task_dict", {})
    model, x = nn.Sequential(kind(0.5), kind(0.5)), torch.ones(100, 2).npu()
    getattr(kind, enable)(model)
    first, second, third = (model(x) for _ in range(3))
    assert torch.equal(first, x) and second.unique().tolist() == [0, 4] and not torch.equal(second, third)
    assert torch.equal(*second.T) == (kind is module.NpuDropPath)


def test_pregenerated_dropout_needs_enabling(monkeypatch):
    monkeypatch.setattr(module.NpuPreGenDropout, "task_dict", {})
    dropout, x = module.NpuPreGenDropout(0.75), torch.ones(100).npu()
    with pytest.raises(RuntimeError, match="enable_dropout_ensemble"):
        dropout(x)
    module.NpuPreGenDropout.enable_dropout_ensemble(dropout)
    assert dropout(x).unique().tolist() == [0, 4]


def test_byte_mask_dropout():
    dropout, x = module.DropoutWithByteMask(), torch.ones(100).npu()
    assert dropout(x).unique().tolist() == [0, 2] and torch.equal(dropout.eval()(x), x)
    with pytest.raises(ValueError, match="in-place"):
        module.DropoutWithByteMask(inplace=True)(x)


def test_multihead_attention_loads_a_torch_checkpoint_and_agrees(monkeypatch):
    ours, theirs, x = module.MultiheadAttention(256, 16), nn.MultiheadAttention(256, 16), torch.randn(16, 256)
    state = theirs.state_dict()
    ours.upgrade_state_dict_named(state, "")
    ours.load_state_dict(state)
    arguments = *[x.half().npu()] * 3, 1, 16, 16, torch.zeros(1, 1, 16, 16).half().npu()
    with pytest.warns(UserWarning, match="set_fussion"):
        assert ours(*arguments) == (None, None)
    monkeypatch.setattr(_MHAConfig, "use_fussion_mha", True)
    assert_close(ours.half().npu()(*arguments)[0].cpu().float(), theirs(x, x, x)[0], atol=2e-3, rtol=0)


def test_transpose_for_scores_splits_the_heads():
    attention, x = module.MultiheadAttention(8, 2), torch.randn(6, 8)
    vars(attention).update(batch_size=2, squence_length=3, num_attention_heads=2, attention_head_size=4)
    assert_close(attention.transpose_for_scores(x.npu()).cpu(), x.view(2, 3, 2, 4).transpose(1, 2))


def test_prefetcher_ends_with_nones():
    batches = [(torch.tensor(1), torch.tensor(2)), (torch.tensor(3), torch.tensor(4))]
    prefetcher = module.Prefetcher(batches)
    assert_close([prefetcher.next() for _ in range(3)], [*((x.npu(), y.npu()) for x, y in batches), (None, None)])


def test_colour_jitter():
    image = np.uint8([[[100, 20, 60], [50, 50, 50]]])
    assert np.array_equal(module.FusedColorJitter()(image), image)
    assert np.array_equal(module.FusedColorJitter(brightness=(2, 2))(image), image * 2)
    assert module.FusedColorJitter(saturation=(0, 0))(image)[0, 0].tolist() == [48] * 3
    assert module.FusedColorJitter(hue=(0.5, 0.5))(image).tolist() == [[[0, 77, 37], [50, 50, 50]]]
    with pytest.raises(ValueError, match="hue must lie between"):
        module.FusedColorJitter(hue=(0, 1))


@pytest.mark.parametrize(
    ("kind", "dims"),
    [
        (module.FastBatchNorm1d, 1),
        (module.FastBatchNorm2d, 2),
        (module.FastBatchNorm3d, 3),
        (module.FastSyncBatchNorm, 2),
    ],
)
def test_fast_batch_norm_counts_in_int32(kind, dims):
    norm = kind(3).npu()
    assert_same_gradients(norm, getattr(nn, f"BatchNorm{dims}d")(3), torch.randn(4, 3, *[2] * dims))
    assert_close(norm.num_batches_tracked.cpu(), torch.tensor(1, dtype=torch.int32))
