import pytest
import torch
from support import run_op

import torch_npu
from npusim.device import options


def test_prefetch_checks_its_range_and_changes_nothing():
    weight = torch.ones(10)
    assert run_op("npu_prefetch", weight, None, 1 << 30, 39) is None
    for max_size, offset, message in [(0, 0, "max_size"), (1, -1, "smaller than zero"), (1, 40, "tensor size: 40")]:
        with pytest.raises(RuntimeError, match=message):
            torch_npu.npu_prefetch(weight.npu(), None, max_size, offset)


def test_the_timeout_is_checked_and_stored():
    torch.npu.set_op_timeout_ms(250)
    with pytest.raises(RuntimeError, match="timeout must not be negative"):
        torch.npu.set_op_timeout_ms(-1)
    assert options.values["OP_TIMEOUT_MS"] == "250"
