from functools import partial

import pytest
import torch
from formulas import refused

import torch_npu
from torch_npu import Format, get_npu_format, get_storage_size

NZ, ND = Format.FRACTAL_NZ, Format.ND


@pytest.mark.parametrize("unset", [(), (-1,), (-1, -1)])
def test_every_private_cast_tiles_a_matrix(internal_formats, unset):
    values = torch.randn(3, 5).half()
    tiled = torch.ops.npu._npu_format_cast(values.npu(), NZ, *unset)
    assert (get_npu_format(tiled), get_storage_size(tiled)) == (NZ, 16 * 16)
    assert torch.equal(tiled.cpu(), values)


def test_a_second_tensor_gives_the_format_or_the_values(internal_formats):
    values, tiled = torch.randn(3, 5).half(), torch_npu.npu_format_cast(torch.zeros(3, 5).half().npu(), NZ)
    cast = torch.ops.npu.npu_format_cast.Tensor(values.npu(), tiled)
    assert torch.ops.npu.npu_format_cast_.default(tiled, values.npu()) is tiled
    for result in (cast, tiled):
        assert get_npu_format(result) == NZ and torch.equal(result.cpu(), values)


def test_the_unsafe_factory_heeds_the_ban_on_internal_formats():
    tensor = torch.ops.npu.unsafe_empty_with_format([17, 5], dtype=torch.float16, device="npu", acl_format=NZ)
    assert get_npu_format(tensor) == ND


@pytest.mark.parametrize(
    "empty", [torch.ops.npu.empty_with_format, partial(torch.ops.npu.unsafe_empty_with_format, keep_format=True)]
)
def test_an_empty_tensor_in_a_format(empty):
    tensor = empty([17, 5], dtype=torch.float16, device="npu", acl_format=NZ)
    assert (tensor.shape, get_npu_format(tensor), get_storage_size(tensor)) == ((17, 5), NZ, 32 * 16)
    assert get_npu_format(empty([17, 5], device="npu")) == ND
    with refused("none negative"):
        empty([-1], device="npu")


def test_swapped_memory_does_not_count_against_the_card():
    torch.npu.reset_peak_memory_stats(0)
    before = torch.npu.max_memory_allocated(0)
    tensor = torch_npu.empty_with_swapped_memory([1024], dtype=torch.int32, device="npu:0")
    assert torch.npu.max_memory_allocated(0) == before
    assert tensor.device == torch.device("npu:0") and tensor.fill_(3).sum().item() == 3 * 1024
    assert torch_npu.empty_with_swapped_memory([0, 2], device="npu:1").cpu().shape == (0, 2)
    with refused("device must be an NPU"):
        torch_npu.empty_with_swapped_memory([1], device="cpu")


def test_a_tensor_and_its_views_follow_a_changed_data_pointer():
    whole, part = torch.arange(8.0).npu(), torch.zeros(4).npu()
    view = part[1:]
    torch_npu.npu_change_data_ptr(part, whole, 3)
    assert part.tolist() == [3, 4, 5, 6]
    view.zero_()
    assert whole.tolist() == [0, 1, 2, 3, 0, 0, 0, 7]
    del whole
    assert part.tolist() == [3, 0, 0, 0]


@pytest.mark.parametrize(
    ("dtype", "index", "message"),
    [(torch.float32, -1, "greater than zero"), (torch.float32, 5, "Offsets overflow"), (torch.int32, 0, "one dtype")],
)
def test_a_data_pointer_must_fit_its_source(dtype, index, message):
    with refused(message):
        torch_npu.npu_change_data_ptr(torch.zeros(4).npu(), torch.zeros(8, dtype=dtype).npu(), index)
