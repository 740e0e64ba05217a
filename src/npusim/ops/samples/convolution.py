"""Samples of the convolutions."""

import torch

from npusim.ops.samples import Calls, call, floats, samples, scales

_ALL = [True] * 3
_PLANE = [2, 1], [1, 0], [1, 2], 2  # stride, padding, dilation and groups
_VOLUME = [1] * 3, [0] * 3, [1] * 3, 1
_PLANE_TRANSPOSED = [1, 0], [1, 0], [2, 1], [1, 2], 2  # padding, output_padding, stride, dilation and groups
_VOLUME_TRANSPOSED = [0] * 3, [0] * 3, [1] * 3, [1] * 3, 1
_DEFORMED = [2, 3], [1, 1, 2, 1], [1, 0, 2, 0], [1, 1, 1, 2], 1, 2


@samples("npu_conv2d", "npu_convolution")
def _plane() -> Calls:
    yield call(floats(2, 4, 5, 5), floats(6, 2, 2, 2), floats(6), *_PLANE)


@samples("npu_conv3d", "npu_convolution")
def _volume() -> Calls:
    yield call(scales(2, 2, 3, 3, 3), scales(4, 2, 2, 2, 2), None, *_VOLUME)


@samples("npu_conv2d.out")
def _plane_out() -> Calls:
    yield call(floats(2, 4, 5, 5), floats(6, 2, 2, 2), None, *_PLANE, out=floats(2, 6, 3, 3))


@samples("npu_conv3d.out")
def _volume_out() -> Calls:
    yield call(floats(2, 2, 3, 3, 3), floats(4, 2, 2, 2, 2), floats(4), *_VOLUME, out=floats(0))


@samples("npu_conv_transpose2d", "npu_convolution_transpose")
def _transposed() -> Calls:
    yield call(floats(2, 4, 3, 3), floats(4, 3, 2, 2), floats(6), *_PLANE_TRANSPOSED)


@samples("npu_conv2d_backward", "npu_convolution_backward")
def _plane_backward() -> Calls:
    yield call(floats(2, 4, 5, 5), floats(2, 6, 3, 3), floats(6, 2, 2, 2), *_PLANE, _ALL)


@samples("npu_conv3d_backward")
def _volume_backward() -> Calls:
    yield call(floats(2, 2, 3, 3, 3), floats(2, 4, 2, 2, 2), floats(4, 2, 2, 2, 2), *_VOLUME, [False, True, False])


@samples("npu_conv_transpose2d_backward", "npu_convolution_transpose_backward")
def _transposed_backward() -> Calls:
    yield call(floats(2, 4, 3, 3), floats(2, 6, 5, 5), floats(4, 3, 2, 2), *_PLANE_TRANSPOSED, _ALL)


@samples("npu_conv_transpose3d_backward")
def _volume_transposed_backward() -> Calls:
    yield call(floats(2, 4, 2, 2, 2), floats(2, 2, 3, 3, 3), floats(4, 2, 2, 2, 2), *_VOLUME_TRANSPOSED, _ALL)


@samples("slow_conv_transpose2d_backward")
def _slow_transposed_backward() -> Calls:
    yield call(floats(2, 6, 5, 5), floats(2, 4, 3, 3), floats(4, 6, 2, 2), [2, 2], [2, 1], [1, 0], [1, 0], [1, 2], _ALL)


@samples("slow_conv_dilated2d_backward")
def _slow_dilated_backward() -> Calls:
    yield call(floats(6, 3, 3), floats(4, 5, 5), floats(6, 4, 2, 2), [2, 2], *_PLANE[:3], _ALL)


@samples("_conv_depthwise2d_backward")
def _depthwise_backward() -> Calls:
    yield call(floats(2, 4, 3, 3), floats(2, 4, 5, 5), floats(4, 1, 2, 2), [2, 2], *_PLANE[:3], [True, True])


@samples("npu_deformable_conv2d")
def _deformable() -> Calls:
    yield call(scales(2, 4, 5, 5), scales(3, 4, 2, 3), scales(2, 36, 3, 3), scales(3), *_DEFORMED)
    yield call(floats(2, 4, 5, 5), floats(3, 4, 2, 3), floats(2, 24, 3, 3), None, *_DEFORMED, False)


@samples("npu_deformable_conv2dbk")
def _deformable_backward() -> Calls:
    shapes = (2, 4, 5, 5), (2, 3, 3, 3), (2, 4, 6, 9), (3, 4, 2, 3), (2, 36, 3, 3)
    yield call(*map(torch.randn, shapes), *_DEFORMED)
