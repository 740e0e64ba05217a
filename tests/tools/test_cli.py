import subprocess
import sys

import pytest

import npusim
from npusim.tools.cli import main

PROGRAM = """
import sys, torch
print(torch.npu.get_device_name(), torch.npu.device_count(), torch.npu.mem_get_info()[1], sys.argv[1:])
sys.exit(3)
"""


@pytest.mark.parametrize("program", [["program.py"], ["-m", "program"]])
def test_run_hands_over_the_machine_the_arguments_and_the_status(tmp_path, program):
    (tmp_path / "program.py").write_text(PROGRAM)
    machine = ["--chip", "310p", "--devices", "2", "--memory", "1KiB"]
    command = [sys.executable, "-m", "npusim", "run", *machine, *program, "--chip", "-x"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (done.stdout, done.returncode) == ("Ascend310P3 2 1024 ['--chip', '-x']\n", 3), done.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "required"),
        (["run"], "name a SCRIPT"),
        (["run", "missing.py"], "there is no file 'missing.py'"),
        (["run", "--chip", "911B", "x.py"], "Did you mean"),
        (["run", "--memory", "lots", "x.py"], "such as 2GiB"),
        (["run", "--devices", "99", "x.py"], "from 0 to 64"),
    ],
)
def test_bad_usage(capsys, arguments, message):
    with pytest.raises(SystemExit) as stop:
        main(arguments)
    assert stop.value.code == 2 and message in capsys.readouterr().err


def test_info_build_and_version(capsys):
    assert main(["build"]) == 0
    library = capsys.readouterr().out.strip()
    assert main(["info"]) == 0
    info = capsys.readouterr().out
    assert "Ascend910B3 (simulated" in info and "8 visible of 8" in info and library in info
    with pytest.raises(SystemExit):
        main(["--version"])
    assert capsys.readouterr().out == f"npusim {npusim.__version__}\n"


def test_triton_is_ours_only_on_request(run_python):
    code = "import importlib.util; print(getattr(importlib.util.find_spec('triton'), 'origin', ''))"
    assert "torch_npu" not in run_python(code).stdout
    assert "torch_npu" in run_python(code, NPUSIM_TRITON="1").stdout
