import json
import os
import subprocess
import sys
import textwrap
from types import SimpleNamespace

import pytest
from ranks import LOOPBACK


@pytest.fixture(scope="session")
def run_size(tmp_path_factory):
    """Run `npusim size` in a new folder, on a script's text or on the words of a command line."""

    def run(program, *options, tool="size", folder=None):
        folder = folder or tmp_path_factory.mktemp(tool)
        if isinstance(program, str):
            (folder / "program.py").write_text(textwrap.dedent(program))
            program = ["program.py"]
        outputs = ["--json", "report.json", "--html", "report.html"]
        command = [sys.executable, "-m", "npusim", tool, *outputs, *options, *program]
        env = os.environ | LOOPBACK | {"COLUMNS": "200"}
        done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True, timeout=900)
        assert (folder / "report.json").exists(), done.stderr
        report = json.loads((folder / "report.json").read_text())
        return SimpleNamespace(
            status=done.returncode,
            text=done.stdout,
            errors=done.stderr,
            run=report["runs"][0],
            findings=report["findings"],
            page=(folder / "report.html").read_text(),
            folder=folder,
        )

    return run
