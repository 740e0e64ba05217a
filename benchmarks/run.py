"""Print the time on `npu` over the time on the CPU, for each workload and for the most used fused operators."""

import argparse
import os
import resource
import statistics
import subprocess
import sys
from pathlib import Path

import torch
from fused import FUSED
from timing import compare
from workloads import WORKLOADS, Workload

from npusim.numerics.dtypes import short_name
from npusim.ops.aten.half_precision import emulated_dtypes

IMPORT = "import time, torch; start = time.perf_counter(); import torch_npu; print(time.perf_counter() - start)"


def print_row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def print_heading(*titles: str) -> None:
    print()
    print_row(*titles)
    print("|---" + "|---:" * (len(titles) - 1) + "|")


def duration(seconds: float) -> str:
    return f"{seconds * 1e6:.1f} µs" if seconds < 1e-4 else f"{seconds * 1e3:.1f} ms"


def against(ratio: float, target: float) -> str:
    return f"{ratio:.2f}{' MISSED' * (round(ratio, 2) > target)}"


def measure(workload: Workload, scale: int, budget: float) -> list[str]:
    """The CPU's own half path can take minutes at the larger size, so it is timed only at the first."""
    torch.npu.reset_peak_memory_stats()
    has_own_path = workload.dtype != torch.float32 and scale == 1
    others = [workload.build(device, workload.dtype, scale) for device in ["npu", "cpu"][: 1 + has_own_path]]
    seconds, (ours, *own) = compare(workload.build("cpu", torch.float32, scale), others, budget)
    peak = f"{torch.npu.max_memory_allocated() / 2**20:.0f}"
    return [duration(seconds), f"{own[0]:.2f}" if own else "", against(ours, workload.target), peak]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--match", default="", help="only the rows whose name contains this")
    parser.add_argument("--seconds", type=float, default=4, help="time to spend on each figure")
    parser.add_argument("--scales", type=int, nargs="+", default=[1, 10], help="multiples of each row's size")
    options = parser.parse_args()
    os.environ["NPUSIM_DISABLE"] = "npu_dynamic_mx_quant.chip,dtype.narrow_float"  # one chip runs every row

    cpu = next(line for line in Path("/proc/cpuinfo").read_text().splitlines() if line.startswith("model name"))
    widened = " and ".join(map(short_name, emulated_dtypes())) or "nothing"
    print(f"{cpu.partition(': ')[2]}, {torch.get_num_threads()} threads, torch {torch.__version__}; widens {widened}")

    for scale in options.scales:
        print_heading(f"work at {scale}x", "CPU in float32", "CPU in this dtype", "npu", "device peak, MiB", "target")
        for workload in WORKLOADS:
            if options.match in (name := f"{workload.name}, {short_name(workload.dtype)}"):
                print_row(name, *measure(workload, scale, options.seconds), f"{workload.target:.2f}")

    print_heading("fused operator", *(f"{title} at {scale}x" for scale in options.scales for title in ("plain", "npu")))
    for build in (build for build in FUSED if options.match in build.__name__):
        cells = []
        for scale in options.scales:
            plain, fused = build(512 * scale)
            seconds, (ratio,) = compare(plain, [fused], options.seconds / 2)
            cells += [duration(seconds), against(ratio, 1)]
        print_row(f"`{build.__name__}`", *cells)

    print(f"\nPeak host memory of this run: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10} MiB")
    if options.match in "import":
        seconds = statistics.median(float(subprocess.check_output([sys.executable, "-c", IMPORT])) for _ in range(5))
        print(f"Seconds that import torch_npu adds to import torch: {against(seconds, 0.3)} (target 0.30)")


if __name__ == "__main__":
    main()
