"""Names that projects reach for, although upstream does not publish them."""

import importlib

import pytest
import torch

from torch_npu import _C


def test_streams_by_their_numbers():
    side, default = torch.npu.Stream(), _C._npu_getDefaultStream(0)
    _C._npu_setStream(stream_id=side.stream_id, device_index=side.device_index, device_type=side.device_type)
    try:
        assert torch.npu.current_stream() == side
        assert _C._npu_getCurrentStream(0) == (side.stream_id, 0, side.device_type)
        assert _C._npu_getCurrentRawStream(0) == side.npu_stream
    finally:
        _C._npu_setStream(*default)
    assert torch.npu.current_stream() == torch.npu.default_stream()


def test_versions():
    importlib.import_module("torch_npu._inductor")
    assert _C._npu_get_soc_version() == 223
    assert torch.version.cann == _C._get_cann_version("CANN") == "9.0.0"


def test_an_allocator_of_ones_own_can_be_named_but_not_used():
    with pytest.raises(NotImplementedError, match="allocator written for CANN"):
        torch.npu.memory.NPUPluggableAllocator("allocator.so", "allocate", "free")


def test_torchs_fake_process_group_takes_the_device():
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.distributed.init_process_group("fake", store=FakeStore(), rank=1, world_size=4)
    try:
        work = torch.distributed.all_reduce(torch.ones(2, device="npu"), async_op=True)
        assert work.wait()
    finally:
        torch.distributed.destroy_process_group()
