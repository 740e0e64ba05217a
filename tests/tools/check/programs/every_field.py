"""On two ranks and two chips, its report has a value in every field. tests/fixtures/report-1.json is from 0.1.0."""

import torch
import torch.distributed as dist
from installed_library import widen

import torch_npu  # noqa: F401

dist.init_process_group("hccl")
torch.npu.set_device(dist.get_rank())

x = torch.ones(4, device="npu", requires_grad=True)
widen(x.detach())
x.detach().bfloat16()
loss = torch.nn.functional.multi_margin_loss(x * 2, torch.tensor(0).npu())
loss.backward()

y = torch.ones(4, device="npu")
with torch.npu.stream(torch.npu.Stream()):
    z = y * 2
dist.destroy_process_group()
