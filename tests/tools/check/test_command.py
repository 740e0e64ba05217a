"""The command itself: its exit statuses, its bad usage, and the report after a program that did not end well."""

import contextlib
import fcntl
import json
import os
import signal
import subprocess
import sys
import termios
from pathlib import Path

import pytest
from ranks import LOOPBACK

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
    assert done.report["runs"][0]["memory"][0]["peak_is_lower_bound"]
    assert "was ended by signal 9" in done.text and "was ended by signal 9" in done.page
    assert done.status == 2


WAIT = "for _ in range(1500): time.sleep(0.1)"  # Python holds a signal that comes just before a sleep until its end


@pytest.mark.parametrize(
    "stops", [[signal.SIGINT], [signal.SIGTERM], [signal.SIGINT, signal.SIGTERM]], ids=["ctrl-c", "term", "stubborn"]
)
def test_an_interrupted_check_reports_and_skips_the_other_chips(tmp_path, stops):
    program = "import signal, time\n" + "for n in 2, 15: signal.signal(n, signal.SIG_IGN)\n" * (len(stops) - 1)
    (tmp_path / "program.py").write_text(program + "print('ready', flush=True)\n" + WAIT)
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
        f"import time\ntry:\n print('ready', flush=True)\n {WAIT}\nfinally:\n time.sleep(1.5); print('saved')"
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


FAMILY = """
import os, signal, sys, time
def stay(stubborn):
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP) * stubborn:
        signal.signal(number, signal.SIG_IGN)
    os.write(1, b"%d\\n" % os.getpid())
    time.sleep(300)
    os._exit(0)
if not os.fork():
    os.setsid()
    os._exit(0) if os.fork() else stay(int(sys.argv[1]))  # an orphan in a session of its own
stay(int(sys.argv[1]))
"""


@pytest.mark.parametrize(
    ("ranks", "stops"),
    [(2, [signal.SIGINT, signal.SIGINT]), (0, [signal.SIGHUP, signal.SIGTERM]), (0, [signal.SIGTERM])],
    ids=["ranks", "stubborn", "term"],
)
def test_a_stopped_check_leaves_no_descendant_and_spares_the_rest(tmp_path, ranks, stops):
    (tmp_path / "program.py").write_text(FAMILY)
    check = [sys.executable, "-m", "npusim", "check", *[f"--nproc={ranks}"] * bool(ranks), "program.py"]
    # The bystander is a child of the command's own process, and in its group.
    shell = ["sh", "-c", 'sleep 300 >/dev/null & echo $!; exec "$@"', "sh", *check, str(len(stops) - 1)]
    with subprocess.Popen(
        shell,
        cwd=tmp_path,
        env=os.environ | LOOPBACK,
        stdout=subprocess.PIPE,
        start_new_session=True,
        preexec_fn=lambda: [signal.signal(stop, signal.SIG_DFL) for stop in stops],
    ) as process:
        bystander, *family = (int(process.stdout.readline()) for _ in range(1 + 2 * max(ranks, 1)))
        for stop in stops:
            process.send_signal(stop)
            with contextlib.suppress(subprocess.TimeoutExpired):  # two of one signal could merge
                process.wait(1.5)
        try:
            assert process.wait(120) == 2
        finally:
            alive = [pid for pid in (bystander, *family) if is_running(pid)]
            for pid in alive:
                os.kill(pid, signal.SIGKILL)
    assert alive == [bystander]


def is_running(pid):
    stat = Path(f"/proc/{pid}/stat")
    return stat.exists() and stat.read_text().rpartition(")")[2].split()[0] != "Z"


def test_a_process_that_outlives_the_program_is_left_alone_and_pointed_out(npusim, tmp_path):
    (tmp_path / "program.py").write_text("import subprocess; print(subprocess.Popen(['sleep', '300']).pid)")
    status, text = npusim("program.py")
    pid = int(text.split()[0])
    assert is_running(pid)
    os.kill(pid, signal.SIGKILL)
    assert status == 0 and "left 1 process running" in text


@pytest.mark.parametrize(
    "arguments",
    [
        "--json train train",
        "--json empty empty",
        "--html hard-link empty",
        "--json link-to-module -m program",
        "--json notes program.py",
        "--html link-to-notes program.py",
        "--json new program.py --out ./new",
        "--json new -m program --out=new",
        "--json empty --html hard-link program.py",
        "--json dangling program.py",
        "--json loop program.py",
        "--json folder/ program.py",
    ],
)
def test_a_report_replaces_nothing_of_the_users(npusim, tmp_path, arguments):
    files = {"train": "print('ran')", "notes": '{"version": 1}', "empty": "", "program.py": ""}
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    os.link("empty", "hard-link")
    links = {"link-to-module": "program.py", "link-to-notes": "notes", "dangling": "absent/file", "loop": "loop"}
    for name, target in links.items():
        os.symlink(target, name)
    status, text = npusim(*arguments.split())
    assert status == 2 and "usage:" in text
    assert {name: (tmp_path / name).read_text() for name in files} == files
    assert {*os.listdir()} == {*files, *links, "hard-link"}


def test_a_report_replaces_an_empty_file_or_an_earlier_report_of_either_kind(npusim, tmp_path):
    (tmp_path / "one").touch()
    for as_json, as_html in ("one", "two"), ("two", "one"):
        assert npusim("--json", as_json, "--html", as_html, "program.py")[0] == 0
        assert json.loads(Path(as_json).read_text())["version"] == 1 and "<h1" in Path(as_html).read_text()


def test_a_report_on_standard_output_keeps_what_was_printed_there(npusim, tmp_path):
    (tmp_path / "program.py").write_text("print('first')")
    status, text = npusim("--json", "/dev/stdout", "--html", "/dev/null", "program.py", "/dev/null")
    assert status == 0 and text.startswith('first\n{\n "version": 1') and text.endswith("no findings\n")


@pytest.mark.parametrize(("lost", "message"), [("/dev/full", "No space left"), ("own", "not an earlier report")])
def test_one_report_that_cannot_be_written_does_not_cost_the_others(npusim, tmp_path, lost, message):
    (tmp_path / "program.py").write_text("open('own', 'w').write('results')")
    status, text = npusim("--json", lost, "--html", "page", "program.py")
    assert status == 2 and message in text and "no findings" in text
    assert "<h1" in Path("page").read_text() and Path("own").read_text() == "results"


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
