"""What the rules' proofs leave out: that the declarations fit their operators, and the values of changed results."""

import pytest
import torch
import torch.nn.functional as F
from generate_wrappers_doc import followed, render
from support import assert_same_gradients
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.testing import assert_close

from npusim.device.calls import find_schema, parameters
from npusim.device.dry_runs import DryRun
from npusim.numerics.bits import unpack_bits
from npusim.ops.aten.wrappers.declaration import DIFFERENCES


def test_declarations_name_real_arguments():
    for name, differences in DIFFERENCES.items():
        known = {"arguments", *(argument.name for argument in find_schema(name).arguments)}
        for each in (each for each in differences if each.kind == "checks"):
            triggers = (*each.options.get("host_scalars", ()), *each.options.get("dtypes_of", ()))
            assert known.issuperset((*parameters(each.function), *triggers)), name


@pytest.mark.parametrize("is_compatible", [False, True])
@pytest.mark.parametrize("window", [1, 3, (2, 3)])
def test_max_pooling_has_its_gradient_whatever_the_indices_are(window, is_compatible):
    torch.npu.use_compatible_impl(is_compatible)
    x = torch.randn(2, 3, 9, 11)
    assert_same_gradients(*[lambda x: (F.max_pool2d(x, window, 1), F.max_pool1d(x[0], 2), F.max_pool3d(x, 2))] * 2, x)


def test_the_indices_of_max_pooling():
    x = torch.randn(2, 3, 9, 11)
    mask = F.max_pool2d(x.npu(), 3, 1, return_indices=True)[1]
    assert (mask.dtype, mask.shape) == (torch.int8, (2, 3, 9, 160))
    torch.npu.use_compatible_impl(True)
    x = x[..., :8, :10]
    pooled, indices = F.max_pool2d(x.npu(), 2, return_indices=True)
    assert indices.dtype == torch.int32
    assert_close(F.max_unpool2d(pooled, indices, 2).cpu(), F.max_unpool2d(*F.max_pool2d(x, 2, return_indices=True), 2))


def test_dropout_and_its_gradient_follow_the_mask():
    x = torch.randn(5, 40, device="npu", requires_grad=True)
    result, mask = torch.native_dropout(x, 0.25, True)
    factors = unpack_bits(mask.cpu(), 200).view(5, 40).npu() / 0.75
    assert_close(result, x * factors)
    assert_close(torch.autograd.grad(result.sum(), x, create_graph=True)[0], factors)
    assert_close(torch.ops.aten.native_dropout_backward(torch.ones_like(x), mask, 1 / 0.75), factors)
    assert torch.func.grad(lambda x: F.dropout(x, 0.5).sum())(x).unique().tolist() == [0, 2]


@pytest.mark.filterwarnings("ignore:LSTM fallback")
@pytest.mark.parametrize("options", [{}, {"num_layers": 2, "bidirectional": True}])
def test_an_lstm_skips_the_padding_of_a_packed_sequence(options):
    layer = torch.nn.LSTM(3, 4, **options).requires_grad_(False)

    def run(x):
        packed = pack_padded_sequence(x, [2, 4, 1], batch_first=True, enforce_sorted=False)
        assert len(packed.data) == (12 if x.is_npu else 7)
        output, states = layer.to(x.device)(packed)
        return pad_packed_sequence(output, batch_first=True)[0], states[0], states[1]

    assert_same_gradients(run, run, torch.randn(3, 5, 3))


def test_half_norms_save_float32_statistics():
    x, weight = torch.randn(4, 8).half(), torch.randn(8).half()
    _, mean, _ = torch.native_layer_norm(x.npu(), [8], weight.npu(), None, 1e-5)
    assert_close(mean.cpu(), x.float().mean(1, keepdim=True))
    assert torch.native_batch_norm(x.npu(), None, None, None, None, True, 0.1, 1e-5)[1].dtype == torch.float32


LAYOUTS = {
    "qr": (lambda x: torch.linalg.qr(x).Q, (3, 1)),
    "cholesky": (torch.linalg.cholesky, (3, 1)),
    "inverse": (torch.inverse, (3, 1)),
    "solve_triangular": (lambda x: torch.linalg.solve_triangular(x, x, upper=True), (3, 1)),
    "svd": (lambda x: torch.linalg.svd(x).U, (3, 1)),
    "stft": (lambda x: torch.stft(x.flatten(), 4, window=x.new_ones(4), center=False, return_complex=True), (6, 1)),
    "gelu": (lambda x: F.gelu(x.t()), (1, 3)),
    "relu": (lambda x: F.relu(x.t()), (3, 1)),
}


@pytest.mark.parametrize(("function", "strides"), LAYOUTS.values(), ids=LAYOUTS)
def test_strides_with_values_and_without(function, strides):
    x = torch.tensor([[4.0, 1, 0], [1, 3, 1], [0, 1, 2]])
    on_card = x.npu()
    assert_close(function(on_card).cpu(), function(x))
    assert function(on_card).stride() == strides
    with DryRun():
        assert function(on_card).stride() == strides


def test_calls_that_only_the_chip_takes():
    x = torch.arange(4.0).npu()
    assert torch.tensor([15, 25, 26]).npu().round(decimals=-1).tolist() == [20, 20, 30]
    assert torch.isin(x > 1, x[:1] == 0).tolist() == [False, False, True, True]
    assert x.scatter_reduce(0, x.long() * 0, x, "add").tolist() == [6, 1, 2, 3]
    assert torch.stft(x, 4, window=x, center=False).shape == (3, 1, 2)
    assert (x - (x > 1)).tolist() == [0, 1, 1, 2] and (x > 1).abs().tolist() == [False, False, True, True]
    assert (x.int().mean().item(), (x.to(torch.uint16) > 1).sum().item()) == (1, 2)
    with pytest.raises(RuntimeError, match="Expected size"):
        torch.bmm(x.view(2, 1, 2), x.new_ones(3, 2, 1))


def test_foreach_refuses_only_what_goes_to_its_kernel():
    wide, integers = torch.ones(2, dtype=torch.float64).npu(), torch.ones(2, dtype=torch.int64).npu()
    torch._foreach_neg([wide, wide.float()])
    torch._foreach_neg([integers])
    torch._foreach_sub([integers], 0.5)
    for call in (lambda: torch._foreach_neg([wide]), lambda: torch._foreach_sub_([integers], 1)):
        with pytest.raises(RuntimeError, match=r"\[foreach.dtype\]"):
            call()


def test_cpu_scalars_are_taken_where_the_wrapper_moves_them():
    x, two = torch.ones(2, device="npu"), torch.tensor(2.0)
    assert (two / x + two * x - two).tolist() == torch.where(x > 0, two, x).tolist() == [2, 2]
    x[x > 0] = two
    x[torch.tensor([0])] = 3.0
    assert x.tolist() == [3, 2]
    with pytest.raises(RuntimeError, match=r"Expected NPU tensor(.|\n)*\[cpu-scalar\]"):
        x.index_put_((x[:1].long() * 0,), two)


def test_the_page_describes_every_difference():
    for name, columns in followed().items():
        assert all(text for entries in columns.values() for text in entries), name
    assert "| `bmm` | `out-dtype`, `jit.dtype` |  |  | Broadcasts a batch of one. |" in render()
