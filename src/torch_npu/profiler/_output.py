"""The folder of one recording, in upstream's layout."""

import csv
import json
import os
import shutil
import socket
from datetime import datetime
from pathlib import Path
from typing import Any

import torch.distributed as dist

from npusim.rules.notices import warn_once
from torch_npu.profiler.experimental_config import ExportType
from torch_npu.profiler.profiler_interface import Event

RAW_TRACE = Path("FRAMEWORK", "trace.json")
_COLUMNS = ("Name", "Input Shapes", "Host Self Duration(us)", "Host Total Duration(us)")


def write_json(path: Path, content: Any) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content, default=str))


def rank() -> int | str | None:
    return os.environ.get("RANK", dist.get_rank() if dist.is_initialized() else None)


def new_folder(parent: str | os.PathLike | None, worker: str | None) -> Path:
    if not parent:
        work = os.environ.get("ASCEND_WORK_PATH")
        parent = Path(work, "profiling_data") if work else Path.cwd()
    while True:  # names change each millisecond
        moment = datetime.now().strftime("%Y%m%d%H%M%S%f")[:-3]
        folder = Path(parent, f"{worker or socket.gethostname()}_{os.getpid()}_{moment}_ascend_pt")
        if not folder.exists():
            folder.mkdir(parents=True)
            return folder


def _operator_rows(trace: list[Event]) -> list[list[Any]]:
    rows: list[list[Any]] = []
    open_calls: list[tuple[Event, list[Any]]] = []
    calls = (event for event in trace if event.get("cat") in ("cpu_op", "user_annotation"))
    for call in sorted(calls, key=lambda event: (event["tid"], event["ts"], -event["dur"])):
        open_calls = [
            (outer, row)
            for outer, row in open_calls
            if outer["tid"] == call["tid"] and call["ts"] < outer["ts"] + outer["dur"]
        ]
        if open_calls:
            parent = open_calls[-1][1]
            parent[2] = round(parent[2] - call["dur"], 3)
        shapes = ";".join(",".join(map(str, shape)) for shape in call["args"].get("Input Dims", ()))
        name = f"'{call['name']}" if call["name"].startswith(tuple("=+-@")) else call["name"]  # text, not a formula
        rows.append([name, shapes, call["dur"], call["dur"]])
        open_calls.append((call, rows[-1]))
    return rows


def analyse(folder: Path, export_types: list[str]) -> None:
    if ExportType.Db in export_types:
        warn_once("npusim writes no profiler database; export_type='db' gives the text files.")
    output = folder / "ASCEND_PROFILER_OUTPUT"
    output.mkdir(exist_ok=True)
    shutil.copyfile(folder / RAW_TRACE, output / "trace_view.json")
    with (output / "operator_details.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([_COLUMNS, *_operator_rows(json.loads((folder / RAW_TRACE).read_text()))])
    (output / "analyse.done").touch()
