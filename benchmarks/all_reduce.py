"""Time an all-reduce under `hccl` against plain Gloo, in turns, in the same processes."""

import argparse
import statistics
import tempfile
import time

import torch
import torch.distributed as dist

import torch_npu  # noqa: F401

WARM_UP = 3


def seconds(tensor: torch.Tensor) -> float:
    tensor.fill_(1)
    dist.all_reduce(torch.zeros(1))  # start together
    start = time.perf_counter()
    dist.all_reduce(tensor)
    elapsed = time.perf_counter() - start
    assert tensor[-1].item() == dist.get_world_size()
    return elapsed


def measure(rank: int, settings: argparse.Namespace, store: str) -> None:
    torch.set_num_threads(1)
    torch.npu.set_device(rank)
    dist.init_process_group("cpu:gloo,npu:hccl", store, world_size=settings.ranks, rank=rank)
    tensors = {device: torch.empty(round(settings.mib * 2**20) // 4, device=device) for device in ("cpu", "npu")}
    times: dict[str, list[float]] = {device: [] for device in tensors}
    for turn in range(WARM_UP + settings.repeats):
        for device in sorted(tensors, reverse=bool(turn % 2)):  # neither is always first
            times[device].append(seconds(tensors[device]))
    dist.destroy_process_group()
    if rank == 0:
        gloo, hccl = times["cpu"][WARM_UP:], times["npu"][WARM_UP:]
        print(f"all_reduce of {settings.mib:g} MiB of float32 on {settings.ranks} ranks, median of {settings.repeats}")
        print(f"gloo   {statistics.median(gloo) * 1e3:.2f} ms\nhccl   {statistics.median(hccl) * 1e3:.2f} ms")
        print(f"ratio  {statistics.median(ours / theirs for ours, theirs in zip(hccl, gloo)):.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mib", type=float, default=64)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--repeats", type=int, default=200)
    settings = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(measure, (settings, f"file://{folder}/store"), settings.ranks)


if __name__ == "__main__":
    main()
