"""Print the tables of docs/performance.md: models, the most used fused operators, and a graph's replay."""

import argparse
import os
import resource
import statistics
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

import torch
from fused import FUSED, Pair, with_changing_values
from timing import compare
from workloads import GRAPHS, WORKLOADS, Workload, eager_and_replayed

from npusim.device.core import native
from npusim.device.plans import replan
from npusim.numerics.dtypes import short_name
from npusim.ops.aten.half_precision import emulated_dtypes
from npusim.target import machine

IMPORT = "import time, torch; start = time.process_time(); import torch_npu; print(time.process_time() - start)"
FUSED_TARGETS = {4: 1.5, 512: 1, 5120: 1}  # by the number of tokens
REPLAY_TARGET = 0.7


def print_row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def print_heading(*titles: str) -> None:
    print()
    print_row(*titles)
    print("|---" + "|---:" * (len(titles) - 1) + "|")


def duration(seconds: float) -> str:
    if seconds < 1e-3:
        return f"{seconds * 1e6:.{int(seconds < 1e-5)}f} µs"
    return f"{seconds * 1e3:,.{int(seconds < 0.1)}f} ms"


def against(ratio: float, target: float) -> str:
    """In bold if it misses."""
    return f"**{ratio:.2f}**" if round(ratio, 2) > target else f"{ratio:.2f}"


def measure(workload: Workload, scale: int, budget: float) -> list[str]:
    """The CPU's own half path can take minutes at the larger size, so it is timed only at the first."""
    torch.npu.reset_peak_memory_stats()
    has_own_path = workload.dtype != torch.float32 and scale == 1
    others = [workload.build(device, workload.dtype, scale) for device in ["npu", "cpu"][: 1 + has_own_path]]
    seconds, (ours, *own) = compare(workload.build("cpu", torch.float32, scale), others, budget)
    peak = f"{torch.npu.max_memory_allocated() / 2**20:.0f}"
    return [duration(seconds), f"{own[0]:.2f}" if own else "", against(ours, workload.target), peak]


def print_models(match: str, budget: float) -> None:
    print_heading("work", "CPU, float32", "CPU, this dtype", "npu", "npu at 10x", "target", "device peak, MiB (10x)")
    for workload in WORKLOADS:
        if match in (name := f"{workload.name}, {short_name(workload.dtype)}"):
            (*small, peak), (*_, large, large_peak) = (measure(workload, scale, budget) for scale in (1, 10))
            print_row(name, *small, large, f"{workload.target:.2f}", f"{peak} ({large_peak})")


def use_chip(name: str) -> None:
    os.environ["NPUSIM_CHIP"] = name
    machine.chip.cache_clear()
    replan()


def fused_cells(build: Callable[[int], Pair], tokens: int, budget: float) -> list[str]:
    plain, fused = with_changing_values(build, tokens)
    seconds, (ratio,) = compare(plain, [fused], budget)
    return [duration(seconds), against(ratio, FUSED_TARGETS[tokens])]


def first_call_ratio(build: Callable[[int], Pair], budget: float) -> float:
    plain, fused = with_changing_values(build, min(FUSED_TARGETS))
    return compare(plain, [lambda: (native.forget_recipes(), fused())], budget)[1][0]


def print_fused(match: str, budget: float) -> None:
    sizes = (title for tokens in FUSED_TARGETS for title in (f"plain, {tokens:,} tokens", "npu"))
    print_heading("operator", *sizes, "npu, first call at 4")
    usual = machine.chip().name
    for build in (build for build in FUSED if match in build.__name__):
        use_chip("Ascend950" if "mx" in build.__name__ else usual)
        cells = [cell for tokens in FUSED_TARGETS for cell in fused_cells(build, tokens, budget)]
        print_row(f"`{build.__name__}`", *cells, f"{first_call_ratio(build, budget / 2):.1f}")
    use_chip(usual)


def print_graphs(match: str, budget: float) -> None:
    print_heading("Llama", "eager", "replay", "target")
    for name, config in GRAPHS.items():
        if match in name:
            eager, replayed = eager_and_replayed(config)
            seconds, (ratio,) = compare(eager, [replayed], budget)
            print_row(name, duration(seconds), against(ratio, REPLAY_TARGET), f"{REPLAY_TARGET:.2f}")


def print_import(match: str, budget: float) -> None:
    """The first process may have to write the bytecode."""
    env = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    _, *times = (float(subprocess.check_output([sys.executable, "-c", IMPORT], env=env)) for _ in range(6))
    print(f"\nSeconds that import torch_npu adds to import torch: {against(statistics.median(times), 0.3)}")


TABLES = {"models": print_models, "fused": print_fused, "graphs": print_graphs, "import": print_import}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tables", nargs="+", choices=TABLES, default=list(TABLES))
    parser.add_argument("--match", default="", help="only the rows whose name contains this")
    parser.add_argument("--seconds", type=float, default=2, help="time to spend on each figure")
    options = parser.parse_args()

    lines = Path("/proc/cpuinfo").read_text().splitlines()
    cpu = next((line.partition(": ")[2] for line in lines if line.startswith("model name")), os.uname().machine)
    widened = " and ".join(map(short_name, emulated_dtypes())) or "nothing"
    print(f"{cpu}, {torch.get_num_threads()} threads, torch {torch.__version__}; widens {widened}")
    for table in options.tables:
        TABLES[table](options.match, options.seconds)
    print(f"\nPeak host memory of this run: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10:,} MiB")


if __name__ == "__main__":
    main()
