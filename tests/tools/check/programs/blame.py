"""Each line that must be reported ends with `# RULE COUNT`."""

import multiprocessing
import subprocess
import sys

import installed_library
import torch


def widen():
    return torch.ones(2, device="npu").double()  # float64-cast 3


class Widening(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad.double()  # float64-cast 1


def child():
    widen()  # a forked child leaves through os._exit


if sys.argv[1:]:
    widen()
    sys.exit()

forked = multiprocessing.get_context("fork").Process(target=child)
forked.start()
forked.join()
subprocess.run([sys.executable, __file__, "child"], check=True)
widen()

x = torch.arange(3, dtype=torch.float64, device="npu")
assert x.repeat_interleave(2).tolist() == [0, 0, 1, 1, 2, 2]  # repeat_interleave.dtype 1
installed_library.stretch(x)  # repeat_interleave.dtype 1

leaf = torch.ones(3, device="npu", requires_grad=True)
for _ in range(2):
    margin = torch.nn.functional.multi_margin_loss(leaf * 2, torch.tensor(0).npu())  # cpu-fallback 2
    loss = margin.square().sum()
    loss.backward()
Widening.apply(torch.ones(2, device="npu", requires_grad=True)).sum().backward()

total = torch.zeros(4, device="npu")
for step in range(50):
    total += 1
    total.sum().item()  # host-sync 50
    total.cpu()  # host-sync 50
    total[total > 0]  # host-sync 50
    if step % 10 == 0:
        total.sum().item()
    torch.ops.npu.npu_rms_norm(total, total)
torch.nn.Sequential(*(torch.nn.Linear(2, 2) for _ in range(30))).to("npu").cpu()
