import itertools

import pytest
import torch
from formulas import call, refused
from support import assert_same_gradients, run_op
from torch.nn import functional
from torch.testing import assert_close

import torch_npu

BOXES = [[1, 1.0, 2.5, 9, 11], [0, 3, 0.5, 13, 7]]
ROIS = torch.tensor(BOXES)


def aligned(images, mode):
    """2 by 3 bins of 2 by 2 samples, at half scale."""
    pooled = []
    for image, x1, y1, x2, y2 in BOXES:
        extra, shift = mode == 1, 0.5 * (mode >= 2)
        x = (x1 + (torch.arange(6) + 0.5) / 6 * (x2 + extra - x1)) / 2 - shift
        y = (y1 + (torch.arange(4) + 0.5) / 4 * (y2 + extra - y1)) / 2 - shift
        grid = torch.stack(torch.meshgrid(x / 3 - 1, y / 2.5 - 1, indexing="xy"), -1)[None]
        samples = functional.grid_sample(images[[int(image)]], grid, padding_mode="border", align_corners=True)
        pooled.append(functional.avg_pool2d(samples, 2))
    return torch.cat(pooled)


@pytest.mark.parametrize("mode", range(4))
def test_roi_align(mode):
    images, grad = torch.randn(2, 3, 6, 7), torch.randn(2, 3, 2, 3)
    expected, pull = torch.func.vjp(lambda x: aligned(x, mode), images)
    assert_close(run_op("npu_roi_align", images, ROIS, 0.5, 2, 3, 2, mode), expected)
    assert_close(run_op("npu_roi_alignbk", grad, ROIS, images.shape, 3, 2, 0.5, 2, mode), pull(grad)[0])


def test_roi_align_refuses_a_missing_image():
    with pytest.raises(RuntimeError, match=r"rois must lie in \[0, 1\), but spans 0 to 1"):
        torch_npu.npu_roi_align(torch.ones(1, 1, 6, 7).npu(), ROIS.npu(), 0.5, 2, 2, 2, 0)


def test_position_sensitive_pooling():
    def plain(maps):
        bins = itertools.product(range(3), range(2), range(2))
        means = [maps[0, at, 1 + 2 * i : 3 + 2 * i, 3 * j : 3 + 3 * j].mean() for at, (_, i, j) in enumerate(bins)]
        return torch.stack(means).view(1, 3, 2, 2)

    maps, rois = torch.randn(1, 12, 6, 6), torch.tensor([0.0, 0, 2, 11, 9]).view(1, 5, 1)
    assert_close(run_op("npu_ps_roi_pooling", maps, rois, 0.5, 2, 3), plain(maps))
    assert_same_gradients(lambda x: torch_npu.npu_ps_roi_pooling(x, rois.npu(), 0.5, 2, 3), plain, maps)


def test_position_sensitive_pooling_takes_fewer_than_128_bins():
    def pool(bins):
        return torch_npu.npu_ps_roi_pooling(
            torch.ones(1, bins**2, 1, 1).npu(), torch.zeros(1, 5, 1).npu(), 0.5, bins, 1
        )

    assert pool(127).eq(1).all()
    with pytest.raises(RuntimeError, match="below 128"):
        pool(128)


def test_roi_align_names_misshapen_rois():
    images = torch.ones(2, 1, 6, 7)
    assert call("npu_roi_align", images, ROIS[:0], 0.5, 2, 2, 2, 0).shape == (0, 1, 2, 2)
    with refused("rois must have shape [_, 5], but has []"):
        call("npu_roi_align", images, torch.tensor(1.0), 0.5, 2, 2, 2, 0)
    with refused("spans 2 to 2"):  # although the region lies outside any image
        call("npu_roi_align", images, torch.tensor([[2.0, 90, 90, 99, 99]]), 0.5, 2, 2, 2, 0)


def test_position_sensitive_pooling_warns_of_a_missing_image_that_it_does_not_read(recwarn):
    def pool(image, corner):
        rois = torch.tensor([image, *[corner] * 4]).view(1, 5, 1)
        return call("npu_ps_roi_pooling", torch.ones(1, 1, 2, 2), rois, 1.0, 1, 1).item()

    assert pool(0, 9.0) == 0 and not any("npu_ps_roi_pooling.image" in str(each.message) for each in recwarn)
    with pytest.warns(UserWarning, match="npu_ps_roi_pooling.image"):
        assert pool(1, 9.0) == 0
    with refused("is in image 1, but the batch has 1"):
        pool(1, 0.0)
