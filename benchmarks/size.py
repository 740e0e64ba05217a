"""Print how long `npusim size` takes for two training steps of full-size models, and its largest process."""

import importlib.util
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

EXAMPLE = Path(__file__).parents[1] / "examples" / "train_large.py"
MOST_MEMORY = 2 << 30


def measure(model: str, ranks: int | None, target: float) -> float:
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "report.json")
        command = [sys.executable, "-m", "npusim", "size", "--steps=2", f"--json={report}"]
        command += [f"--ranks={ranks}", str(EXAMPLE), "--recompute"] if ranks else [str(EXAMPLE)]
        start = time.monotonic()
        process = subprocess.Popen([*command, f"--model={model}"], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        usage = os.wait4(process.pid, 0)[2]
        seconds, (run,) = time.monotonic() - start, json.loads(report.read_text())["runs"]
    if run["steps"] != 2:
        sys.exit(f"{model} did not train: {run['stop']}")
    memory = usage.ru_maxrss << 10
    cells = (
        f"{model}, {f'FSDP2 on {ranks} ranks' if ranks else 'one card'}",
        f"{run['cards'][0]['peak_allocated'] / 2**30:.1f}",
        f"{seconds:.1f}{' MISSED' * (seconds > target)}",
        f"{target:.0f}",
        f"{usage.ru_utime + usage.ru_stime:.1f}",
        f"{memory >> 20}{' MISSED' * (memory > MOST_MEMORY)}",
    )
    print("|", " | ".join(cells), "|", flush=True)
    return seconds


if __name__ == "__main__":
    if not importlib.util.find_spec("transformers"):
        sys.exit("This benchmark needs transformers: pip install 'npusim[models]'")
    subprocess.run([sys.executable, "-m", "npusim", "build"], check=True, stdout=subprocess.DEVNULL)
    print("| job | peak on the card, GiB | seconds | target | CPU seconds | largest process, MiB |")
    print("|---" + "|---:" * 5 + "|")
    measure("llama3-8b", None, 15)
    measure("llama3-70b", 1024, 2 * measure("llama3-70b", 64, 60))
