"""The command itself: its exit statuses, its bad usage, and the report after a program that did not end well."""

import fcntl
import json
import os
import signal
import subprocess
import sys
import termios

import pytest

from npusim.rules import switches
from npusim.tools import cli


@pytest.fixture
def npusim(tmp_path, monkeypatch, capfd):
    """Run the command in this process, in a folder that holds an empty `program.py`."""

    def forget():
        for cached in (switches.project_file, switches._project_ids, switches._disabled):
            cached.cache_clear()

    def run(*arguments):
        forget()
        try:
            status = cli.main(["check", *arguments])
        except SystemExit as exit:
            status = exit.code
        return status, "".join(capfd.readouterr())

    (tmp_path / "program.py").touch()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "200")
    yield run
    forget()


def test_a_killed_program_keeps_its_report_to_the_last_count(run_check):
    program = """\
        import os, signal, torch
        for _ in range(7): torch.ones(1, device="npu").double()
        os.kill(os.getpid(), signal.SIGKILL)
    """
    done = run_check(program)
    assert [(finding["line"], finding["count"]) for finding in done.findings] == [(2, 7)]
    assert done.report["runs"][0]["exit_status"] == -signal.SIGKILL
    assert done.report["runs"][0]["memory"][0]["peak_allocated"] > 0
    assert "was ended by signal 9" in done.text and "was ended by signal 9" in done.page
    assert done.status == 2


@pytest.mark.parametrize(
    "stops", [[signal.SIGINT], [signal.SIGTERM], [signal.SIGINT, signal.SIGTERM]], ids=["ctrl-c", "term", "stubborn"]
)
def test_an_interrupted_check_reports_and_skips_the_other_chips(tmp_path, stops):
    program = "import signal, time\n" + "for n in 2, 15: signal.signal(n, signal.SIG_IGN)\n" * (len(stops) - 1)
    (tmp_path / "program.py").write_text(program + "print('ready', flush=True)\ntime.sleep(600)")
    options = ["--chip", "910B", "--chip", "950", "--json", "report.json", "program.py"]
    with subprocess.Popen(
        [sys.executable, "-m", "npusim", "check", *options],
        cwd=tmp_path,
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job inherits it ignored
    ) as process:
        assert process.stdout.readline() == "ready\n"
        for stop in stops:
            process.send_signal(stop)
        assert "was interrupted" in process.communicate(timeout=120)[0]
    report = json.loads((tmp_path / "report.json").read_text())
    assert process.returncode == 2 and [run["interrupted"] for run in report["runs"]] == [True]


def test_ctrl_c_at_a_terminal_lets_the_program_clean_up(tmp_path):
    (tmp_path / "program.py").write_text(
        "import time\ntry:\n print('ready', flush=True); time.sleep(600)\nfinally:\n time.sleep(1.5); print('saved')"
    )
    keyboard, terminal = os.openpty()

    def take_terminal():
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        fcntl.ioctl(terminal, termios.TIOCSCTTY, 0)

    command = [sys.executable, "-m", "npusim", "check", "program.py"]
    session = {"stdin": terminal, "start_new_session": True, "preexec_fn": take_terminal}
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True, **session) as process:
        assert process.stdout.readline() == "ready\n"
        os.write(keyboard, b"\x03")
        text = process.communicate(timeout=120)[0]
    os.close(keyboard), os.close(terminal)
    assert text.startswith("saved\n") and "was interrupted" in text


def test_the_program_runs_once_on_each_chip(npusim, tmp_path):
    (tmp_path / "program.py").write_text("import os; print(os.environ['NPUSIM_CHIP'])")
    status, text = npusim("--chip", "910B", "--chip", "310p", "--chip", "Ascend910B3", "program.py")
    assert status == 0 and text.startswith("Ascend910B3\nAscend310P3\n\n")


def test_a_program_that_fails_gives_2_and_one_that_avoids_the_device_is_pointed_out(npusim, tmp_path):
    status, text = npusim("program.py")
    assert status == 0 and "put no tensor on the NPU" in text
    (tmp_path / "failing.py").write_text("import sys; print(sys.argv[1:]); sys.exit(1)")
    status, text = npusim("-m", "failing", "--chip", "its own")
    assert status == 2 and "['--chip', 'its own']" in text and "failed with exit status 1" in text


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "name a SCRIPT"),
        (["absent.py"], "there is no file 'absent.py'"),
        (["--chip", "91OB", "program.py"], "Did you mean Ascend910B3"),
        (["--disable", "float46-cast", "program.py"], "there is no rule 'float46-cast'. Did you mean 'float64-cast'?"),
        (["--json", "absent/report.json", "program.py"], "cannot write 'absent/report.json'"),
        (["--html", ".", "program.py"], "cannot write '.'"),
        (["--json", "program.py", "program.py"], "looks like a script"),
        (["--json", "report", "--html", "./report", "program.py"], "the same file"),
        (["--fail-on", "note", "program.py"], "invalid choice"),
    ],
)
def test_bad_usage(npusim, tmp_path, arguments, message):
    status, text = npusim(*arguments)
    assert status == 2 and message in text
    assert os.listdir(tmp_path) == ["program.py"]


def test_rules_turned_off_anywhere_reach_the_program(npusim, tmp_path, monkeypatch):
    (tmp_path / "program.py").write_text("import os; print(os.environ['NPUSIM_DISABLE'])")
    (tmp_path / "pyproject.toml").write_bytes(b"\xef\xbb\xbf[tool.npusim]\r\ndisable = ['hccl.gather']\r\n")
    monkeypatch.setenv("NPUSIM_DISABLE", "host-sync")
    status, text = npusim("--disable", "stream-race, float64-cast", "program.py")
    assert status == 0 and text.startswith("float64-cast,hccl.gather,host-sync,stream-race\n")
    assert "Turned off: float64-cast, hccl.gather, host-sync, stream-race." in text


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (
            '[tool.npusim]\ndisable = ["hostsync"]',
            "pyproject.toml: there is no rule 'hostsync'. Did you mean 'host-sync'",
        ),
        ('[tool.npusim]\ndisabled = ["host-sync"]', "[tool.npusim] takes only disable"),
        ("[tool.npusim]\ndisable = [host-sync]", "is not valid TOML"),
    ],
)
def test_bad_project_settings(npusim, tmp_path, settings, message):
    (tmp_path / "pyproject.toml").write_text(settings)
    status, text = npusim("program.py")
    assert status == 2 and message in text
