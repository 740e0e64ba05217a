"""The pytest plugin, loaded through its entry point."""

import os
import subprocess
import sys
import textwrap
from xml.etree import ElementTree

import pytest

CHECKED = """
import subprocess, sys, unittest
import conftest, pytest, torch

torch.ones(1, device="npu").double()

def refused():
    return torch.ones(2, dtype=torch.float64, device="npu").repeat_interleave(2)

@pytest.fixture
def refusing():
    refused()

def test_clean():
    assert torch.npu.get_device_name() == "Ascend910B4"
    for _ in range(100):
        assert torch.ones(1, device="npu").item() == 1

def test_error():
    assert refused().tolist() == [1] * 4

def test_same_line_again():
    refused()

def test_warning():
    torch.ones(1, device="npu").double()

def test_only_reported():
    torch.nn.functional.gelu(torch.ones(4, device="npu"))

def test_own_failure():
    refused()
    assert 1 == 2

def test_fixture(refusing):
    pass

class TestCase(unittest.TestCase):
    def test_unittest(self):
        refused()

def test_child():
    subprocess.run([sys.executable, "-c", "import torch; torch.ones(1, device='npu').double()"], check=True)

def test_disabled():
    torch.ones(1, 1, 1, 1).to("npu", memory_format=torch.channels_last)
    with torch.npu.stream(torch.npu.Stream()):
        x = torch.ones(1, device="npu")
    x + 1

@pytest.mark.npu_expect("repeat_interleave.dtype")
def test_expected(refusing):
    refused()

@pytest.mark.npu_expect("float64-cast")
def test_expected_another():
    refused()

@pytest.mark.npu_expect("stream-race")
def test_expected_but_off():
    pass

@pytest.mark.npu_expect("float64-casts")
def test_misspelt():
    pass

@pytest.mark.xfail(strict=True)
def test_xfail():
    torch.ones(1, device="npu").double()  # in an expected failure

def test_skip():
    refused()
    pytest.skip()

class TestSkipping(unittest.TestCase):
    def test_unittest_skip(self):
        refused()
        self.skipTest("")

def test_worker_of_a_fixture(worker):
    worker.apply(conftest.refused)

def test_idle_worker(worker):
    worker.apply(int)

def test_worker_again(worker):
    worker.apply(conftest.refused)

def test_worker_of_collection():
    conftest.EARLY.apply(conftest.refused)

@pytest.mark.parametrize("attempt", range(2))
def test_full_card(attempt):
    torch.empty(33 << 30, dtype=torch.uint8, device="npu")
"""

WORKERS = """
import multiprocessing, pytest, torch

assert torch.npu.is_available()

def refused():
    torch.ones(2, dtype=torch.float64, device="npu").repeat_interleave(2)

EARLY = multiprocessing.parent_process() or multiprocessing.get_context("fork").Pool(1)

@pytest.fixture(scope="session")
def worker():
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        yield pool
"""


def run_pytest(folder, tests, *options):
    (folder / "test_it.py").write_text(textwrap.dedent(tests))
    command = [sys.executable, "-m", "pytest", "-p", "npusim", "--strict-markers", "--junit-xml=results.xml", *options]
    env = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    return subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True, timeout=600)


def outcomes(folder):
    cases = ElementTree.parse(folder / "results.xml").iter("testcase")
    return {case.get("name"): next(((part.tag, part.text) for part in case), ("passed", "")) for case in cases}


@pytest.fixture(scope="module")
def checked(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plugin")
    (folder / "pyproject.toml").write_text('[tool.npusim]\ndisable = ["channels-last"]')
    (folder / "conftest.py").write_text(WORKERS)
    (folder / "test_import.py").write_text("import test_it\ntest_it.refused()")
    options = ["--npu-chip=910B4", "--npu-check", "--npu-disable=stream-race", "--continue-on-collection-errors"]
    return run_pytest(folder, CHECKED, *options, "test_it.py", "test_import.py"), outcomes(folder)


@pytest.mark.parametrize(
    ("test", "outcome", "text"),
    [
        ("test_clean", "passed", ""),
        ("test_error", "failure", "test_it.py:8: error [repeat_interleave.dtype] once"),
        ("test_same_line_again", "failure", "[repeat_interleave.dtype] once"),
        ("test_only_reported", "passed", ""),
        ("test_warning", "failure", "warning [float64-cast]"),
        ("test_own_failure", "failure", "assert 1 == 2"),
        ("test_fixture", "error", "[repeat_interleave.dtype]"),
        ("test_unittest", "failure", "[repeat_interleave.dtype]"),
        ("test_child", "failure", "<string>:1: warning [float64-cast]"),
        ("test_disabled", "passed", ""),
        ("test_expected", "passed", ""),
        ("test_expected_another", "failure", "marked npu_expect('float64-cast'), but did not break that rule"),
        ("test_expected_but_off", "passed", ""),
        ("test_misspelt", "error", "Did you mean 'float64-cast'?"),
        ("test_xfail", "skipped", ""),
        ("test_skip", "failure", "[repeat_interleave.dtype]"),
        ("test_unittest_skip", "failure", "[repeat_interleave.dtype]"),
        ("test_worker_of_a_fixture", "failure", "[repeat_interleave.dtype] once"),
        ("test_idle_worker", "passed", ""),
        ("test_worker_again", "failure", "[repeat_interleave.dtype] once"),
        ("test_worker_of_collection", "failure", "[repeat_interleave.dtype] once"),
        ("test_full_card[0]", "failure", "[out-of-memory] once"),
        ("test_full_card[1]", "failure", "[out-of-memory] once"),
        ("test_import", "error", "[repeat_interleave.dtype]"),
    ],
)
def test_findings_fail_the_test_that_caused_them(checked, test, outcome, text):
    found, details = checked[1][test]
    assert found == outcome and text in (details or ""), checked[0].stdout


def test_findings_that_fail_nothing_are_still_shown(checked):
    assert "test_it.py:5: FindingWarning: Device do not support double" in checked[0].stdout
    assert "npusim findings" in checked[0].stdout  # beside the failure of test_own_failure
    assert "double()  # in an expected failure" in checked[0].stdout.partition("warnings summary")[2]


@pytest.mark.parametrize(
    ("late", "options"),
    [
        ("def pytest_unconfigure(): refused()", []),
        ("import atexit; atexit.register(refused)", []),
        ("def pytest_unconfigure(config): hasattr(config, 'workerinput') and refused()", ["-p", "xdist", "-n1"]),
    ],
    ids=["session", "exit", "xdist"],
)
def test_a_finding_after_the_last_test_fails_the_run(tmp_path, late, options):
    (tmp_path / "conftest.py").write_text(f"import torch\ndef refused(): torch.ones(1).npu().double()\n{late}")
    tests = "import conftest, pytest\n@pytest.mark.npu_expect('float64-cast')\ndef test_it(): conftest.refused()"
    done = run_pytest(tmp_path, tests, "--npu-check", *options)
    assert done.returncode == 1 and "1 passed" in done.stdout
    assert done.stderr.count("conftest.py:2: warning [float64-cast] once") == 1


def test_a_chip_alone_refuses_as_the_chip_does(tmp_path):
    tests = """
        import pytest, torch
        def test_it():
            with pytest.raises(RuntimeError, match="DT_BFLOAT16"):
                torch.ones(1, device="npu").bfloat16()
    """
    assert run_pytest(tmp_path, tests, "--npu-chip", "310P").returncode == 0


def test_it_is_inert_unless_asked(tmp_path):
    tests = """
        import os, sys, pytest
        @pytest.mark.npu_expect("float64-cast")
        def test_it():
            loaded = {name for name in sys.modules if name.startswith(("torch", "npusim"))}
            assert loaded == {
                "npusim", "npusim.moved", "npusim.integration", "npusim.integration.imports",
                "npusim.tools", "npusim.tools.pytest_plugin",
            }
            assert "NPUSIM_AUTOLOAD" not in os.environ
    """
    done = run_pytest(tmp_path, tests)
    assert done.returncode == 0, done.stdout


def test_an_unknown_chip_is_bad_usage(tmp_path):
    done = run_pytest(tmp_path, "", "--npu-chip", "91OB")
    assert done.returncode == pytest.ExitCode.USAGE_ERROR and "Unknown chip '91OB'" in done.stderr
