import itertools

import pytest
import torch
from support import assert_same_gradients, run_op
from torch.nn import functional
from torch.testing import assert_close

import torch_npu

SETTINGS = [2, 3], [1, 1, 2, 1], [1, 0, 2, 0], [1, 1, 1, 2], 1, 2


def by_grid_sample(image, weight, offset, bias):
    """One tap and one deformable group at a time, for `SETTINGS`."""
    dx, dy, gain = offset.view(1, 3, 2, 2, 3, 3, 3).unbind(1)
    total = bias[:, None, None]
    for group, i, j in itertools.product(range(2), range(2), range(3)):
        y = torch.arange(3)[:, None] * 2 - 1 + i + dy[:, group, i, j]
        x = torch.arange(3) - 2 + j * 2 + dx[:, group, i, j]
        channels = slice(2 * group, 2 * group + 2)
        samples = functional.grid_sample(image[:, channels], torch.stack([x, y], -1) / 2 - 1, align_corners=True)
        total = total + torch.einsum("nchw,oc->nohw", samples * gain[:, group, i, j], weight[:, channels, i, j])
    return total


def test_result_and_gradients():
    operands = torch.randn(1, 4, 5, 5), torch.randn(3, 4, 2, 3), torch.randn(1, 36, 3, 3), torch.randn(3)
    assert_close(run_op("npu_deformable_conv2d", *operands, *SETTINGS)[0], by_grid_sample(*operands))
    assert_same_gradients(
        lambda *x: torch_npu.npu_deformable_conv2d(*x, *SETTINGS)[0], by_grid_sample, *operands, atol=1e-4, rtol=1e-5
    )


def plain(kernel, offset_channels):
    operands = torch.ones(1, 1, 1, kernel), torch.ones(1, 1, 1, kernel), torch.zeros(1, offset_channels, 1, 1)
    settings = [1, kernel], [1] * 4, [0] * 4
    return run_op("npu_deformable_conv2d", *operands, None, *settings, modulated=False, opcheck=())[0].item()


def test_kernel_size_limit_and_offset_shape():
    assert plain(2048, 4096) == 2048
    with pytest.raises(RuntimeError, match="at most 2048 taps"):
        plain(2049, 4098)
    with pytest.raises(RuntimeError, match="offset must have shape"):
        plain(2, 6)


def test_backward_refuses_an_empty_gradient_unless_the_batch_is_empty():
    def backward(batch, grad_batch):
        shapes = (batch, 4, 5, 5), (grad_batch, 3, 3, 3), (batch, 4, 6, 9), (3, 4, 2, 3), (batch, 36, 3, 3)
        return run_op("npu_deformable_conv2dbk", *map(torch.ones, shapes), *SETTINGS, opcheck=())

    assert_close(backward(0, 0)[1], torch.zeros(3, 4, 2, 3))
    with pytest.raises(RuntimeError, match="grad_output must have shape"):
        backward(1, 0)
