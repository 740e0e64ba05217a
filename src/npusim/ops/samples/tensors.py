"""Samples of the operators that move, select or pack elements."""

import torch
from torch import Tensor

from npusim.ops.samples import Calls, call, floats, integers, listed, samples


def _singles(*shape: int) -> Tensor:
    return floats(*shape, dtype=torch.float32)


def _copies(name: str, *settings: tuple[object, ...]) -> None:
    """The samples of an operator on one tensor, and of its `out` form."""
    samples(name)(lambda: [call(floats(2, 3, 4), *each) for each in settings])
    samples(f"{name}.out")(lambda: [call(floats(2, 3, 4), *settings[0], out=floats(0))])


_copies("npu_transpose", ([2, 0, 1],), ([0, -1, 1], False))
_copies("npu_reshape", ([4, 6],))
_copies("npu_broadcast", ([2, 2, 3, 4],))
_copies("npu_slice", ([1, 0, 1], [1, 2, 3]))
_copies("npu_stride_copy", ([2, 2], [1, 5], 3))
_copies("npu_sort_v2", (), (-1, True))


@samples("npu_confusion_transpose")
def _confusion_transpose() -> Calls:
    yield call(floats(2, 3, 4), [2, 0, 1], [8, 3], True)
    yield call(floats(6, 4), [2, 0, 1], [2, 3, 4], False)


@samples("npu_confusion_transpose_backward")
def _confusion_transpose_backward() -> Calls:
    yield call(floats(8, 3), [2, 0, 1], [2, 3, 4], False)
    yield call(floats(4, 2, 3), [2, 0, 1], [6, 4], True)


@samples("npu_pad")
def _pad() -> Calls:
    yield call(floats(2, 3, 4), [1, 0, 0, 2])


@samples("npu_stride_add")
def _stride_add() -> Calls:
    yield call(floats(1, 20, 2, 2), floats(1, 32, 2, 2), 1, 0, 1)


@samples("npu_view_copy", "copy_memory_")
def _copy_into() -> Calls:
    yield call(floats(4, 3).t(), floats(3, 4), False)


@samples("one_")
def _one() -> Calls:
    yield call(floats(2, 3))


@samples("npu_scatter_nd_update", "npu_scatter_nd_update_")
def _scatter_nd_update() -> Calls:
    yield call(floats(3, 4, 5), listed([[2, 1], [-1, -1], [0, 3]]), floats(3, 5))


@samples("scatter_update", "scatter_update_")
def _scatter_update() -> Calls:
    yield call(floats(2, 3, 5, 4), listed([3, 0]), floats(2, 3, 2, 4), -2)
    yield call(floats(3, 4), listed([[2, 2]], torch.int64), floats(1, 2), 1)


@samples("npu_scatter_list", "npu_scatter_list_")
def _scatter_list() -> Calls:
    yield call([floats(4, 3), floats(4, 3)], listed([1, 2]), floats(2, 2, 3))
    yield call([floats(3, 4)], listed([[3, 1]]), floats(1, 3, 2), listed([1], torch.uint8), "update", -1)


@samples("npu_scatter")
def _scatter() -> Calls:
    yield call(floats(2, 3), listed([1, 0, 1]), floats(3), 0)
    yield call(floats(2, 3), listed([[2], [0]]), floats(2, 1), -1)


@samples("_npu_index_add", "_npu_index_add_")
def _index_add() -> Calls:
    yield call(floats(3, 4), listed([[0, 2], [2, 2]]), floats(2, 2, 4), alpha=2)


@samples("npu_masked_fill_range")
def _masked_fill_range() -> Calls:
    for axis in (-1, 0):
        yield call(floats(3, 4), listed([[0, 1], [1, 2]]), listed([[2, 2], [3, 3]]), floats(2), axis)


@samples("npu_gather_sparse_index")
def _gather_sparse_index() -> Calls:
    yield call(floats(5, 3), integers(2, 2, high=5))


@samples("npu_gather_sparse_index_backward")
def _gather_sparse_index_backward() -> Calls:
    yield call(floats(2, 2, 3), [5, 3], integers(2, 2, high=5))


@samples("npu_max.dim", "npu_min.dim")
def _extremum() -> Calls:
    yield call(floats(3, 4), 0)
    yield call(floats(2, 3, 4), -1, True)


@samples("npu_max_backward", "npu_min_backward")
def _extremum_backward() -> Calls:
    yield call(floats(4), 0, integers(4, high=3), [3, 4], False)
    yield call(floats(3, 1), -1, integers(3, 1, high=4), [3, 4], True)


@samples("npu_one_hot")
def _one_hot() -> Calls:
    yield call(integers(2, 3, high=4), -1, 4)
    yield call(integers(3, high=4), 0, 4, 3.0, 0.5)


@samples("npu_sign_bits_pack")
def _sign_bits_pack() -> Calls:
    yield call(floats(10), 2)


@samples("npu_sign_bits_unpack")
def _sign_bits_unpack() -> Calls:
    yield call(integers(3, high=256, dtype=torch.uint8), 2, torch.float16)


def _hans_buffers() -> dict[str, Tensor]:
    sizes = {"pdf": 256, "mantissa": 8192, "fixed": 256, "var": 160_000}
    return {name: torch.zeros(size, dtype=torch.int32) for name, size in sizes.items()}


@samples("npu_hans_encode.out")
def _hans_encode() -> Calls:
    yield call(floats(128, 256), True, **_hans_buffers())


@samples("npu_hans_decode.out")
def _hans_decode() -> Calls:
    yield call(**_hans_buffers(), out=floats(128, 256))


@samples("npu_gather_backward")
def _gather_backward() -> Calls:
    yield call(floats(2, 3), [2, 4], 1, integers(2, 3, high=4, dtype=torch.int64), False)


@samples("npu_renorm_backward")
def _renorm_backward() -> Calls:
    for p in (2, torch.inf):
        yield call(floats(4, 3), floats(4, 3), p, 1, 1.0)


@samples("repeat_interleave_backward_int")
def _repeat_by_number() -> Calls:
    yield call(floats(12), floats(2, 3), 2)
    yield call(floats(2, 9), floats(2, 3), 3, -1)


@samples("repeat_interleave_backward_tensor")
def _repeat_by_tensor() -> Calls:
    yield call(floats(2, 5), floats(2, 3), listed([2, 0, 3], torch.int64), 1)


@samples("fft_r2c_backward")
def _fft_r2c_backward() -> Calls:
    yield call(floats(3, 4, dtype=torch.complex64), [0, 1], 0, True, 6)
    yield call(floats(3, 4, dtype=torch.complex64), [0], 1, False, 3)


@samples("fft_c2r_backward")
def _fft_c2r_backward() -> Calls:
    yield call(_singles(3, 6), [0, -1], 2)


@samples("stft_backward")
def _stft_backward() -> Calls:
    yield call(floats(2, 5, 5, dtype=torch.complex64), _singles(2, 21), 8, 3, 6, _singles(6), True, True, True)
    yield call(_singles(5, 3, 2), _singles(12), 8)
