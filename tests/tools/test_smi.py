"""npu-smi, which only `npusim run` and `npusim check` put on the PATH."""

import os
import re
import subprocess

from npusim.tools import launch


def smi(*arguments, **machine):
    environment = os.environ | launch.settings(**machine)
    return subprocess.run(["npu-smi", *arguments], env=environment, capture_output=True, text=True, timeout=60)


def test_the_overview_lists_each_card_and_says_that_it_is_simulated():
    text = smi("info", chip="910B", devices="3", memory="2GiB").stdout
    assert "simulated" in text
    assert re.findall(r"^\| (\d) +910B", text, re.M) == ["0", "1", "2"]
    assert text.count("/ 2048") == 3
    assert len({len(line) for line in text.splitlines()}) == 1


def test_the_views_that_scripts_parse():
    assert re.search(r"Total Count +: 2", smi("info", "-l", devices="2").stdout)
    assert smi("info", "-m", devices="2").stdout.splitlines()[2].split()[:4] == ["1", "0", "1", "Ascend"]
    assert re.search(r"Chip Name +: 310P", smi("info", "-t", "board", "-i", "0", "-c", "0", chip="310P").stdout)


def test_what_only_a_card_knows_is_refused():
    for arguments in (["info", "-t", "temp", "-i", "0"], ["info", "-t", "board", "-i", "2"], ["set"]):
        done = smi(*arguments, devices="2")
        assert (done.returncode, done.stdout) == (2, "")


def test_health_and_links():
    assert re.search(r"Health Status +: OK", smi("info", "-i", "1", "-t", "health").stdout)
    rows = [line.split() for line in smi("info", "-t", "topo", devices="2").stdout.splitlines()]
    assert [row[:3] for row in rows[1:]] == [["NPU0", "X", "HCCS"], ["NPU1", "HCCS", "X"]]
    assert rows[1][3] == f"0-{os.cpu_count() - 1}"


def test_a_newer_chip_gives_its_name_in_two_parts():
    text = smi("info", "-t", "board", "-i", "0", chip="910_93").stdout
    assert re.findall(r"(?:Chip|NPU) (?:Name|Type) +: (\w+)", text) == ["Ascend910", "9382"]
