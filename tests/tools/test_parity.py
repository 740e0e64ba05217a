"""The script for a card, run on npusim as it is and on one with planted differences."""

import ast
import getpass
import json
import os
import socket
import subprocess
import sys

import pytest

from npusim.tools.cli import main
from npusim.tools.parity import card, results
from npusim.tools.parity.cases import cases

ONLY = ["index.dtype", "rank-limit", "npu_silu", "npu_mish", "npu_swiglu", "npu_fast_gelu", "npu_gelu_mul"]

# A card that gives wrong values, a wrong shape, a crash, and an error with private things in it.
PLANTED = """
import functools, getpass, os, socket
from npusim.integration.imports import when_imported

def leak(result):
    raise RuntimeError(f"in {__file__} on {socket.gethostname()} by {getpass.getuser()} at 10.1.2.3:29500")

def plant(module):
    changes = {"silu": lambda y: y * 1.05, "mish": lambda y: y[:1], "swiglu": lambda y: os.abort(), "fast_gelu": leak}
    for name, change in changes.items():
        declared = __import__("npusim.ops.registry").ops.registry.OPERATORS[f"npu::npu_{name}"]
        declared.body = functools.wraps(declared.body)(
            lambda *, body=declared.body, change=change, **arguments: change(body(**arguments))
        )

when_imported("torch_npu", plant)
"""


def exported(folder, patterns):
    assert main(["parity", "--export", str(folder / "parity.py"), *(f"--only={each}" for each in patterns)]) == 0
    return folder / "parity.py"


def run_script(script, *arguments, **env):
    command = [sys.executable, script.name, "result.json", *arguments]
    subprocess.run(command, cwd=script.parent, env=os.environ | env, check=True, capture_output=True, timeout=3000)
    return script.with_name("result.json")


def test_planted_differences_are_found_and_nothing_else(tmp_path, capsys):
    script = exported(tmp_path, ONLY)
    (tmp_path / "sitecustomize.py").write_text(PLANTED)
    path = os.pathsep.join([str(tmp_path), *sys.path])
    result = run_script(script, PYTHONPATH=path, NPUSIM_DISABLE="index.dtype")
    assert main(["parity", str(result)]) == 1

    sections = capsys.readouterr().out.split("\n\n")
    named = {each.split("\n")[0]: {line.split()[0] for line in each.split("\n")[1::3]} for each in sections[1:-1]}
    assert named == {
        "Refusals": {"index.dtype", "npu_swiglu", "npu_fast_gelu"},
        "Shapes and dtypes": {"npu_mish"},
        "Values": {"npu_silu"},
    }
    assert "Another npusim, not a card" in sections[0] and "card:   crashed" in sections[1]
    assert "in <path> on <name> by <name> at <address>" in result.read_text()


@pytest.mark.slow
def test_npusim_agrees_with_itself_on_everything(tmp_path, capsys):
    result = run_script(exported(tmp_path, ["*"]), NPUSIM_TRITON="1")
    assert main(["parity", str(result)]) == 0
    assert f"They disagree on 0 of {len(cases()):,} programs." in capsys.readouterr().out


@pytest.mark.slow
def test_the_script_goes_on_after_a_hang_or_a_failure_of_one_rank(tmp_path):
    programs = {
        "a": ("import time; time.sleep(1000)", 0),
        "b": ("pass", 0),
        "c": ("import torch; assert rank; torch.distributed.all_reduce(torch.ones(1).npu())", 2),
        "d": ("import torch; torch.distributed.all_reduce(torch.ones(1).npu())", 2),
    }
    listed = [{"id": key, "digest": key, "program": text, "ranks": ranks} for key, (text, ranks) in programs.items()]
    from npusim.tools.parity.cases import script

    (tmp_path / "parity.py").write_text(script(listed))
    found = json.loads(run_script(tmp_path / "parity.py", "--timeout=30").read_text())["cases"]
    assert [found[key]["outcome"] for key in programs] == ["hung", "ran", "refused", "ran"]


def test_the_script_needs_only_torch_and_torch_npu(tmp_path):
    texts = [exported(tmp_path, ONLY).read_text(), *(case["program"] for case in cases(ONLY))]
    imports = [
        node for text in texts for node in ast.walk(ast.parse(text)) if isinstance(node, ast.Import | ast.ImportFrom)
    ]
    names = {(getattr(node, "module", None) or node.names[0].name).partition(".")[0] for node in imports}
    assert names - sys.stdlib_module_names == {"torch", "torch_npu"}


def test_errors_lose_what_is_private_and_keep_the_reason():
    text = (
        f"[PID: 4711] 2026-03-01-10:11:12.123.456 call aclnnCat failed (File /home/x/a.py) {getpass.getuser()} on "
        f"{socket.gethostname()}, fe80::1:2 192.168.0.7 me@example.com at::kDouble 0x7f0011223344 EZ1001 [DT_FLOAT,]"
    )
    assert card.scrubbed(text) == (
        "[PID <id>] <time> call aclnnCat failed (File <path> <name> on <name>, <address> <address> <path> "
        "at::kDouble <address> EZ1001 [DT_FLOAT,]"
    )


def ran(dtype, values, magnitude=1.0):
    return {"outcome": "ran", "results": [{"shape": [2], "dtype": dtype, "values": values, "magnitude": magnitude}]}


@pytest.mark.parametrize(
    ("theirs", "ours", "kind"),
    [
        (ran("float16", [1.002, "nan"]), ran("float16", [1.0, "nan"]), None),
        (ran("float32", [1.002, 0]), ran("float32", [1.0, 0]), "value"),
        (ran("float16", [1, "nan"]), ran("float16", [1, 0]), "value"),
        (ran("float16", [1, 0], 1.1), ran("float16", [1, 0]), "value"),
        (ran("int32", [1, 1]), ran("int32", [1, 0]), "value"),
        (ran("int32", [1, 0]), ran("int64", [1, 0]), "shape"),
        ({"outcome": "hung"}, {"outcome": "refused"}, None),
        ({"outcome": "ran"}, {"outcome": "ran", "warnings": ["slow npusim: Avoid it. [x]"]}, "refusal"),
        ({"outcome": "ran", "warnings": ["slow"]}, {"outcome": "ran", "warnings": ["slow [x]"]}, None),
    ],
)
def test_what_counts_as_a_difference(theirs, ours, kind):
    found = results.difference({"id": "x broken"}, theirs, ours)
    assert (found and found.kind) == kind


@pytest.mark.parametrize(
    ("content", "told"),
    [
        ("import torch", "as JSON"),
        ("[" * 100_000, "as JSON"),
        ('{"version": 1}', "not a parity result"),
        ('{"npusim_parity": 2}', "newer npusim"),
        ('{"npusim_parity": 1, "machine": {}, "cases": {}}', "damaged"),
    ],
    ids=range(5),
)
def test_a_bad_result_is_refused(tmp_path, capsys, content, told):
    (tmp_path / "result.json").write_text(content)
    assert main(["parity", str(tmp_path / "result.json")]) == 2
    assert told in capsys.readouterr().err


def test_an_export_replaces_only_an_earlier_one(tmp_path, capsys):
    script = exported(tmp_path, ["npu_silu"])
    exported(tmp_path, ["npu_mish"])
    script.write_text("mine")
    assert main(["parity", "--export", str(script)]) == 2
    assert script.read_text() == "mine" and "not an earlier export" in capsys.readouterr().err
