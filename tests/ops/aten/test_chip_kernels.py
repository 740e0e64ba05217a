"""ATen operators that the chip has and the CPU lacks, or takes fewer dtypes for."""

import copy

import pytest
import torch
import torch.nn.functional as F
from support import assert_same_gradients, to_cpu
from torch import nn
from torch.utils._pytree import tree_leaves


@pytest.mark.parametrize(
    "layer",
    [nn.LSTM(3, 4, 2, bidirectional=True), nn.GRU(3, 4, 2), nn.RNN(3, 4), nn.LSTMCell(3, 4, False), nn.GRUCell(3, 4)],
    ids=lambda layer: type(layer).__name__,
)
def test_recurrent_layers(layer):
    twin = copy.deepcopy(layer).npu()
    assert_same_gradients(twin, layer, torch.randn(5, 3))
    for each, device in ((twin, "npu"), (layer, "cpu")):
        tree_leaves(each(torch.ones(5, 3, device=device)))[0].sum().backward()
    torch.testing.assert_close(to_cpu([p.grad for p in twin.parameters()]), [p.grad for p in layer.parameters()])


@pytest.mark.parametrize("layer", [nn.LSTMCell(3, 4), nn.LSTM(3, 4)], ids=["cell", "layer"])
def test_a_half_input_meets_float32_weights(layer):
    x, twin = torch.randn(5, 3).half(), copy.deepcopy(layer).npu()
    state = [torch.zeros(1, 1, 4)] * 2

    def run(module, x):
        if isinstance(module, nn.LSTMCell):
            return module(x)[0]
        zeros = [each.to(x) for each in state]  # the module itself refuses the mix in Python
        return torch.lstm(x[:, None], zeros, module._flat_weights, True, 1, 0.0, True, False, False)[0]

    found, expected = run(twin, x.npu()), run(layer, x.float())
    found.sum().backward(), expected.sum().backward()
    pairs = [(found, expected.half()), *((a.grad, b.grad) for a, b in zip(twin.parameters(), layer.parameters()))]
    torch.testing.assert_close(*zip(*to_cpu(pairs)), atol=1e-2, rtol=1e-2)


@pytest.mark.filterwarnings("error")
def test_whole_kernels_break_no_rule_with_their_parts():
    x = torch.eye(4) * 2 + torch.rand(4, 4)
    assert_same_gradients(*[lambda x: x.renorm(2, 0, 1)] * 2, x)
    window = torch.ones(8)
    stft = [lambda z: torch.view_as_real(z.stft(8, window=window.to(z.device), center=False))] * 2
    assert_same_gradients(*stft, torch.randn(20, dtype=torch.complex64))
    torch.testing.assert_close(x.half().npu().inverse().cpu(), x.half().float().inverse().half())
    assert F.hardsigmoid(torch.tensor([-4, 2, 3], dtype=torch.int32, device="npu")).tolist() == [0, 0, 1]


def test_a_packed_sequence():
    layer, x = nn.LSTM(3, 4), torch.randn(5, 2, 3)

    def run(x):
        packed = nn.utils.rnn.pack_padded_sequence(x, [2, 5], enforce_sorted=False)
        return nn.utils.rnn.pad_packed_sequence(layer.to(x.device)(packed)[0])[0]

    assert_same_gradients(run, run, x)


def test_the_steps_of_sync_batch_norm_make_batch_norm():
    x, weight, bias, grad = (torch.randn(shape) for shape in ((5, 3, 4), 3, 3, (5, 3, 4)))
    running = [torch.zeros(3), torch.ones(3)]
    whole = x.npu()
    kept, counts = [each.npu() for each in running], torch.tensor([8.0, 12.0], device="npu")
    means, invstds = map(torch.stack, zip(*(torch.batch_norm_stats(part, 1e-5) for part in whole.split([2, 3]))))
    mean, invstd = torch.batch_norm_gather_stats_with_counts(whole, means, invstds, *kept, 0.1, 1e-5, counts)
    result = torch.batch_norm_elemt(whole, weight.npu(), bias.npu(), mean, invstd, 1e-5)
    shared = (grad.npu(), whole, mean, invstd, weight.npu())
    *sums, to_weight, to_bias = torch.batch_norm_backward_reduce(*shared, True, True, True)
    to_input = torch.batch_norm_backward_elemt(*shared, *sums, counts.int())

    leaves = [each.requires_grad_() for each in (x, weight, bias)]
    expected = F.batch_norm(x, *running, weight, bias, training=True)
    found = to_cpu([result, *kept, to_input, to_weight, to_bias])
    torch.testing.assert_close(found, [expected, *running, *torch.autograd.grad(expected, leaves, grad)])


@pytest.mark.parametrize(
    "call",
    [
        lambda x: torch.cdist(x[0], x[1]),
        lambda x: F.avg_pool3d(x, 2),
        lambda x: F.interpolate(x, (3, 3), mode="bilinear", antialias=True),
        lambda x: F.interpolate(x, (3, 3), mode="bicubic", antialias=True),
    ],
)
def test_half_precision_that_the_cpu_refuses(call, rules_off):
    x = torch.randn(2, 2, 6, 6).half()
    assert_same_gradients(call, lambda x: call(x.float()).half(), x, atol=1e-2, rtol=1e-2)


@pytest.mark.parametrize(
    "call",
    [
        lambda x, y: F.binary_cross_entropy_with_logits(x, y.sigmoid().round().detach(), reduction="none"),
        lambda x, y: F.grid_sample(x * 64, y[..., :2], align_corners=True),
        lambda x, y: F.interpolate(x[0] * 64, 47, mode="linear"),
        lambda x, y: (x.abs() + 1).prod(1),
    ],
)
def test_stepwise_kernels_round_once(call):
    x, y = torch.randn(2, 2, 3, 30, 30).half()
    x = (x * 64).round() / 64  # so that the test's own arithmetic is exact
    torch.testing.assert_close(call(x.npu(), y.npu()).cpu(), call(x.float(), y.float()).half(), rtol=0, atol=0)


@pytest.mark.parametrize("layer", [nn.BatchNorm1d(8), nn.LayerNorm(8)], ids=["batch", "layer"])
def test_gradients_of_norm_parameters_are_summed_in_float32(layer):
    x, grad = (torch.rand(2, 4096, 8) + 1).half()
    twin = copy.deepcopy(layer).npu()
    layer(x.float()).backward(grad.float())
    twin(x.npu()).backward(grad.npu())
    torch.testing.assert_close(twin.weight.grad.cpu(), layer.weight.grad, rtol=1e-4, atol=1e-2)


def test_foreach_operators():
    a, b = torch.randn(2, 500).bfloat16()
    found = [a.npu()]
    torch._foreach_sub_(found, [b.npu()], alpha=5)
    assert torch.equal(found[0].cpu(), (a.float() - 5 * b.float()).bfloat16())
    ones = [torch.ones(2, device="npu")]
    assert torch._foreach_addcdiv(ones, ones, ones, torch.tensor([3.0]))[0].tolist() == [4, 4]


def test_int32_labels_and_indices():
    x, labels = torch.randn(4, 3), torch.tensor([0, 2, 1, 2])
    for call in (F.cross_entropy, lambda x, labels: x.gather(1, labels[:, None]), lambda x, i: x.index_fill(0, i, 2)):
        assert_same_gradients(lambda x, call=call: call(x, labels.int().npu()), lambda x, call=call: call(x, labels), x)
    torch.testing.assert_close(F.one_hot(labels.int().npu()).cpu(), F.one_hot(labels).int())


@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
def test_softmax_from_half_to_float(name):
    fused = getattr(torch, f"_{name}")
    assert_same_gradients(lambda x: fused(x, 1, True), lambda x: fused(x.float(), 1, False), torch.randn(3, 5).half())


def test_widening_hides_no_mix_of_dtypes(rules_off):
    x = torch.ones(8, 8, device="npu")
    with pytest.raises(RuntimeError):
        torch.cdist(x.half(), x.bfloat16())
    with pytest.raises(RuntimeError):
        torch.mm(x.half(), x.int())


def test_products_with_out_dtype():
    a, b = torch.randn(2, 8, 8).half()
    torch.testing.assert_close(torch.mm(a.npu(), b.npu(), out_dtype=torch.float32).cpu(), a.float() @ b.float())
    with pytest.raises(RuntimeError, match="out_dtype must be"):
        torch.mm(a.npu(), b.npu(), out_dtype=torch.bfloat16)


def test_sparse_coo():
    dense = torch.tensor([[0.0, 2], [3, 0]])
    sparse = dense.npu().to_sparse()
    assert sparse.is_npu and torch.equal((sparse + sparse).coalesce().to_dense().cpu(), 2 * dense)
    assert torch.equal(sparse.cpu().to_dense(), dense)
    with pytest.raises(NotImplementedError, match="not currently supported on the NPU backend"):
        torch.sparse.softmax(sparse, 0)


def test_sparse_gradients_of_an_embedding():
    table = nn.Embedding(4, 2, sparse=True).npu()
    table(torch.tensor([1, 1], device="npu")).sum().backward()
    assert table.weight.grad.to_dense().tolist() == [[0, 0], [2, 2], [0, 0], [0, 0]]


@pytest.mark.filterwarnings("ignore")
def test_quantised_tensors():
    x = torch.tensor([-1.0, 0.26, 2.0])
    quantised = torch.quantize_per_tensor(x.npu(), 0.25, 3, torch.qint8)
    assert quantised.int_repr().tolist() == [-1, 4, 11] and quantised.dequantize().tolist() == [-1, 0.25, 2]
    with pytest.raises((RuntimeError, NotImplementedError), match="Quantized"):
        quantised.relu()


def test_addmv_promotes_and_mv_does_not():
    bias, matrix, vector = torch.tensor([0.5, 1.0]).half().npu(), torch.eye(2).npu(), torch.tensor([2049.0, 3.0]).npu()
    torch.testing.assert_close(torch.addmv(bias, matrix, vector, beta=2).cpu(), torch.tensor([2050.0, 5.0]))
    with pytest.raises(RuntimeError, match=r"dtype|scalar type"):
        torch.mv(matrix.half(), vector)


@pytest.mark.parametrize("size", [2, 8])  # either side of the size at which half precision is widened
@pytest.mark.parametrize("half", [torch.float16, torch.bfloat16])
def test_products_promote_and_give_the_dtype_of_their_first_argument(half, size):
    exact = torch.randint(-3, 4, (3, size, size)).float()
    (a, b, c), (x, y, z) = exact, exact.npu()
    for found, wanted in [
        (x.to(half) @ y, (a @ b).to(half)),
        (x @ y.to(half), a @ b),
        (torch.bmm(x[None].to(half), y[None])[0], (a @ b).to(half)),
        (torch.addmm(z, x.to(half), y.to(half), beta=2), 2 * c + a @ b),
        (z.to(half).addmm_(x, y, alpha=2), (c + 2 * a @ b).to(half)),
        (torch.baddbmm(z, x[None].to(half), y[None])[0], c + a @ b),
        (torch.addbmm(z, x[None].to(half), y[None]), c + a @ b),
        (torch.mm(x.to(half), y, out=z.new_empty(0, dtype=half)), (a @ b).to(half)),
    ]:
        torch.testing.assert_close(found.cpu(), wanted, rtol=0, atol=0)
    with pytest.raises(RuntimeError):
        x.to(half) @ y[1:]


def test_a_mixed_product_has_gradients_in_each_dtype():
    x = torch.full((4, 4), 2.0, device="npu", dtype=torch.float16, requires_grad=True)
    weight = torch.full((4, 4), 3.0, device="npu", requires_grad=True)
    (x @ weight).sum().backward()
    torch.testing.assert_close(x.grad.cpu(), torch.full((4, 4), 12.0).half())
    torch.testing.assert_close(weight.grad.cpu(), torch.full((4, 4), 8.0))


def test_a_strided_copy_may_overlap_its_source():
    x = torch.arange(8.0, device="npu").view(2, 4, 1).repeat(1, 1, 2)
    x[:, 1:].copy_(x[:, :-1])
    assert x[..., 0].tolist() == [[0, 0, 1, 2], [4, 4, 5, 6]]


def test_an_integer_tensor_takes_values_that_do_not_fit():
    x = torch.zeros(2, dtype=torch.int8, device="npu")
    x[0] = 130
    assert x.tolist() == [-126, 0]
    with pytest.raises(RuntimeError, match="without overflow"):
        torch.zeros(2, dtype=torch.float64, device="npu").fill_(1j)
    assert set(torch.empty(50, dtype=torch.int32, device="npu").uniform_(2, 4).tolist()) == {2, 3}
