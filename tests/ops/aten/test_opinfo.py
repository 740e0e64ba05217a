"""A few samples of every operator in PyTorch's OpInfo database, forward and backward, against the CPU."""

import itertools

import pytest
import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_leaves, tree_map_only

pytestmark = pytest.mark.filterwarnings("ignore")

# Their results are uninitialised or stay on the CPU, they read the storage's layout, or the chip lacks them.
UNCOMPARABLE = ("empty", "new_empty", "resize", "cpu", "as_strided", "tensor_split", "jiterator", "sparse.")
OPERATORS = [
    op
    for op in op_db
    if not op.name.startswith(UNCOMPARABLE)
    and op.name not in ("to", "to_sparse")
    and op.supports_dtype(torch.float32, "cpu")
]
# Relative to the largest value: both devices round every step of a composite, not always alike.
TOLERANCES = {torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 5e-2}


# The CPU's half kernels for these overflow or misplace samples, so the reference is its float32 kernel.
ROUNDED_ONCE = ("grid_sample", "soft_margin_loss")


def evaluate(op, sample, device, wide=False):
    def copy(tensor):
        dtype = torch.float32 if wide and tensor.is_floating_point() else tensor.dtype
        return tensor.detach().to(device, dtype, copy=True).requires_grad_(tensor.requires_grad)

    arguments = tree_map_only(torch.Tensor, copy, (sample.input, list(sample.args), sample.kwargs))
    if op.is_factory_function or "device" in sample.kwargs or op.name in ("randn", "randint", "eye", "scalar_tensor"):
        arguments[2]["device"] = device
    result = op(arguments[0], *arguments[1], **arguments[2])
    leaves = [leaf for leaf in tree_leaves(arguments) if getattr(leaf, "requires_grad", False)]
    roots = [root for root in tree_leaves(sample.output_process_fn_grad(result)) if getattr(root, "requires_grad", 0)]
    seeds = [torch.ones_like(root) for root in roots]
    return tree_leaves([result, torch.autograd.grad(roots, leaves, seeds, allow_unused=True) if roots else []])


@pytest.mark.parametrize(
    "op",  # CI has time for every third
    [pytest.param(op, id=op.full_name, marks=[pytest.mark.slow] * bool(at % 3)) for at, op in enumerate(OPERATORS)],
)
def test_operator(op, rules_off, monkeypatch):
    monkeypatch.setattr(
        "torch.testing._internal.common_methods_invocations.wrapper_set_seed",
        lambda function, *args, **kwargs: function(*args, **kwargs),  # so that random draws show
    )
    for dtype in (dtype for dtype in TOLERANCES if op.supports_dtype(dtype, "cpu")):
        differentiable = op.supports_autograd and dtype in op.supported_backward_dtypes("cpu")
        samples = list(itertools.islice(op.sample_inputs("cpu", dtype, requires_grad=differentiable), 6))
        for sample in samples[::-3]:
            state = torch.get_rng_state()
            wide = op.name.removeprefix("nn.functional.").startswith(ROUNDED_ONCE)
            expected = [each.to(dtype) if wide else each for each in evaluate(op, sample, "cpu", wide)]
            is_random = not torch.equal(state, torch.get_rng_state())
            for found, wanted in zip(evaluate(op, sample, "npu"), expected, strict=True):
                if not isinstance(wanted, torch.Tensor):
                    assert is_random or found == wanted
                    continue
                assert (found.device.type, found.dtype, found.shape) == ("npu", wanted.dtype, wanted.shape)
                if not is_random and wanted.numel():
                    wanted = wanted.to_dense()
                    scale = wanted.to(torch.complex128).abs().nan_to_num(0, 0).max().item()
                    margin = TOLERANCES[dtype] * scale if wanted.is_floating_point() or wanted.is_complex() else 0
                    torch.testing.assert_close(found.cpu().to_dense(), wanted, rtol=0, atol=margin, equal_nan=True)
