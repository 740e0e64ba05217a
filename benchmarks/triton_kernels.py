"""Three Triton kernels under npusim, beside stock Triton's interpreter on the CPU.

Each side runs in a process of its own. `--stock PYTHON` names an interpreter that has torch and the `triton` package.
"""

import argparse
import json
import os
import subprocess
import sys
import time

TARGETS = {
    "RMS norm, 256 x 4096, bfloat16": 10,
    "softmax, 512 programs of 1,000": 10,
    "512 x 512 product, tiles of 128": 2,
}


def measure(device: str, scale: int) -> list[float]:
    import torch
    import triton
    import triton.language as tl

    globals()["tl"] = tl  # stock Triton looks for it there

    @triton.jit
    def rms_norm(x, weight, y, WIDTH: tl.constexpr):
        lanes = tl.arange(0, WIDTH)
        places = tl.program_id(0) * WIDTH + lanes
        row = tl.load(x + places).to(tl.float32)
        scaled = row * tl.rsqrt(tl.sum(row * row, 0) / WIDTH + 1e-6) * tl.load(weight + lanes).to(tl.float32)
        tl.store(y + places, scaled.to(tl.bfloat16))

    @triton.jit
    def softmax(x, y, columns, BLOCK: tl.constexpr):
        lanes = tl.arange(0, BLOCK)
        places, inside = tl.program_id(0) * columns + lanes, lanes < columns
        row = tl.load(x + places, mask=inside, other=float("-inf"))
        powers = tl.exp(row - tl.max(row, 0))
        tl.store(y + places, powers / tl.sum(powers, 0), mask=inside)

    @triton.jit
    def product(a, b, c, SIZE: tl.constexpr, TILE: tl.constexpr):
        lanes = tl.arange(0, TILE)
        rows, columns = tl.program_id(0) * TILE + lanes, tl.program_id(1) * TILE + lanes
        total = tl.zeros((TILE, TILE), tl.float32)
        for start in range(0, SIZE, TILE):
            left = tl.load(a + rows[:, None] * SIZE + (start + lanes)[None, :])
            total += tl.dot(left, tl.load(b + (start + lanes)[:, None] * SIZE + columns[None, :]))
        tl.store(c + rows[:, None] * SIZE + columns[None, :], total)

    def best(kernel, grid, expected, *args):
        times = []
        for _ in range(5):
            start = time.process_time()
            kernel[grid](*args)
            times.append(time.process_time() - start)
        result = [each for each in args if isinstance(each, torch.Tensor)][-1]
        torch.testing.assert_close(result.float(), expected, rtol=0.02, atol=1e-3)
        return min(times)

    x, weight = torch.randn(256 * scale, 4096, device=device).bfloat16(), torch.randn(4096, device=device).bfloat16()
    logits, a, b = (
        torch.randn(rows, columns, device=device)
        for rows, columns in ((512 * scale, 1000), (512 * scale, 512), (512, 512))
    )
    normalised = torch.nn.functional.rms_norm(x.float(), [4096], weight.float(), 1e-6)
    return [
        best(rms_norm, (len(x),), normalised, x, weight, torch.empty_like(x), 4096),
        best(softmax, (len(logits),), logits.softmax(1), logits, torch.empty_like(logits), 1000, 1024),
        best(product, (4 * scale, 4), a @ b, a, b, torch.empty_like(a), 512, 128),
    ]


def in_process(python: str, device: str, scale: int, **settings: str) -> list[float]:
    command = [python, __file__, "--measure", device, str(scale)]
    return json.loads(subprocess.check_output(command, env=os.environ | settings))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--stock", metavar="PYTHON", help="without it, only npusim is measured")
    parser.add_argument("--measure", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.measure:
        return print(measure(options.measure[0], int(options.measure[1])))
    ours, larger = (in_process(sys.executable, "npu", scale, NPUSIM_TRITON="1") for scale in (1, 10))
    stock = in_process(options.stock, "cpu", 1, TRITON_INTERPRET="1") if options.stock else [None] * 3
    print("| kernel | stock | npusim | times as fast | target | 10x the programs |\n|---|---:|---:|---:|---:|---:|")
    for (name, target), theirs, own, large in zip(TARGETS.items(), stock, ours, larger):
        beside = (
            (f"{1000 * theirs:.0f} ms", f"{theirs / own:.1f}" + " MISSED" * (theirs / own < target))
            if theirs
            else ("", "")
        )
        print(f"| {name} | {beside[0]} | {1000 * own:.0f} ms | {beside[1]} | {target} | {1000 * large:.0f} ms |")


if __name__ == "__main__":
    main()
