import os

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import torch_npu
from torch_npu import utils


@pytest.fixture
def counter():
    counter = utils.FlopsCounter()
    counter.start()
    yield counter
    counter.stop()


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (torch.nn.Linear(6, 4), (2, 3, 6)),
        (torch.nn.Conv2d(2, 4, 3, stride=2), (2, 2, 7, 7)),
        (torch.nn.ConvTranspose1d(2, 4, 3), (2, 2, 7)),
    ],
)
def test_flops_agree_with_torchs_counter(counter, layer, shape):
    with FlopCounterMode(display=False) as reference:
        layer(torch.ones(shape, requires_grad=True)).sum().backward()
    layer.npu()(torch.ones(shape, device="npu", requires_grad=True)).sum().backward()
    assert counter.get_flops() == [reference.get_total_flops()] * 2


def test_flops_of_attention_and_of_paused_work(counter):
    q = torch.ones(2, 8, 3 * 16, device="npu", dtype=torch.float16, requires_grad=True)
    result = torch_npu.npu_fusion_attention(q, q, q, 3, "BSH")[0]
    counter.pause()
    result.sum().backward()
    forward = 2 * 3 * 8 * 8 * (16 + 16)
    assert counter.get_flops() == [forward, 3 * forward]
    counter.stop()
    q[0] @ q[0].T
    assert counter.get_flops() == [0, 0]


def test_thread_affinity():
    allowed = os.sched_getaffinity(0)
    utils.set_thread_affinity([[min(allowed), min(allowed)], [5000, 5001]])
    assert os.sched_getaffinity(0) == {min(allowed)}
    utils.reset_thread_affinity()
    assert os.sched_getaffinity(0) == allowed
    for bad in ([3, 1], [], [[0]], "0-3"):
        with pytest.raises(ValueError, match="Invalid core range"):
            utils.set_thread_affinity(bad)


def test_matmul_checksum_finds_and_mends_a_wrong_product():
    a, b = torch.randn(2, 32, 32, device="npu", dtype=torch.bfloat16)
    c = a @ b
    assert not torch_npu.matmul_checksum(a, b, c)
    c[3, 4] += 1000
    assert torch_npu.matmul_checksum(a, b, c) and torch.equal(c, a @ b)


def test_deterministic_levels():
    torch.npu.set_deterministic_level(1)
    assert torch.are_deterministic_algorithms_enabled()
    torch.npu.set_deterministic_level(0)
    assert not torch.are_deterministic_algorithms_enabled()
    with pytest.raises(RuntimeError, match="3 needs CANN"):
        torch.npu.set_deterministic_level(3)


def test_cann_versions():
    assert utils.get_cann_version() == "9.0.0" and utils.get_cann_version("DRIVER") == ""
    assert [torch.npu.utils._is_gte_cann_version(version) for version in ("8.3.RC1", "9.0.0", "9.1.0")] == [1, 1, 0]


def test_error_lines_name_their_module_and_code():
    from torch_npu.utils._error_code import ErrCode, ops_error, pta_error

    assert ops_error(ErrCode.VALUE).endswith("ERR01003 OPS invalid value")
    assert pta_error(ErrCode.MEMORY).endswith("ERR00006 PTA memory error")
