import pytest
import torch
import torch.nn.functional as F
from quant_formulas import int8, integers, positive, same

from torch_npu.contrib.module import LinearA8W8Quant, LinearQuant, LinearWeightQuant, QuantConv2d

X, WEIGHT, SCALE, BIAS = (
    integers(3, 64, low=-4, high=4),
    integers(8, 64, low=-4, high=4),
    positive(8),
    integers(8).int(),
)


def loaded(module, **values):
    module = module.npu()
    for name, value in values.items():
        getattr(module, name).data = value.npu()
    return module


def test_linear_quant():
    layer = loaded(LinearQuant(64, 8, offset=True), weight=WEIGHT, scale=SCALE, bias=BIAS, offset=torch.full([8], 3.0))
    same(layer(X.npu()).cpu(), int8(F.linear(X.int(), WEIGHT.int(), BIAS) * SCALE + 3))
    assert list(layer.state_dict()) == ["weight", "scale", "offset", "bias"]
    with pytest.raises(ValueError, match=r"are torch\.float16 and torch\.int8"):
        layer(X.half().npu())


def test_linear_a8w8_quant():
    with pytest.warns(FutureWarning, match="deprecated"):
        layer = loaded(LinearA8W8Quant(64, 8, bias=False, output_dtype=torch.float16), weight=WEIGHT, scale=SCALE)
    same(layer(X.npu()).cpu(), (F.linear(X.int(), WEIGHT.int()) * SCALE).half())
    layer.output_dtype = torch.int32
    with pytest.raises(ValueError, match="output_dtype should be one of"):
        layer(X.npu())


def test_linear_weight_quant_by_groups():
    scale = positive(8, 2).half()
    layer = loaded(
        LinearWeightQuant(64, 8, antiquant_group_size=32), weight=WEIGHT, antiquant_scale=scale, bias=BIAS.half()
    )
    expected = F.linear(X.float(), WEIGHT * scale.float().repeat_interleave(32, 1), BIAS.float())
    same(layer(X.half().npu()).cpu(), expected.half())


def test_quant_conv2d():
    x, weight = X.view(1, 3, 8, 8), integers(8, 3, 3, 3)
    layer = loaded(QuantConv2d(3, 8, 3, torch.float16, stride=2, padding=1), weight=weight, scale=SCALE, bias=BIAS)
    same(layer(x.npu()).cpu(), (F.conv2d(x.float(), weight.float(), BIAS.float(), 2, 1) * SCALE[:, None, None]).half())
    with pytest.raises(ValueError, match="offset must be False"):
        QuantConv2d(3, 8, 3, torch.float16, offset=True)
