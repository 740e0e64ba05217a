"""Train the Llama of llama.py on several cards with FSDP2, and compare the weights with those of one CPU process.

npusim run --nproc 4 examples/train_fsdp2.py
"""

import argparse
import os

import torch
import torch.distributed as dist
from llama import Config, Llama, PlainOps, batch, loss_on
from torch import Tensor
from torch.distributed.fsdp import fully_shard

import torch_npu  # noqa: F401

WINDOWS_A_RANK = 2


def train(model: Llama, steps: int, ranks: int, share: slice = slice(None)) -> Tensor:
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    losses = []
    for step in range(steps):
        loss = loss_on(model, batch(step, WINDOWS_A_RANK * ranks)[share].to(model.cos.device, non_blocking=True))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.detach())
    return torch.stack(losses)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=20)
    steps = parser.parse_args().steps
    if steps < 1:
        parser.error("--steps must be at least 1")
    if "LOCAL_RANK" not in os.environ:
        parser.error("start this with `npusim run --nproc N`, or with torchrun")

    torch.npu.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("hccl")
    rank, ranks = dist.get_rank(), dist.get_world_size()

    torch.manual_seed(0)
    twin, model = Llama(Config(), PlainOps), Llama(Config())
    model.load_state_dict(twin.state_dict())
    for module in (*model.blocks, model):
        fully_shard(module)

    losses = train(model, steps, ranks, slice(rank, None, ranks))
    dist.all_reduce(losses, dist.ReduceOp.AVG)
    held = sum(parameter.to_local().numel() for parameter in model.parameters())
    weights = {name: parameter.full_tensor().cpu() for name, parameter in model.state_dict().items()}
    dist.destroy_process_group()

    if rank == 0:
        total = sum(weight.numel() for weight in weights.values())
        print(f"{ranks} ranks on {torch.npu.get_device_name()}; the first holds {held:,} of {total:,} weights")
        found, expected = losses.tolist(), train(twin, steps, ranks).tolist()
        for step in sorted({*range(0, steps, 5), steps - 1}):
            print(f"  step {step:3}   sharded loss {found[step]:.4f}   one process {expected[step]:.4f}")
        torch.testing.assert_close(weights, dict(twin.state_dict()), rtol=1e-3, atol=1e-4)
        print("The weights match those of one process")


if __name__ == "__main__":
    main()
