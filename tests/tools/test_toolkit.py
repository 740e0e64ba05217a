"""The stand-in for an installed CANN."""

import ctypes
import importlib
import os
import platform
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from npusim.integration import provided
from npusim.tools import cli, toolkit


@pytest.fixture
def acl(monkeypatch):
    monkeypatch.syspath_prepend(provided.ACL_FOLDER)
    yield importlib.import_module("acl")
    del sys.modules["acl"], sys.modules["acl.rt"]


def test_a_shell_gets_the_machine_from_env(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("NPUSIM_CACHE_DIR", str(tmp_path / "a b'$(touch planted)"))
    assert cli.main(["env", "--chip", "310P", "--devices", "3", "--cann", "8.5.0"]) == 0
    code = "import acl, sys; print(acl.get_soc_name(), acl.rt.get_device_count(), 'torch' in sys.modules)"
    script = f"""{capsys.readouterr().out}
        grep ^version= "$ASCEND_HOME_PATH/{platform.machine()}-linux/ascend_toolkit_install.info"
        test -d "$ATB_HOME_PATH" && npu-smi info -l | head -n 1 | tr -d ' \\t'
        "$NPUSIM_PYTHON" -c "{code}"
    """
    done = subprocess.run(["sh", "-ec", script], cwd=tmp_path, capture_output=True, text=True, timeout=60)
    assert done.stdout.splitlines() == ["version=8.5.0", "TotalCount:3", "Ascend310P3 (3, 0) False"], done.stderr
    assert not (tmp_path / "planted").exists()


def test_setting_the_variables_twice_changes_nothing(monkeypatch):
    first = toolkit.variables("9.0.0")
    for name, value in first.items():
        monkeypatch.setenv(name, value)
    assert toolkit.variables("9.0.0") == first


def test_an_extension_can_link_against_the_libraries(tmp_path):
    command = ["c++", "-shared", "-fPIC", "-xc++", "-", "-o", str(tmp_path / "x.so")]
    command += [f"-L{toolkit.home('9.0.0') / 'lib64'}", "-lascendcl", "-ltorch_npu", "-lhccl"]
    subprocess.run(command, input=b'extern "C" int answer() { return 42; }', check=True)
    assert ctypes.CDLL(str(tmp_path / "x.so")).answer() == 42


def test_a_cache_that_cannot_be_written_stops_no_program(tmp_path, monkeypatch, capsys):
    (tmp_path / "file").touch()
    monkeypatch.setenv("NPUSIM_CACHE_DIR", str(tmp_path / "file"))
    assert not Path(toolkit.variables("9.0.0")["ASCEND_HOME_PATH"]).exists()
    assert "NPUSIM_CACHE_DIR" in capsys.readouterr().err


def test_acl_sees_the_device_that_torch_does(acl):
    with torch.npu.device(0):
        assert acl.rt.set_device(1) == 0
        assert acl.rt.get_device() == (torch.npu.current_device(), 0) == (1, 0)
        assert acl.rt.set_device(torch.npu.device_count()) == 107001
        assert acl.rt.get_mem_info(1) == (*torch.npu.mem_get_info(), 0)


def test_acl_copies_between_host_and_card(acl):
    host, card = torch.arange(4.0), torch.zeros(4, device="npu")
    assert acl.rt.memcpy(card.data_ptr(), 16, host.data_ptr(), 12, 1) == 0
    for arguments in ((card.data_ptr(), 8, host.data_ptr(), 16, 1), (0, 16, host.data_ptr(), 16, 1)):
        assert acl.rt.memcpy(*arguments) == 100000
    assert card.tolist() == [0, 1, 2, 0]


def test_acl_is_absent_without_the_toolkit():
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    assert subprocess.run([sys.executable, "-c", "import acl"], env=environment, capture_output=True).returncode
