"""Each marked line races with a non_blocking copy, and no other does."""

import torch

x, side = torch.ones(8, device="npu"), torch.npu.Stream()
pinned = torch.zeros(8).pin_memory()

y = x.to("cpu", non_blocking=True)  # earlier
y.view(2, 4), y.shape, torch.empty_like(y), y.is_pinned(), y.to("npu", non_blocking=True)
y.detach().cpu().tolist()  # host-race
y.numpy()  # early-array
torch.npu.synchronize()
y.sum()

pinned[:4].copy_(x[:4], non_blocking=True)  # earlier
pinned[4:].tolist()
pinned[3].sum()  # host-race
x.sum().item()
pinned.tolist()

x.copy_(pinned, non_blocking=True)  # earlier
done = torch.npu.current_stream().record_event()
pinned.sum()
pinned[0] = 5  # host-race
done.synchronize()
pinned[0] = 6

array = pinned.numpy()
x.copy_(pinned, non_blocking=True)  # changed
array[1] = 7
torch.npu.synchronize()
x.copy_(pinned, non_blocking=True)
torch.npu.empty_cache()
array[1] = 8

pinned.copy_(x, non_blocking=True)  # earlier
with torch.npu.stream(side):
    pinned.to("npu", non_blocking=True)  # host-race
torch.npu.synchronize()

# The chip waits for memory that is not pinned, or not contiguous.
plain = torch.zeros(8)
plain.copy_(x, non_blocking=True).sum()
pinned[::2].copy_(x[:4], non_blocking=True).sum()

# Freed pinned memory is not handed out while its copy runs.
for _ in range(4):
    torch.ones(8).pin_memory().add_(1).to("npu", non_blocking=True)
