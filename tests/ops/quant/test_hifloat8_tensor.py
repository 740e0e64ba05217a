import copy
import pickle

import pytest
import torch
from quant_formulas import same

import torch_npu

VALUES = torch.tensor([[1.06, -0.3, 100.0], [0.0, 17.0, 3e4]])
ROUNDED = torch.tensor([[1.0, -0.3125, 96.0], [0.0, 16.0, 32768.0]])


@pytest.fixture
def tensor(use_chip):
    use_chip("950")
    return torch_npu.HiFloat8Tensor.to_hifloat8(VALUES)


def test_it_shows_a_float_and_stores_bytes(tensor):
    assert (tensor.dtype, tensor._data.dtype, tensor.device.type) == (torch.float32, torch.uint8, "npu")
    same(tensor.cpu(), ROUNDED)
    same(tensor.half().cpu(), ROUNDED.half())
    same(tensor.to_dtype(torch.bfloat16).from_hifloat8().cpu(), ROUNDED.bfloat16())
    assert type(tensor.float()) is type(tensor + 1) is torch.Tensor
    assert repr(tensor).startswith("HiFloat8Tensor(data=tensor(")


@pytest.mark.parametrize(
    "rearrange",
    [
        lambda t: t.view(3, 2),
        lambda t: t.transpose(0, 1).reshape(6),
        lambda t: t.transpose(0, 1).contiguous(),
        lambda t: t[:, 1:],
        torch.Tensor.clone,
        copy.deepcopy,
        lambda t: pickle.loads(pickle.dumps(t)),
    ],
)
def test_rearranging_keeps_the_format(tensor, rearrange):
    assert isinstance(rearrange(tensor), torch_npu.HiFloat8Tensor)
    same(rearrange(tensor).cpu(), rearrange(ROUNDED))


def test_writes_are_rounded_and_reach_views(tensor):
    view = tensor.view(6)
    assert tensor.mul_(1.01) is tensor
    same(view.cpu(), ROUNDED.flatten())
    tensor.data = -VALUES.npu()
    same(view.cpu(), -ROUNDED.flatten())
    tensor[0] = 1.06
    tensor[1, 1] += 16
    assert view.cpu().tolist() == [1, 1, 1, 0, 0, -32768]


def test_gradients_pass_straight_through(use_chip):
    use_chip("950")
    x = VALUES.npu().requires_grad_()
    torch_npu.HiFloat8Tensor.to_hifloat8(x).transpose(0, 1).float().backward(VALUES.t().npu())
    same(x.grad.cpu(), VALUES)


def test_refusals():
    with pytest.raises(RuntimeError, match="hifloat8 is not supported on Ascend910B3"):
        torch_npu.HiFloat8Tensor.to_hifloat8(VALUES)
    with pytest.raises(ValueError, match=r"8-bit dtype, but is torch\.float32"):
        torch_npu.HiFloat8Tensor(data=VALUES)
