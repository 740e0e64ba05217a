import struct

import pytest
import torch
from quant_formulas import E4M3, int4_values, int8, integers, normal, pack, positive, same
from support import run_op, to_npu

import torch_npu


@pytest.mark.parametrize(("dtype", "stored"), [(torch.qint8, torch.int8), (torch.quint8, torch.uint8)])
def test_quantize_divides_along_an_axis(dtype, stored):
    x, scales, zeros = normal(2, 3, 4) * 20, positive(3), integers(3, low=-9, high=9, dtype=torch.int32)
    limits = torch.iinfo(stored)
    expected = (x / scales[:, None] + zeros[:, None]).round().clamp(limits.min, limits.max).to(stored)
    same(run_op("npu_quantize", x, scales, zeros, dtype, 1), expected)


@pytest.mark.parametrize("axis", [-1, -2])
def test_quantize_multiplies_and_packs_int4(axis):
    x, scales = normal(8, 8, dtype=torch.float16) * 9, positive(8, dtype=torch.float16)
    product = x.float() * (scales if axis == -1 else scales[:, None])
    same(run_op("npu_quantize", x, scales, None, torch.qint8, axis, False), int8(product))
    same(run_op("npu_quantize", x, scales, None, torch.quint4x2, axis, False), pack(product.round().clamp(-8, 7)))


@pytest.mark.parametrize(("shape", "axis"), [((1100, 512), -1), ((1100, 512), -2), ((2, 600, 512), -1)])
def test_quantize_is_the_same_on_tensors_that_are_worked_in_blocks(monkeypatch, shape, axis):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
    x, scales, zeros = normal(*shape) * 90, positive(shape[axis]), normal(shape[axis])
    on_device = to_npu((x, scales, zeros))
    expected = int8((x.movedim(axis, -1) * scales + zeros).movedim(-1, axis))
    same(torch_npu.npu_quantize(*on_device, torch.qint8, axis, False).cpu(), expected)
    same(on_device[0].cpu(), x)


def test_private_quantize_forms_write_their_result():
    x, scales, zeros = normal(2, 3) * 20, positive(3), integers(3, low=-9, high=9, dtype=torch.int32)
    out = torch.empty(2, 3, dtype=torch.int8)
    found = run_op("_quantize_per_channel_impl.out", x, scales, zeros, 1, torch.qint8, result=out)
    same(found, int8(x / scales + zeros))
    found = run_op("_quantize_per_tensor_impl.out", x, scales[:1], zeros[:1], torch.qint8, result=out)
    same(found, int8(x / scales[0] + zeros[0]))


def test_atb_quantize():
    x, scale, zero = normal(4, 32, dtype=torch.float16), positive(32, dtype=torch.float16), integers(32)
    out = torch.empty(4, 32, dtype=torch.int8).npu()
    torch.ops.atb._npu_quantize_per_tensor(*to_npu((x, scale, zero)), out)
    same(out.cpu(), int8((x.float() / scale).round() + zero))


def test_anti_quant():
    x, scale, offset = integers(3, 16, low=-8, high=8), positive(16), normal(16)
    same(run_op("npu_anti_quant", x, scale, offset=offset), ((x + offset) * scale).half())
    found = run_op("npu_anti_quant", pack(x), scale, dst_dtype=torch.bfloat16, src_dtype=torch.quint4x2)
    same(found, (x * scale).bfloat16())


def test_group_quant():
    x, scale = normal(5, 8) * 20, positive(3, 8)
    found = run_op("npu_group_quant", x, scale, torch.tensor([2, 2, 5]), offset=torch.tensor([1.5]))
    same(found, int8(x * scale[[0, 0, 2, 2, 2]] + 1.5))
    for ends in ([3, 2, 5], [1, 2, 4], [1, 2, 6]):
        with pytest.raises(RuntimeError, match=r"group_index must rise from 0 and end at 5, but is \["):
            run_op("npu_group_quant", x, scale, torch.tensor(ends), opcheck=())


def test_quant_max(use_chip):
    use_chip("950")
    x, scale = normal(5, 4), positive(2)
    codes, largest = run_op("npu_quant_max", x, scale, dst_dtype=E4M3, group_list=torch.tensor([2, 5]))
    same(codes.float(), (x * scale[[0, 0, 1, 1, 1], None]).to(E4M3).float())
    same(largest, torch.stack([x[:2].abs().max(), x[2:].abs().max()]))


def test_dequant_bias_adds_integers_before_scaling_and_floats_after():
    x, columns, rows, bias = integers(3, 4).int(), positive(4), positive(3), integers(4).int()
    scale = rows[:, None] * columns
    same(run_op("npu_dequant_bias", x, columns, rows, bias), ((x + bias) * scale).half())
    same(run_op("npu_dequant_bias", x, columns, rows, bias.float()), (x * scale + bias).half())


def test_trans_quant_param_layout():
    scales, offsets = [0.1, -3.3, 1.0007], [0.0, -1.2, 400.0]
    bits = [struct.unpack("<I", struct.pack("<f", scale))[0] for scale in scales]
    expected = [1 << 46 | offset << 37 | word >> 13 << 13 for word, offset in zip(bits, (0, 0x1FF, 255))]
    assert run_op("npu_trans_quant_param", torch.tensor(scales), torch.tensor(offsets)).tolist() == expected
    nearest = run_op("npu_trans_quant_param", torch.tensor(scales), None, 1)
    same(nearest.int().view(torch.float32), torch.tensor(scales).half().float())  # float16 has ten mantissa bits too


def test_int4pack():
    weight = integers(3, 16, low=-8, high=8).int()
    same(int4_values(run_op("npu_convert_weight_to_int4pack", weight)), weight.long())
    with pytest.raises(RuntimeError, match="multiple of 8, but it is 12"):
        run_op("npu_convert_weight_to_int4pack", weight[:, :12].contiguous(), opcheck=())


def test_packing_a_tiled_weight_gives_a_tiled_one(internal_formats):
    weight = integers(32, 64, low=-8, high=8)
    ints, floats = (torch_npu.npu_format_cast(weight.to(dtype).npu(), 29) for dtype in (torch.int32, torch.float32))
    quantised = torch_npu.npu_quantize(floats, torch.ones(1).npu(), None, torch.quint4x2, -1, False)
    for packed in (torch_npu.npu_convert_weight_to_int4pack(ints), quantised):
        assert torch_npu.get_npu_format(packed) == 29
        same(packed.cpu(), pack(weight))


def test_quant_scatter():
    cache, updates, scales = integers(3, 6, 16), normal(3, 2, 16, dtype=torch.bfloat16), positive(16)
    starts, expected = torch.tensor([4, 0, 1]), cache.clone()
    for batch, start in enumerate(starts):
        expected[batch, start : start + 2] = int8(updates[batch] / scales)
    same(run_op("npu_quant_scatter", cache, starts, updates, scales), expected)
    on_device = cache.npu()
    torch_npu.npu_quant_scatter_(on_device, *to_npu((starts, updates, scales)))
    same(on_device.cpu(), expected)
    with pytest.raises(RuntimeError, match=r"positions in indices must lie in \[0, 5\), but spans 1 to 5"):
        torch_npu.npu_quant_scatter_(on_device, *to_npu((starts + 1, updates, scales)))
    same(on_device.cpu(), expected)
