import json
import os
import subprocess
import sys
import textwrap
from types import SimpleNamespace

import pytest
from ranks import LOOPBACK


@pytest.fixture(scope="session")
def run_check(tmp_path_factory):
    """Run `npusim check` on a script, or on several files of which the first is the script, in a new folder."""

    def run(files, *options, **env):
        folder = tmp_path_factory.mktemp("check")
        files = {"program.py": files} if isinstance(files, str) else files
        for name, text in files.items():
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_text(textwrap.dedent(text))
        outputs = ["--json", "report.json", "--html", "report.html"]
        command = [sys.executable, "-m", "npusim", "check", *outputs, *options, next(iter(files))]
        env = os.environ | LOOPBACK | {"COLUMNS": "120"} | env
        done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True, timeout=600)
        assert (folder / "report.json").exists(), done.stderr
        report = json.loads((folder / "report.json").read_text())
        return SimpleNamespace(
            status=done.returncode,
            text=done.stdout,
            errors=done.stderr,
            report=report,
            findings=report["findings"],
            page=(folder / "report.html").read_text(),
            folder=folder,
        )

    return run
