import unittest

import numpy as np
import pytest
import torch

import torch_npu
from torch_npu.testing import common_distributed, common_utils, decorator


def test_common_tensor_is_one_draw_on_both_devices(internal_formats):
    on_cpu, on_npu = common_utils.create_common_tensor([np.float16, 29, (20, 30)], 2, 5)
    assert (on_npu.device, on_npu.dtype) == (torch.device("npu:0"), torch.float16)
    assert torch_npu.get_npu_format(on_npu) == 29
    assert torch.equal(on_cpu, on_npu.cpu())
    assert 2 <= on_cpu.min() < on_cpu.max() <= 5


def test_other_dtypes_give_int32_with_the_upper_bound():
    on_cpu, on_npu = common_utils.create_dtype_tensor((500,), torch.int64, min_value=-1, max_value=2, no_zero=True)
    assert on_npu.dtype == torch.int32
    assert set(on_cpu.tolist()) == {-1, 1, 2}


def test_broadcast_cases():
    results = common_utils.test_2args_broadcast(torch.add)
    assert [cpu.shape for cpu, _ in results] == [(2, 3, 4, 5)] * 2
    assert all(np.array_equal(cpu, npu) for cpu, npu in results)


def test_frozen_generator_repeats_its_draw():
    with common_utils.freeze_rng_state():
        first = torch.rand(3)
    assert torch.equal(first, torch.rand(3))


def runs(skip_decorator):
    try:
        return skip_decorator(lambda self: True)(None)
    except unittest.SkipTest:
        return False


@pytest.mark.parametrize(
    ("chip", "family"), [("910B3", "Ascend910B"), ("910_9382", "Ascend910_93"), ("950", "Ascend950")]
)
def test_supported_devices_matches_one_family(use_chip, chip, family):
    use_chip(chip)
    families = ["Ascend910A", "Ascend910B", "Ascend910_93", "Ascend950"]
    assert [name for name in families if runs(common_utils.SupportedDevices([name]))] == [family]


def test_skips_by_version_and_device_count():
    assert runs(common_utils.SkipIfNotGteCANNVersion("8.2.RC1"))
    assert not runs(common_utils.SkipIfNotGteCANNVersion("9.1.0"))
    assert runs(common_distributed.skipIfUnsupportMultiNPU(torch.npu.device_count()))
    assert not runs(common_distributed.skipIfUnsupportMultiNPU(torch.npu.device_count() + 1))


def test_a_tagged_method_becomes_one_test_for_each_combination():
    @decorator.instantiate_tests
    class Cases:
        @decorator.Dtypes(torch.float32, torch.int8)
        @decorator.Formats(2, 29)
        def test_x(self, device, npu_format, dtype):
            return device, npu_format, dtype

    names = [name for name in vars(Cases) if name.startswith("test")]
    assert names == ["test_x_float32_2", "test_x_float32_29", "test_x_int8_2", "test_x_int8_29"]
    assert Cases().test_x_int8_29() == ("npu", 29, torch.int8)


def test_only_the_testing_package_restores_numpy_aliases(run_python):
    run_python(
        "import sys, numpy as np, torch_npu\n"
        "assert 'float' not in vars(np)\n"
        "import torch_npu.testing.testcase, torch_npu.testing.common_distributed\n"
        "assert (np.float, np.cfloat, np.product([2, 3])) == (float, np.complex128, 6)\n"
        "assert 'torch.testing._internal.common_utils' not in sys.modules\n"
    )
