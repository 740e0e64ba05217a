"""Peak host memory of causal `npu_fusion_attention`, forward and backward, as the length grows.

Each length runs in a process of its own, because a peak cannot be reset. The figures include the interpreter and torch.
"""

import argparse
import multiprocessing
import resource
import sys
import time
from concurrent.futures import ProcessPoolExecutor

HEADS, HEAD_SIZE = 8, 64
TARGET_LENGTH, TARGET_MIB = 16_384, 1536


def peak_mib() -> float:
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 2**20


def measure(length: int) -> tuple[float, float, float]:
    """The peak before the inputs exist, the peak at the end, and the CPU seconds of the two passes."""
    import torch

    import torch_npu

    mask = torch.ones(2048, 2048, dtype=torch.bool, device="npu").triu_(1)
    before = peak_mib()
    shape = (1, HEADS, length, HEAD_SIZE)
    inputs = [torch.randn(shape, dtype=torch.bfloat16, device="npu", requires_grad=True) for _ in range(3)]
    start = time.process_time()
    out = torch_npu.npu_fusion_attention(*inputs, HEADS, "BNSD", atten_mask=mask, sparse_mode=3, scale=HEAD_SIZE**-0.5)
    out[0].backward(torch.randn_like(out[0]))
    return before, peak_mib(), time.process_time() - start


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("lengths", nargs="*", type=int, default=[4096, 8192, TARGET_LENGTH])
    lengths = parser.parse_args().lengths
    print(f"Causal attention in bfloat16, {HEADS} heads of {HEAD_SIZE}, forward and backward\n")
    print("| length | peak, MiB | above an idle process | float32 scores would take | CPU seconds |")
    print("|---:|---:|---:|---:|---:|")
    missed = False
    for length in lengths:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            before, peak, seconds = pool.submit(measure, length).result()
        scores = HEADS * length**2 * 4 / 2**20
        print(f"| {length:,} | {peak:,.0f} | {peak - before:,.0f} | {scores:,.0f} | {seconds:.1f} |", flush=True)
        missed |= length <= TARGET_LENGTH and peak > TARGET_MIB
    print(f"\nTarget: under {TARGET_MIB:,} MiB up to length {TARGET_LENGTH:,}.{' MISSED.' * missed}")
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
