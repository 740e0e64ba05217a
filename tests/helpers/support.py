"""Helpers shared by the tests."""

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import torch_npu  # noqa: F401


def to_npu(tree):
    return tree_map_only(torch.Tensor, lambda t: t.detach().npu().requires_grad_(t.requires_grad), tree)


def to_cpu(tree):
    def copied(tensor):  # torch 2.9 cannot copy float4
        is_float4 = tensor.dtype == torch.float4_e2m1fn_x2
        return tensor.view(torch.uint8).cpu().view(tensor.dtype) if is_float4 else tensor.detach().cpu()

    return tree_map_only(torch.Tensor, copied, tree)


def printed(done):
    """A process's output, less what the Gloo of torch 2.9 adds."""
    return "".join(line for line in done.stdout.splitlines(keepends=True) if not line.startswith("[Gloo]"))


def run_op(name, *args, opcheck=("test_schema", "test_faketensor"), **kwargs):
    """Run `npu_x`, `npu_x.overload` or `atb::npu_x` on copies of the arguments, and return its results on the CPU.

    Pass fewer `opcheck` tests where the schema rules one out, as when it hides a mutation.
    """
    namespace, _, rest = name.rpartition("::")
    packet, _, overload = rest.partition(".")
    op = getattr(getattr(getattr(torch.ops, namespace or "npu"), packet), overload or "default")
    dtypes = {t.dtype for t in tree_leaves((args, kwargs)) if isinstance(t, torch.Tensor)}
    if any(dtype.is_complex or "float8" in str(dtype) for dtype in dtypes):
        opcheck = tuple(test for test in opcheck if test != "test_schema")  # it calls allclose, which lacks these
    if opcheck:
        torch.library.opcheck(op, to_npu(args), to_npu(kwargs), test_utils=opcheck)
    return to_cpu(op(*to_npu(args), **to_npu(kwargs)))


def assert_same_gradients(on_npu, on_cpu, *inputs, **tolerances):
    """Two functions of the same tensors, one run on each device, agree in every result and input gradient."""

    def evaluate(function, device):
        leaves = [each.detach().to(device).requires_grad_() for each in inputs]
        results = tree_leaves(function(*leaves))
        generator = torch.Generator().manual_seed(0)
        seeds = [torch.randn(each.shape, generator=generator).to(each) for each in results]
        return to_cpu([*results, *torch.autograd.grad(results, leaves, seeds)])

    torch.testing.assert_close(evaluate(on_npu, "npu"), evaluate(on_cpu, "cpu"), **tolerances)
