"""The ways in which lending device tensors to CPU kernels can go wrong."""

import gc
import threading

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from npusim.ops.aten.stand_ins import STAND_INS


def test_results_are_on_the_device_of_the_arguments():
    x = torch.arange(6.0, device="npu:3")
    y = (x * 2).sum()
    assert (y.device, y.item()) == (torch.device("npu:3"), 30)
    assert torch.npu.current_device() == 0


def test_module_to_keeps_parameters_tied_and_known_to_an_earlier_optimizer():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    model[1].weight = model[0].weight
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    before = model[0].weight.detach().clone()
    model.to("npu")(torch.ones(4, device="npu")).sum().backward()
    optimizer.step()
    assert model[1].weight is model[0].weight
    torch.testing.assert_close(model[0].weight.cpu(), before - model[0].weight.grad.cpu())


@pytest.mark.parametrize(
    "call",
    [
        lambda host, x: host.add_(x),
        lambda host, x: host[0].add_(x[0]),
        lambda host, x: torch.add(x, x, out=host),
        lambda host, x: x + host,
        lambda host, x: torch.cat([x, host]),
        lambda host, x: x + x.to("npu:1"),
        lambda host, x: x.index_select(0, host.long()),
        lambda host, x: torch._foreach_add_([x], [host]),
        lambda host, x: torch._foreach_add_([host, x], [x, host]),
    ],
)
def test_mixed_devices_are_refused_and_harm_neither_tensor(call):
    host, x = torch.ones(3), torch.ones(3, device="npu")
    with pytest.raises(RuntimeError, match="Expected all tensors to be on the same device"):
        call(host, x)
    assert host.is_cpu and host.tolist() == x.tolist() == [1, 1, 1]


def test_the_message_names_both_devices():
    with pytest.raises(
        RuntimeError, match="found at least two devices, npu:1 and npu:0! Argument 'other' of aten::mul"
    ):
        torch.ones(1, device="npu:1") * torch.ones(1, device="npu:0")


def test_a_foreach_list_may_span_devices():
    places = [torch.device(name) for name in ("cpu", "npu:0", "npu:1")]
    tensors = [torch.tensor([3.0, 4.0], device=place) for place in places]
    torch._foreach_add_(tensors, tensors, alpha=2)
    norms = torch._foreach_norm(tensors)
    assert [(norm.device, norm.item()) for norm in norms] == [(place, 15) for place in places]


def test_a_foreach_list_that_spans_cards_has_gradients():
    leaves = [torch.tensor([3.0], device=f"npu:{card}", requires_grad=True) for card in (0, 1)]
    sum(square.cpu() for square in torch._foreach_pow(leaves, 2)).backward()
    assert [(leaf.grad.device.index, leaf.grad.item()) for leaf in leaves] == [(0, 6), (1, 6)]


def test_a_cpu_tensor_is_written_at_indices_on_a_card_but_not_with_values_from_one():
    host, places, values = torch.zeros(3), torch.tensor([2, 0], device="npu"), torch.tensor([5.0, 6.0])
    result = host.index_put((places,), values)
    assert result.is_cpu and result.tolist() == host.index_put_((places,), values).tolist() == [6, 0, 5]
    with pytest.raises(RuntimeError, match="same device"):
        host.index_put_((places,), values.npu() + 1)
    assert host.tolist() == [6, 0, 5]


def test_cpu_scalars_and_indices_are_taken():
    x = torch.arange(4.0, device="npu")
    assert (torch.tensor(2.0) * x + torch.tensor(1.0)).tolist() == [1, 3, 5, 7]
    assert x[torch.tensor([3, 0])].tolist() == [3, 0]


def test_conjugate_and_negative_views_copy(rules_off):
    z = torch.tensor([1 + 2j, 3 - 4j])
    assert z.npu().conj().cpu().tolist() == [1 - 2j, 3 + 4j]
    assert z.conj().npu().tolist() == [1 - 2j, 3 + 4j]
    assert z.npu().conj().imag.clone().tolist() == [-2, 4]


def test_forward_mode_derivatives():
    def cubic(x):
        return (x**3).sum()

    x = torch.tensor([1.0, 2.0], device="npu")
    assert torch.func.jvp(cubic, (x,), (torch.ones_like(x),))[1].item() == 15
    assert torch.func.hessian(cubic)(x).tolist() == [[6, 0], [0, 12]]


def test_overlap_between_aliases_is_seen():
    x = torch.zeros(8, device="npu")
    with pytest.raises(RuntimeError, match="some elements of the input tensor"):
        x[1:].add_(x[:-1])
    with pytest.raises(RuntimeError, match="more than one element of the written-to tensor"):
        x[:1].expand(4).add_(1)
    assert x[4:].add_(x[:4] + 1).tolist() == [1] * 4


def test_cat_of_very_many_tensors():
    whole = torch.arange(10_000, device="npu")
    assert torch.equal(torch.cat([part.clone() for part in whole.split(1)]), whole)


def test_attention_keeps_no_score_matrix():
    q = torch.randn(1, 2, 1024, 16, device="npu", requires_grad=True)
    torch.npu.reset_peak_memory_stats()
    before = torch.npu.memory_allocated()
    F.scaled_dot_product_attention(q, q, q, is_causal=True).sum().backward()
    assert torch.npu.max_memory_allocated() - before < 1024 * 1024 * 4


def test_transformer_encoder_in_eval_with_padding():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 2).eval()
    x, padding = torch.randn(2, 5, 8), torch.arange(5) >= torch.tensor([[5], [3]])
    with torch.no_grad():
        expected = model(x, src_key_padding_mask=padding)
        found = model.npu()(x.npu(), src_key_padding_mask=padding.npu()).cpu()
    torch.testing.assert_close(found[~padding], expected[~padding])


def test_backward_before_the_import(run_python):
    done = run_python("""
        import torch
        torch.ones(1, requires_grad=True).sum().backward()
        import threading, torch_npu

        def step():
            x = torch.ones(2, device="npu", requires_grad=True)
            (3 * x).sum().backward()
            print(x.grad.tolist())

        step()
        thread = threading.Thread(target=step)
        thread.start(), thread.join()
    """)
    assert done.stdout.splitlines() == ["[3.0, 3.0]"] * 2, done.stderr


@pytest.mark.parametrize("use", [lambda x: x + 1, torch.Tensor.cpu, torch.Tensor.clone, torch.Tensor.zero_, repr])
def test_a_freed_storage_is_an_error(use):
    x = torch.ones(100, device="npu")
    x.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="storage was freed"):
        use(x)
    x.untyped_storage().resize_(400)
    assert x.fill_(2).sum().item() == 200


def test_set_grows_the_storage():
    storage = torch.UntypedStorage(8, device="npu")
    x = torch.empty(0, device="npu").set_(storage, 0, (50,), (1,))
    assert storage.nbytes() == 200 and x.fill_(1).sum().item() == 50


def test_only_writes_materialise_a_lazy_clone():
    x = torch.ones(4, device="npu")
    lazy = x._lazy_clone()
    assert (lazy + 1).tolist() == [2] * 4 and torch._C._is_cow_tensor(lazy)
    assert lazy.add_(1).tolist() == [2] * 4 and x.tolist() == [1] * 4


def test_results_are_contiguous_as_on_the_chip():
    x = torch.arange(6.0, device="npu").view(2, 3)
    assert (x.t() + 1).view(-1).tolist() == [1, 4, 2, 5, 3, 6]


def test_out_is_resized_and_its_views_follow():
    out = torch.empty(0, device="npu")
    alias = out.view(-1)
    assert torch.add(torch.ones(300, device="npu"), 1, out=out) is out
    assert out.sum().item() == 600 and alias.untyped_storage().data_ptr() == out.data_ptr()


def test_in_place_operators_invalidate_saved_tensors():
    x = torch.ones(3, device="npu", requires_grad=True)
    y = x.exp()
    torch._foreach_add_([y.detach()], 1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_a_result_made_in_python_is_adopted_without_a_copy(monkeypatch):
    addresses, kept = [], []

    def body(input, mask, scale):
        result = input * scale
        addresses.append(result.data_ptr())
        kept.extend([result] * (scale < 0))
        return result

    monkeypatch.setitem(STAND_INS, "aten::_masked_scale", body)
    x = torch.ones(4, device="npu")
    assert torch._masked_scale(x, x, 2).data_ptr() == addresses[0]
    assert torch._masked_scale(x, x, -2).data_ptr() != addresses[1]  # Python still holds this one


def test_threads_leave_the_books_balanced():
    totals = {}

    def work(index):
        x = torch.zeros(16, device=f"npu:{index % 2}")
        for _ in range(2000):
            x = x + 1
        totals[index] = x.sum().item()

    gc.collect()
    before = [torch.npu.memory_allocated(device) for device in (0, 1)]
    threads = [threading.Thread(target=work, args=(index,)) for index in range(8)]
    for step in (threading.Thread.start, threading.Thread.join):
        for thread in threads:
            step(thread)
    assert totals == dict.fromkeys(range(8), 32000)
    assert [torch.npu.memory_allocated(device) for device in (0, 1)] == before


def test_a_million_operators_on_eight_threads_leave_the_host_flat(run_python):
    done = run_python("""
        import pathlib, threading, torch, torch_npu

        def work(count):
            x = torch.zeros(16, device="npu")
            for _ in range(count // 5):
                x = (x + x).mul_(0.5).view(4, 4).clone().view(16)

        def pages_after(count):
            threads = [threading.Thread(target=work, args=(count // 8,)) for _ in range(8)]
            [thread.start() for thread in threads], [thread.join() for thread in threads]
            return int(pathlib.Path("/proc/self/statm").read_text().split()[1])

        warm = pages_after(20_000)
        print(pages_after(1_000_000) - warm)
    """)
    assert int(done.stdout) < 1024  # four bytes an operator
