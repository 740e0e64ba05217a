"""Failures that people have reported from real chips, each beside a near twin that works there."""

import warnings

import pytest
import torch


def test_repeat_interleave_refuses_float64():
    values = torch.arange(6.0, dtype=torch.float64).view(2, 3)
    with pytest.raises(RuntimeError, match=r"(?s)EZ1001.*not implemented for DT_DOUBLE.*\[repeat_interleave.dtype\]"):
        values.npu().repeat_interleave(2, dim=1)


@pytest.mark.parametrize("name", ["uint8", "int8", "int16", "int32", "int64", "bool", "float16", "float32", "bfloat16"])
def test_repeat_interleave_takes_the_dtypes_in_the_log(name):
    values = torch.arange(6).view(2, 3).to(getattr(torch, name))
    assert torch.equal(values.npu().repeat_interleave(2, dim=1).cpu(), values[:, [0, 0, 1, 1, 2, 2]])


def test_double_gives_float32_and_one_warning():
    values = torch.ones(2).npu()
    with pytest.warns(UserWarning, match="Device do not support double dtype now") as caught:
        assert values.double().dtype == values.double().dtype == torch.float32
    assert len(caught) == 1
    assert values.cpu().double().npu().dtype == torch.float64


def test_indexing_refuses_complex64():
    values, index = torch.randn(4, dtype=torch.complex64), torch.tensor([2, 0])
    with pytest.raises(RuntimeError, match=r"(?s)aclnnIndex.*DT_COMPLEX64"):
        values.npu()[index.npu()]
    picked = torch.view_as_complex(torch.view_as_real(values.npu())[index.npu()])
    assert torch.equal(picked.cpu(), values[index])


@pytest.mark.parametrize(("source", "target"), [(torch.float32, torch.bfloat16), (torch.bfloat16, torch.float16)])
def test_310p_refuses_bfloat16_casts(use_chip, source, target):
    values = torch.ones(2, dtype=source)
    assert values.npu().to(target).dtype == target
    use_chip("310P3")
    with pytest.raises(RuntimeError, match=r"(?s)aclnnCast.*not implemented for DT_BFLOAT16"):
        values.npu().to(target)
    assert values.to("npu", target).cpu().tolist() == [1, 1]


def test_contiguous_refuses_nine_dimensions():
    values = torch.randn([2] * 9)
    with pytest.raises(RuntimeError, match=r"(?s)aclnnInplaceCopy.*161002.*cannot be larger than 8 dimensions"):
        values.npu().transpose(0, 8).contiguous()
    assert torch.equal(values.npu()[0].transpose(0, 7).contiguous().cpu(), values[0].transpose(0, 7))


def test_another_package_s_cpu_operator_runs_and_warns_once():
    with torch.library._scoped_library("visionlike", "DEF") as library:
        library.define("nms(Tensor scores) -> Tensor")
        library.impl("nms", lambda scores: scores.argsort(), "CPU")
        scores = torch.tensor([3.0, 1.0, 2.0]).npu()
        with pytest.warns(UserWarning, match="'visionlike::nms'.*will fall back to run on the CPU") as caught:
            results = [torch.ops.visionlike.nms(scores) for _ in range(2)]
    assert len(caught) == 1
    assert results[0].is_npu and results[0].tolist() == [1, 2, 0]
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert scores.argsort().tolist() == [1, 2, 0]


def test_a_child_forked_after_the_device_was_used_cannot_use_it(run_python):
    """Asking for the chip starts the device, unless it is by a card's index."""
    done = run_python("""
        import multiprocessing, torch, torch_npu

        def child():
            try:
                print(torch.ones(2, device="npu").sum().item(), flush=True)
            except RuntimeError as error:
                print(error, flush=True)

        for step in (lambda: torch.npu.get_device_name(0), torch.npu.get_soc_version):
            step()
            process = multiprocessing.get_context("fork").Process(target=child)
            process.start()
            process.join()
    """)
    before, after = done.stdout.splitlines()[:2]
    assert before == "2.0"
    assert "Cannot re-initialize NPU in forked subprocess" in after


def test_an_allocation_past_capacity_fails():
    with pytest.raises(torch.OutOfMemoryError, match=r"NPU out of memory. Tried to allocate .*60\.96 GiB total"):
        torch.empty(61 << 30, dtype=torch.uint8, device="npu")
    assert torch.empty(61 << 20, dtype=torch.uint8, device="npu").numel() == 61 << 20
