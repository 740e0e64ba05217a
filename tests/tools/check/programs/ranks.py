"""Each line that must be reported ends with `# RULE COUNT`."""

import torch
import torch.distributed as dist

dist.init_process_group("hccl")
rank = dist.get_rank()
torch.npu.set_device(rank)
side = torch.npu.Stream()

x = torch.ones(4, device="npu").double()  # float64-cast 2
if rank == 1:
    x.double()  # float64-cast 1

work = dist.all_reduce(x, async_op=True)
too_soon = x * 2  # stream-race 2
work.wait()
in_time = x * 2

work = dist.all_reduce(x, async_op=True)
with torch.npu.stream(side):
    work.wait()
    on_the_waiting_stream = x * 2
dist.all_reduce(x)  # stream-race 2
dist.barrier()

received = torch.zeros_like(x)
for work in dist.batch_isend_irecv([dist.P2POp(dist.isend, x, 1 - rank), dist.P2POp(dist.irecv, received, 1 - rank)]):
    work.wait()
assert (received + x).tolist() == [16] * 4
dist.all_reduce(x, async_op=True).get_future().then(lambda future: future.value()[0].div_(2)).wait()
dist.destroy_process_group()
