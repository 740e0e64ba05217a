"""ATen's operators without values, against computed calls. tests/ops/test_samples.py has the custom ones."""

import pytest
import torch
import torch.nn.functional as F

from npusim.device.calls import tensors
from npusim.device.dry_runs import DryRun


def outline(results):
    return [(each.dtype, each.shape, each.stride(), each.device) for each in tensors(results)]


def training_step(x):
    weight = torch.ones(8, 8, device="npu", dtype=x.dtype, requires_grad=True)
    hidden = F.layer_norm(x @ weight, [8])[None, None]
    attended = F.dropout(F.scaled_dot_product_attention(hidden, hidden, hidden, is_causal=True))
    return torch.autograd.grad(F.cross_entropy(attended[0, 0], x.argmax(1)), weight)


PROGRAMS = {
    "transposed": lambda x: (x.t() + 1, x.t().clone(), x.t().sort(0)),
    "out=": lambda x: torch.mul(x, x, out=x.new_empty(0)),
    "mixed product": lambda x: x.t() @ x.float(),
    "stand-in": lambda x: torch.histc(x.int(), 4, 0, 4),
    "training": training_step,
}


@pytest.mark.parametrize("program", PROGRAMS.values(), ids=PROGRAMS)
def test_the_same_results_and_the_same_peak(program, monkeypatch):
    def run():
        x = torch.ones(64, 8, device="npu").half()
        torch.npu.reset_peak_memory_stats()
        before = torch.npu.memory_allocated()
        return outline(program(x)), torch.npu.max_memory_allocated() - before

    computed = run()
    monkeypatch.delattr(DryRun, "copies_with_values")
    with DryRun():
        assert run() == computed


@pytest.mark.parametrize(
    ("phrase", "program"),
    [
        ("index.dtype", lambda x: x.cfloat()[x.long()]),
        ("same device", lambda x: x + torch.ones(2)),
        ("must match", lambda x: x + x.new_ones(3)),
    ],
)
def test_the_same_refusals(phrase, program):
    x = torch.ones(2, device="npu")
    with pytest.raises(RuntimeError, match=phrase), DryRun():
        program(x)
