"""Runs npusim's rules and sample calls on an Ascend card, and records what the card does.

    python THIS_FILE result.json [--only PATTERN] [--timeout SECONDS]

It needs torch and torch_npu, and no npusim. Some programs are meant to fail, and may crash or hang a kernel, so use
cards that nothing else is using. Nothing is sent anywhere. The result holds versions, the chip's name, the number of
cards, each program's outcome and the start of its error, less any path, address, host, user, time or process id.
"""

import argparse
import base64
import fnmatch
import getpass
import importlib
import importlib.util
import json
import math
import multiprocessing
import os
import re
import runpy
import socket
import sys
import tempfile
import time
import warnings
import zlib
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

FORMAT = 1
MOST_VALUES = 128  # of one tensor
_LONGEST_MESSAGE = 600
_GRACE = 5  # seconds that the other ranks get to fail too

Record = dict[str, Any]

# Each has an id, a digest, a program, and perhaps: env, ranks, inputs, and settings that only its like may share.
CASES: list[Record] = []


def scrubbed(text: str) -> str:
    text = re.sub(r"\S*[/\\@]\S*", "<path>", text)
    text = re.sub(r"\d{4}-\d\d-\d\d[-T ]\d\d:\d\d:\d\d[\d.]*", "<time>", text)
    text = re.sub(
        r"(?i)\d+(\.\d+){3}|(?<![\w:])[\da-f]{0,4}(:[\da-f]{0,4}){2,}(?![\w:])|0x[\da-f]{8,}", "<address>", text
    )
    text = re.sub(r"(?i)\b(pid|tid|process|thread)\W{1,3}\d+", r"\1 <id>", text)
    names = {socket.gethostname(), socket.gethostname().partition(".")[0], getpass.getuser()} - {""}
    for name in sorted(names, key=len, reverse=True):
        text = re.sub(rf"(?<![^\W_]){re.escape(name)}(?![^\W_])", "<name>", text)
    return " ".join(text.split())[:_LONGEST_MESSAGE]


def _tensor(dtype: str, shape: list[int], strides: list[int], data: str) -> Any:
    """Memory that is longer than its data repeats it."""
    torch = sys.modules["torch"]
    tensor = torch.empty_strided(shape, strides, dtype=getattr(torch, dtype))
    memory, given = torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage()), base64.b64decode(data)
    if len(memory):
        pattern = torch.frombuffer(bytearray(zlib.decompress(given)), dtype=torch.uint8)
        memory.copy_(pattern.repeat(-(-len(memory) // len(pattern)))[: len(memory)])
    return tensor


def _described(value: Any, with_values: bool) -> Iterator[Record]:
    torch = sys.modules["torch"]
    if isinstance(value, (list, tuple)):
        for item in value:
            yield from _described(item, with_values)
    elif isinstance(value, torch.Tensor):
        found: Record = {"shape": list(value.shape), "dtype": str(value.dtype).removeprefix("torch.")}
        if with_values and value.numel():
            flat = value.detach().cpu()
            flat = (torch.view_as_real(flat) if flat.is_complex() else flat).flatten()
            flat = flat.view(torch.uint8) if "float4" in found["dtype"] else flat
            picked = flat[torch.linspace(0, len(flat) - 1, min(len(flat), MOST_VALUES), dtype=torch.float64).long()]
            numbers = [float(f"{x:.6g}") if flat.is_floating_point() else int(x) for x in picked.tolist()]
            found["values"] = [x if math.isfinite(x) else str(x) for x in numbers]
            found["magnitude"] = float(f"{flat.double().nan_to_num(0, 0, 0).abs().mean():.6g}")
        yield found
    else:
        yield {"shape": [], "dtype": type(value).__name__, "values": [value] * isinstance(value, int)}


def _attempt(case: Record, names: Record) -> Record:
    torch = sys.modules["torch"]
    rank = names.get("rank", 0)
    path = Path(f"program_{case['digest']}_{rank}.py")  # Triton reads a kernel's file
    path.write_text(case["program"], encoding="utf-8")
    inputs = [_tensor(*each) for each in case["inputs"][rank]] if "inputs" in case else []
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        try:
            torch.manual_seed(0)
            state = torch.npu.get_rng_state() if "inputs" in case else None
            left = runpy.run_path(str(path), {**names, "inputs": inputs}, "__main__")
            torch.npu.synchronize()
            outcome: Record = {"outcome": "ran"}
            if state is not None:
                is_defined = case["has_values"] and torch.equal(state, torch.npu.get_rng_state())
                outcome["results"] = list(_described(left["results"], is_defined))
        except Exception as error:
            is_absent = isinstance(error, (AttributeError, ImportError))
            outcome = {"outcome": "absent" if is_absent else "refused"}
            outcome["message"] = scrubbed(f"{type(error).__name__}: {error}")
    return outcome | ({"warnings": [scrubbed(str(each.message)) for each in warned[:3]]} if warned else {})


def _enter(folder: str, env: dict[str, str]) -> None:
    """The start of every child process. Its output may hold anything, so it goes to a file that is thrown away."""
    os.chdir(folder)
    os.environ.update(env)
    log = os.open("log", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(log, 1)
    os.dup2(log, 2)
    importlib.import_module("torch_npu")


def _serve(pipe: Connection, rank: int, ranks: int) -> None:
    torch = sys.modules["torch"]
    names: Record = {}
    if ranks:
        torch.npu.set_device(rank)
        store = torch.distributed.FileStore(f"store_{os.environ['MASTER_PORT']}", ranks)
        torch.distributed.init_process_group("hccl", store=store, rank=rank, world_size=ranks)
        names["rank"] = rank
    while True:
        outcome = _attempt(pipe.recv(), names)
        try:  # a kernel's fault spoils every later call of its process
            is_sound = torch.ones(2, device="npu").sum().item() == 2
        except RuntimeError:
            is_sound = False
        pipe.send((outcome, is_sound))


def _describe_machine(pipe: Connection, rank: int, ranks: int) -> None:
    torch = sys.modules["torch"]
    torch_npu = sys.modules["torch_npu"]
    cann = getattr(torch_npu.npu.utils, "get_cann_version", str)() or getattr(torch.version, "cann", None)
    facts = {"chip": torch.npu.get_device_name(0), "cards": torch.npu.device_count(), "cann": str(cann or "")}
    facts |= {"torch": str(torch.__version__), "torch_npu": torch_npu.__version__}
    pipe.send(
        (facts | {"triton": bool(importlib.util.find_spec("triton")), "simulated": "npusim" in sys.modules}, True)
    )


class _Processes:
    """One for each rank. They are forked from a parent that has imported torch, but has not touched a card."""

    def __init__(self, work: Callable[[Connection, int, int], None], folder: str, env: Record, ranks: int) -> None:
        def run(pipe: Connection, rank: int) -> None:
            place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": ranks, "MASTER_PORT": port} if ranks else {}
            _enter(folder, {"MASTER_ADDR": "127.0.0.1"} | env | {name: str(value) for name, value in place.items()})
            work(pipe, rank, ranks)

        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = probe.getsockname()[1]
        Path(folder, f"store_{port}").unlink(missing_ok=True)
        self.pipes, self.children = [], []
        for rank in range(max(ranks, 1)):
            ours, theirs = multiprocessing.Pipe()
            self.children.append(multiprocessing.get_context("fork").Process(target=run, args=(theirs, rank)))
            self.children[-1].start()
            self.pipes.append(ours)
            theirs.close()

    def ask(self, case: Record | None, timeout: float) -> tuple[Record, bool]:
        """The outcome on all the ranks, and whether they can take another case."""
        answers: dict[Any, tuple[Record, bool]] = {}
        deadline = time.monotonic() + timeout
        for pipe in self.pipes if case else ():
            try:
                pipe.send(case)
            except OSError:
                answers[pipe] = {"outcome": "crashed"}, False
        while (waiting := [pipe for pipe in self.pipes if pipe not in answers]) and time.monotonic() < deadline:
            for ready in set(waiting).intersection(wait(waiting, deadline - time.monotonic())):
                try:
                    answers[ready] = ready.recv()
                except (EOFError, OSError):
                    answers[ready] = {"outcome": "crashed"}, False
                if answers[ready][0].get("outcome") != "ran":
                    deadline = min(deadline, time.monotonic() + _GRACE)
        outcomes, sound = zip(*(answers.get(pipe, ({"outcome": "hung"}, False)) for pipe in self.pipes))
        worst = min(outcomes, key=lambda each: {"ran": 2, "hung": 1}.get(each.get("outcome"), 0))
        if "results" in worst:
            worst["results"] = [result for each in outcomes for result in each["results"]]
        return worst, all(sound) and len({each.get("outcome") for each in outcomes}) == 1

    def end(self) -> None:
        for child in self.children:
            child.kill()
            child.join(30)


def _company(case: Record) -> str:
    """Cases with the same answer may share their processes."""
    return json.dumps([case.get("ranks", 0), case.get("env", {}), case.get("settings", "")], sort_keys=True)


def outcomes(cases: list[Record], folder: str, timeout: float) -> Iterator[tuple[Record, Record]]:
    processes, company = None, None
    try:
        for case in sorted(cases, key=_company):
            if processes is None or company != _company(case):
                if processes:
                    processes.end()
                processes = _Processes(_serve, folder, case.get("env", {}), case.get("ranks", 0))
            outcome, is_sound = processes.ask(case, timeout)
            company = _company(case) if is_sound else None
            yield case, outcome
    finally:
        if processes:
            processes.end()


def _machine(folder: str, timeout: float) -> Record:
    processes = _Processes(_describe_machine, folder, {}, 0)
    facts, is_sound = processes.ask(None, timeout)
    processes.end()
    if not is_sound:
        sys.exit(f"{Path(folder, 'log').read_text(errors='replace')[-2000:]}\ntorch_npu could not reach a card.")
    return facts


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("result", type=Path, help="the JSON file to write")
    parser.add_argument("--only", action="append", metavar="PATTERN", help="such as 'npu_rms_norm*'; may be repeated")
    parser.add_argument("--timeout", type=float, default=300, metavar="SECONDS", help="for each program (default 300)")
    arguments = parser.parse_args()
    arguments.cases = chosen(CASES, arguments.only)
    if not arguments.cases:
        parser.error(f"no program's id matches --only. They look like {CASES[0]['id']!r}.")
    if not 0 < arguments.timeout < 1e6:
        parser.error("--timeout takes a positive number of seconds")
    if arguments.result.exists() or not os.access(arguments.result.absolute().parent, os.W_OK):
        parser.error(f"{arguments.result} exists or cannot be written. Name a new file.")
    return arguments


def chosen(cases: list[Record], patterns: list[str] | None) -> list[Record]:
    """A pattern matches an id, or its first word: the rule or the operator."""
    names = ((case, (case["id"], case["id"].split()[0])) for case in cases)
    return [case for case, both in names if any(fnmatch.filter(both, pattern) for pattern in patterns or ["*"])]


def main() -> None:
    arguments = _arguments()
    os.environ["TORCH_DEVICE_BACKEND_AUTOLOAD"] = "0"  # each child imports torch_npu, under its own variables
    importlib.import_module("torch")
    with tempfile.TemporaryDirectory() as folder:
        machine = _machine(folder, max(arguments.timeout, 300))
        cases = [case for case in arguments.cases if case.get("ranks", 0) <= machine["cards"]]
        cases = [case for case in cases if machine["triton"] or "import triton" not in case["program"]]
        left_out = len(arguments.cases) - len(cases)
        print(f"{machine['chip']}: {len(cases)} programs; {left_out} more need Triton or more cards", file=sys.stderr)
        done: Record = {}
        try:
            for case, outcome in outcomes(cases, folder, arguments.timeout):
                done[case["id"]] = {"digest": case["digest"], **outcome}
                if outcome["outcome"] in ("crashed", "hung") or len(done) % 100 == 0:
                    print(f"{len(done)} of {len(cases)}: {case['id']} {outcome['outcome']}", file=sys.stderr)
        except KeyboardInterrupt:
            print("Interrupted; the result holds what has run.", file=sys.stderr)
        finally:
            result = {"npusim_parity": FORMAT, "machine": machine, "cases": done}
            arguments.result.write_text(json.dumps(result) + "\n", encoding="utf-8")
    print(f"Wrote {arguments.result}. Compare it with: npusim parity {arguments.result}", file=sys.stderr)


if __name__ == "__main__":
    main()
