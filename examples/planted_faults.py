"""A training loop that works on a CPU, with five faults that show on an Ascend chip. Run it under `npusim check`."""

import torch
from torch import nn

import torch_npu  # noqa: F401

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(256, 1024), nn.ReLU(), nn.Linear(1024, 256)).npu()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

angles = torch.arange(128, dtype=torch.float64, device="npu")
positions = angles.repeat_interleave(2).sin().float()
phases = torch.polar(torch.ones(64), torch.rand(64)).npu()
shifts = phases[torch.randint(64, (512,), device="npu")].real[:, None]

data = torch.randn(30, 512, 256).pin_memory()
loader = torch.npu.Stream()
losses = []
for rows in data:
    with torch.npu.stream(loader):
        batch = rows.to("npu", non_blocking=True)
    inputs = batch + positions + shifts
    loss = (model(inputs) - inputs).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    losses.append(loss.item())

norm = model[0].weight.double().norm()
print(f"loss {losses[0]:.3f} -> {losses[-1]:.3f}, weight norm {norm:.3f}")
