import os
from pathlib import Path

import pytest
import torch

LARGE = 40 << 20


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def test_zeros_cost_the_host_nothing_until_written():
    torch.zeros(1, device="npu")
    before, allocated = resident_bytes(), torch.npu.memory_allocated()
    caches = [torch.zeros(100 << 20, dtype=torch.float16, device="npu") for _ in range(5)]
    caches += [torch.zeros_like(caches[0]), caches[0].new_zeros(100 << 20)]
    caches[0][12345] = 3
    assert caches[0][12344:12347].tolist() == [0, 3, 0]
    assert torch.npu.memory_allocated() - allocated >= 7 * (200 << 20)
    assert resident_bytes() - before < 50 << 20


@pytest.mark.parametrize("part", [slice(None), slice(5, -7), slice(None, None, 2), slice(3, 100)])
def test_zeroing_touches_exactly_its_own_elements(part):
    tensor, expected = torch.ones(LARGE, dtype=torch.uint8, device="npu"), torch.ones(LARGE, dtype=torch.uint8)
    version = tensor._version
    tensor[part].zero_()
    expected[part] = 0
    assert torch.equal(tensor.cpu(), expected) and tensor._version == version + 1
