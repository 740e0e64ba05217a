"""What goes to CANN's older kernels: the formats that their results keep, and what a capture then refuses."""

import pytest
import torch
import torch.nn.functional as F

import torch_npu

ND, NC1HWC0, NZ = 2, 3, 29
ACLOP = "Cannot run aclop operators during NPU graph capture"


def halves(*shape):
    return torch.randn(shape).half().npu()


def tiled(*shape):
    return torch_npu.npu_format_cast(halves(*shape), NZ)


def captured(work):
    graph = torch.npu.NPUGraph()
    with torch.npu.graph(graph):
        work()
    return graph


@pytest.mark.parametrize(
    ("chip", "dtype", "expected"),
    [("310P", torch.float16, NC1HWC0), ("310P", torch.float32, 0), ("910B", torch.float16, 0)],
)
def test_a_convolution_and_what_follows_it(use_chip, chip, dtype, expected):
    use_chip(chip)
    image, weight = torch.randn(1, 3, 5, 5).to(dtype), torch.randn(4, 3, 3, 3).to(dtype)
    result = (F.conv2d(image.npu(), weight.npu()) * 2).relu()
    assert torch_npu.get_npu_format(result) == expected
    exact = (F.conv2d(image.float(), weight.float()) * 2).relu()
    torch.testing.assert_close(result.cpu().float(), exact, atol=2e-2, rtol=2e-3)
    if expected:
        with pytest.raises(RuntimeError, match="do not support internal format"):
            torch.nansum(result)


def test_gradients_pass_through_a_kept_format(use_chip):
    use_chip("910A")
    image, weight = torch.randn(1, 3, 5, 5).half(), torch.randn(4, 3, 3, 3).half()
    ours, exact = weight.npu().requires_grad_(), weight.float().requires_grad_()
    F.conv2d(image.npu(), ours).sigmoid().sum().backward()
    F.conv2d(image.float(), exact).sigmoid().sum().backward()
    torch.testing.assert_close(ours.grad.cpu().float(), exact.grad, atol=2e-2, rtol=1e-2)


def test_only_elementwise_results_keep_tiles(internal_formats):
    x = tiled(16, 16)
    assert [torch_npu.get_npu_format(y) for y in (x + 1, x.sum(0), halves(16, 16) @ x)] == [NZ, ND, ND]
    torch.npu.config.allow_internal_format = False
    assert torch_npu.get_npu_format(x + 1) == ND


def test_a_capture_cannot_copy_from_the_host_into_tiles(internal_formats):
    host, plain, tiles = torch.randn(16, 16).half().pin_memory(), halves(16, 16), tiled(16, 16)
    with pytest.raises(RuntimeError, match=ACLOP):
        captured(lambda: tiles.copy_(host, non_blocking=True))
    captured(lambda: plain.copy_(host, non_blocking=True)).replay()
    assert torch.equal(plain.cpu(), host)


def test_a_capture_takes_a_tiled_weight_only_in_a_product_of_half_matrices(internal_formats):
    x, weight, wide = halves(4, 16), tiled(16, 16), torch_npu.npu_format_cast(halves(16, 16).float(), NZ)
    captured(lambda: F.linear(x, weight))
    for product in (lambda: x.view(2, 2, 16) @ weight, lambda: x.float() @ wide, lambda: weight @ x.t()):
        with pytest.raises(RuntimeError, match=ACLOP):
            captured(product)


def test_a_capture_takes_a_convolution_only_without_internal_formats():
    image, weight = halves(1, 3, 5, 5), halves(4, 3, 3, 3)
    captured(lambda: F.conv2d(image, weight))
    torch.npu.config.allow_internal_format = True
    with pytest.raises(RuntimeError, match=ACLOP):
        captured(lambda: F.conv2d(image, weight))


@pytest.mark.parametrize(
    ("work", "old", "new"),
    [(lambda x: torch_npu.npu_format_cast(x, NZ), "9.0.0", "9.1.0"), (lambda x: x.norm(p=4), "8.5.0", "9.0.0")],
)
def test_a_later_release_has_a_newer_kernel(internal_formats, use_cann, work, old, new):
    x = halves(16, 16)
    use_cann(old)
    with pytest.raises(RuntimeError, match=ACLOP):
        captured(lambda: work(x))
    use_cann(new)
    captured(lambda: work(x))


def test_from_9_1_a_cast_to_tiles_needs_no_permission(use_cann):
    use_cann("9.1.0")
    assert torch_npu.get_npu_format(tiled(16, 16)) == NZ


@pytest.mark.parametrize(
    ("waits", "twin"),
    [
        (lambda x, at: x.__setitem__(x > 0, 0), lambda x, at: x.__setitem__(at, 0)),
        (lambda x, at: x.index_fill(0, at, x[0]), lambda x, at: x.index_fill(0, at, 1)),
        (lambda x, at: x.histc(), lambda x, at: x.histc(4, -1, 1)),
        (lambda x, at: torch.repeat_interleave(at), lambda x, at: torch.repeat_interleave(at, output_size=1)),
    ],
)
def test_wrappers_that_read_a_value_cannot_be_captured(waits, twin):
    x, at = torch.randn(4).npu(), torch.tensor([0, 1]).npu()
    with pytest.raises(RuntimeError, match="107027"):
        captured(lambda: waits(x, at))
    captured(lambda: twin(x, at))


@pytest.mark.parametrize("format", [0, 4])
def test_the_gradient_of_a_convolutions_weight_has_its_format(use_chip, format):
    use_chip("310P")
    image, weight = torch.randn(1, 3, 5, 5), torch.randn(4, 3, 3, 3, requires_grad=True)
    on_chip = torch_npu.npu_format_cast(weight.detach().npu(), format).requires_grad_()
    F.conv2d(image.npu(), on_chip).sum().backward()
    F.conv2d(image, weight).sum().backward()
    assert torch_npu.get_npu_format(on_chip.grad) == format
    torch.testing.assert_close(on_chip.grad.cpu(), weight.grad, atol=2e-2, rtol=2e-3)
    if format:
        with pytest.raises(RuntimeError, match="_foreach_norm do not support internal format"):
            torch.nn.utils.clip_grad_norm_([on_chip], 1.0)
    torch.nn.utils.clip_grad_norm_([on_chip], 1.0, foreach=False)
