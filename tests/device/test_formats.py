import copy
import itertools

import numpy
import pytest
import torch

import npusim
import torch_npu
from torch_npu import Format, get_npu_format, get_storage_size, npu_format_cast


def numbered(*shape, dtype=torch.float32):
    return (torch.arange(torch.Size(shape).numel()) % 127 + 1).to(dtype).view(shape)


@pytest.mark.parametrize(("rank", "format"), [(0, 2), (3, 2), (4, 0), (5, 30), (6, 2)])
def test_fresh_tensors_get_the_base_format_of_their_rank(rank, format):
    assert get_npu_format(torch.ones([2] * rank).npu()) == get_npu_format(torch.ones([2] * rank).npu() + 1) == format


# For each format: a shape, the storage's shape, and where a logical index lies in it.
LAYOUTS = {
    Format.FRACTAL_NZ: ((2, 17, 18), (2, 2, 2, 16, 16), lambda b, m, n: (b, n // 16, m // 16, m % 16, n % 16)),
    Format.FRACTAL_NZ_C0_4: ((3, 5), (2, 1, 16, 4), lambda m, n: (n // 4, m // 16, m % 16, n % 4)),
    Format.NC1HWC0: ((2, 17, 2, 3), (2, 2, 2, 3, 16), lambda n, c, h, w: (n, c // 16, h, w, c % 16)),
    Format.FRACTAL_Z: (
        (17, 18, 2, 3),
        (2, 2, 3, 2, 16, 16),
        lambda n, c, h, w: (c // 16, h, w, n // 16, n % 16, c % 16),
    ),
    Format.NDHWC: ((2, 3, 2, 2, 4), (2, 2, 2, 4, 3), lambda n, c, d, h, w: (n, d, h, w, c)),
    Format.NDC1HWC0: ((2, 17, 2, 1, 3), (2, 2, 2, 1, 3, 16), lambda n, c, d, h, w: (n, d, c // 16, h, w, c % 16)),
    Format.FRACTAL_Z_3D: (
        (3, 17, 2, 1, 2),
        (2, 2, 1, 2, 1, 16, 16),
        lambda n, c, d, h, w: (d, c // 16, h, w, n // 16, n % 16, c % 16),
    ),
}


@pytest.mark.parametrize("format", LAYOUTS, ids=str)
def test_tag_padding_and_tiled_bytes(internal_formats, format):
    shape, stored_shape, place = LAYOUTS[format]
    values = numbered(*shape)
    expected = numpy.zeros(stored_shape, numpy.float32)
    for index in itertools.product(*map(range, shape)):
        expected[place(*index)] = values.numpy()[index]
    cast = npu_format_cast(values.npu(), format)
    assert get_npu_format(cast) is format and torch.equal(cast.cpu(), values)
    assert get_storage_size(cast) == expected.size and cast.untyped_storage().nbytes() == expected.nbytes
    assert npusim.device_bytes(cast) == expected.tobytes()


def test_nz_tiles_are_wider_for_single_bytes(internal_formats):
    assert get_storage_size(npu_format_cast(numbered(1, 1, dtype=torch.int8).npu(), 29)) == 16 * 32


@pytest.mark.parametrize(("chip", "format"), [("910B", 2), ("910_93", 2), ("910A", 29), ("310P", 29), ("950", 29)])
@pytest.mark.filterwarnings("ignore:Cannot create tensor with internal format")
def test_each_chips_default(use_chip, chip, format):
    use_chip(chip)
    assert get_npu_format(npu_format_cast(torch.ones(32, 32).half().npu(), 29)) == format


def test_a_refused_format_warns_but_empty_with_format_ignores_the_flag():
    with pytest.warns(UserWarning, match="allow_internal_format=False"):
        assert get_npu_format(npu_format_cast(torch.ones(1, 1, 1, 1).npu(), 3)) == Format.NCHW
    assert get_storage_size(torch_npu.empty_with_format([3, 3], device="npu", acl_format=29)) == 256


def test_customize_dtype_tiles_a_matrix_but_warns_of_older_cann(use_chip):
    values = torch.arange(255, dtype=torch.int32).view(15, 17)
    with pytest.warns(UserWarning, match=r"\[npu_format_cast\.customize_dtype\]"):
        tiled = npu_format_cast(values.npu(), 29, customize_dtype=torch.int32)
    assert get_npu_format(tiled) == Format.FRACTAL_NZ and torch.equal(tiled.cpu(), values)
    use_chip("910A")
    with pytest.raises(RuntimeError, match="customize_dtype is not supported"):
        npu_format_cast(values.npu(), 29, customize_dtype=torch.int32)


def test_the_950_casts_no_transposed_view_of_tiles(use_chip):
    use_chip("950")
    tiled = npu_format_cast(torch.ones(16, 32).half().npu(), 29)
    assert get_npu_format(npu_format_cast(tiled, 2)) == Format.ND
    with pytest.raises(RuntimeError, match=r"\[npu_format_cast\.contiguous\]"):
        npu_format_cast(tiled.t(), 2)


def test_the_format_belongs_to_the_storage(internal_formats):
    x = npu_format_cast(numbered(4, 6).npu(), 29)
    assert npu_format_cast(x, 29).data_ptr() == x.data_ptr()
    for same in (x.view(-1), x.t(), x.clone(), torch.empty_like(x), copy.deepcopy(x), x.copy_(torch.ones(4, 6))):
        assert get_npu_format(same) == Format.FRACTAL_NZ
    assert get_npu_format(x.half()) == get_npu_format(x.clone().resize_(3)) == Format.ND
    with pytest.raises(RuntimeError, match="Cannot resize storage without base format"):
        x.untyped_storage().resize_(8)


def test_casting_a_view_converts_its_whole_storage(internal_formats):
    view = numbered(20, 20).npu()[2:4, ::3]
    cast = npu_format_cast(view, 29)
    assert (cast.stride(), cast.storage_offset(), get_storage_size(cast)) == ((20, 3), 40, 32 * 32)
    assert torch.equal(cast.cpu(), view.cpu())


def test_the_in_place_cast(internal_formats):
    x = numbered(3, 3).npu()
    assert torch_npu.npu_format_cast_(x, 29) is x
    assert get_storage_size(x) == 256 and torch.equal(x.cpu(), numbered(3, 3))


def test_padding_counts_as_device_memory(internal_formats):
    x = torch.ones(100, 2, 2, device="npu")
    before = torch.npu.memory_allocated()
    cast = npu_format_cast(x, 29)
    assert torch.npu.memory_allocated() - before == cast.untyped_storage().nbytes() + 512 == 100 * 256 * 4 + 512


def test_the_gradient_passes_through(internal_formats):
    x = torch.ones(2, 2, device="npu", requires_grad=True)
    npu_format_cast(x, 29).backward(numbered(2, 2).npu())
    assert torch.equal(x.grad.cpu(), numbered(2, 2))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: npu_format_cast(x, 77), "unknown format type: 77"),
        (lambda x: npu_format_cast(x, Format.HWCN), "unknown format type: 16"),
        (lambda x: npu_format_cast(x.cpu(), 29), "Expected NPU tensor"),
        (lambda x: npu_format_cast(x, Format.NDC1HWC0), "cannot convert to NDC1HWC0"),
        (lambda x: npu_format_cast(npu_format_cast(x, 3), 29), "unsupported cast from NC1HWC0 to FRACTAL_NZ"),
        (lambda x: npu_format_cast(x, 29, customize_dtype=torch.float16), "customize_dtype is not supported"),
    ],
)
def test_bad_casts(internal_formats, call, message):
    with pytest.raises(RuntimeError, match=message):
        call(torch.ones(2, 2, 2, 2, device="npu"))


def test_weights_get_formats_only_in_the_non_default_modes(internal_formats):
    assert get_npu_format(torch.nn.Conv2d(2, 2, 1).npu().weight) == Format.NCHW
    torch.npu.set_compile_mode(jit_compile=True)
    assert get_npu_format(torch.nn.Conv2d(2, 2, 1).to("npu").weight) == Format.FRACTAL_Z


@pytest.mark.parametrize(
    "cast",
    [
        lambda x: npu_format_cast(x, Format.ND),
        lambda x: npu_format_cast(x, Format.NCHW),
        lambda x: npu_format_cast(x, x),
        lambda x: torch.ops.npu._npu_format_cast(x, 2),
        lambda x: npu_format_cast(x, Format.ND, customize_dtype=torch.int32),
    ],
)
def test_a_cast_that_moves_nothing_is_its_input_to_autograd(cast):
    leaf = torch.ones(2, 2, device="npu", requires_grad=True)
    x = leaf * 3
    assert cast(x) is x
    cast(x).mul_(2)
    x.sum().backward()
    assert leaf.grad.tolist() == [[6, 6]] * 2


def test_a_cast_that_moves_values_can_be_written_under_autograd(internal_formats):
    leaf = torch.ones(2, 2, device="npu", requires_grad=True)
    npu_format_cast(leaf, 29).mul_(2).sum().backward()
    assert leaf.grad.tolist() == [[2, 2]] * 2 and leaf.tolist() == [[1, 1]] * 2


def test_a_compiled_cast_takes_the_format_that_dst_has_when_it_runs(internal_formats):
    compiled = torch.compile(lambda x, dst: npu_format_cast(x * 2, dst), backend="aot_eager", fullgraph=True)
    x = numbered(3, 3).npu().requires_grad_()
    result = compiled(x, npu_format_cast(x.detach(), 29))
    result.sum().backward()
    assert get_npu_format(result) == Format.FRACTAL_NZ and x.grad.tolist() == [[2] * 3] * 3


@pytest.mark.parametrize(
    ("rule", "start", "options"), [("dtype_arguments", 0, {"input_dtype": torch.float16}), ("family", 3, {})]
)
def test_a_cast_that_the_chip_lacks_is_done_with_its_rule_off(internal_formats, monkeypatch, rule, start, options):
    values = numbered(2, 2, 2, 2)
    assert get_npu_format(npu_format_cast(values.npu(), 29)) == Format.FRACTAL_NZ
    x = npu_format_cast(values.npu(), start)
    with pytest.raises(RuntimeError, match=rf"\[npu_format_cast\.{rule}\]"):
        npu_format_cast(x, 29, **options)
    monkeypatch.setenv("NPUSIM_RULES", "off")
    cast = npu_format_cast(x, 29, **options)
    assert get_npu_format(cast) == Format.FRACTAL_NZ and torch.equal(cast.cpu(), values)


def test_unsafe_empty_keeps_a_forbidden_format_only_when_told_to():
    unsafe_empty = torch.ops.npu.unsafe_empty_with_format
    assert get_npu_format(unsafe_empty([3, 3], device="npu", acl_format=29, keep_format=True)) == Format.FRACTAL_NZ
    with pytest.warns(UserWarning, match="allow_internal_format=False"):
        assert get_npu_format(unsafe_empty([3, 3], device="npu", acl_format=29)) == Format.ND


def test_empty_with_format_aligns_its_address():
    made = [torch_npu.empty_with_format([3, 3], device="npu", acl_format=29, base_addr_aligned_kb=64) for _ in range(3)]
    assert [each.data_ptr() % 65536 for each in made] == [0] * 3
    assert get_storage_size(made[0]) == 256 and made[0].fill_(2).sum() == 18
    with pytest.raises(RuntimeError, match="base_addr_aligned_kb must be at least 1"):
        torch_npu.empty_with_format([3], device="npu", base_addr_aligned_kb=0)


def test_change_data_ptr_needs_one_dtype(monkeypatch):
    src, same, other = torch.arange(4.0).npu(), torch.empty(2).npu(), torch.empty(2).int().npu()
    torch_npu.npu_change_data_ptr(same, src, 1)
    assert same.tolist() == [1, 2]
    with pytest.raises(RuntimeError, match=r"\[npu_change_data_ptr\.same_dtype\]"):
        torch_npu.npu_change_data_ptr(other, src, 1)
    monkeypatch.setenv("NPUSIM_RULES", "off")
    torch_npu.npu_change_data_ptr(other, src, 1)
    assert other.view(torch.float32).tolist() == [1, 2]
