"""What `npusim check` finds in real programs, and whom it blames."""

import json
import os
import re
import sysconfig
from pathlib import Path

import pytest

PROGRAMS = Path(__file__).with_name("programs")
EXAMPLES = Path(__file__).parents[3] / "examples"


def marked(text, pattern):
    """The line number and the groups of each closing comment that matches."""
    matches = ((number, re.search(f"  # {pattern}$", line)) for number, line in enumerate(text.splitlines(), 1))
    return [(number, *match.groups()) for number, match in matches if match]


def counted(findings):
    return [(finding["line"], finding["rule"], str(finding["count"])) for finding in findings]


def test_races_are_reported_with_both_lines_and_their_twins_are_not(run_check):
    text = (PROGRAMS / "streams.py").read_text()
    done = run_check(text)
    expected = [(*later, *earlier) for later, earlier in zip(marked(text, "(stream-.*)"), marked(text, "earlier"))]
    races = [finding for finding in done.findings if finding["rule"] != "host-sync"]
    assert [(race["line"], race["rule"], race["other"]["line"]) for race in races] == expected
    assert done.status == 1
    assert "on stream 1 reads a tensor that aten::fill_.Scalar on the default stream" in done.findings[0]["message"]
    assert f"earlier access program.py:{expected[0][2]}" in done.text


@pytest.fixture(scope="module")
def with_library(tmp_path_factory):
    """The environment in which `installed_library` is an installed package."""
    base = tmp_path_factory.mktemp("user")
    packages = Path(sysconfig.get_path("purelib", sysconfig.get_preferred_scheme("user"), {"userbase": base}))
    packages.mkdir(parents=True)
    library = "def stretch(x):\n    return x.repeat_interleave(2)\ndef widen(x):\n    return x.double()\n"
    (packages / "installed_library.py").write_text(library)
    path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(packages)]))
    return {"PYTHONUSERBASE": str(base), "PYTHONPATH": path}


@pytest.fixture(scope="module")
def blamed(run_check, with_library):
    text = (PROGRAMS / "blame.py").read_text()
    return run_check(text, **with_library), text


def types_by_path(value, path=""):
    if isinstance(value, dict | list):
        parts = value.items() if isinstance(value, dict) else ((None, item) for item in value)
        yield from (found for key, item in parts for found in types_by_path(item, f"{path}/{key or '*'}"))
    yield path, type(value)


def test_the_report_keeps_every_field_and_type_of_the_released_version(run_check, with_library):
    released = json.loads((Path(__file__).parents[2] / "fixtures" / "report-1.json").read_text())
    options = ["--chip", "910B", "--chip", "310P", "--nproc", "2", "--disable", "host-sync"]
    report = run_check((PROGRAMS / "every_field.py").read_text(), *options, **with_library).report
    old, new = set(types_by_path(released)), set(types_by_path(report))
    assert {(path, kind) for path, kind in new if path in dict(old)} == old
    assert report["version"] == released["version"]

    def gist(finding):
        related = (finding[name] and finding[name]["line"] for name in ("via", "backward", "other"))
        return *(finding[name] for name in ("rule", "severity", "line", "source", "ranks")), *related

    assert set(map(repr, map(gist, report["findings"]))) == set(map(repr, map(gist, released["findings"])))


def test_each_finding_has_its_line_and_its_count_over_all_processes(blamed):
    done, text = blamed
    forward = [finding for finding in done.findings if not finding["backward"]]
    assert counted(forward) == marked(text, r"(\S+) (\d+)")
    assert {Path(finding["file"]).name for finding in done.findings} == {"program.py"}
    assert done.status == 1


def test_a_finding_inside_a_library_names_both_lines(blamed):
    (finding,) = (finding for finding in blamed[0].findings if finding["via"])
    assert finding["source"].startswith("installed_library.stretch(x)")
    assert (finding["via"]["line"], finding["via"]["source"]) == (2, "return x.repeat_interleave(2)")


def test_a_finding_in_backward_is_blamed_on_its_forward_line(blamed):
    (finding,) = (finding for finding in blamed[0].findings if finding["backward"])
    assert "multi_margin_loss(" in finding["source"]
    assert (finding["subject"], finding["count"]) == ("aten::multi_margin_loss_backward", 2)
    assert finding["backward"]["source"] == "loss.backward()"


def test_ranks_merge_and_a_collective_needs_its_wait(run_check):
    text = (PROGRAMS / "ranks.py").read_text()
    done = run_check(text, "--nproc", "2")
    assert done.status == 1, done.errors
    assert counted(done.findings) == marked(text, r"(\S+) (\d+)")
    assert [finding["ranks"] for finding in done.findings[:2]] == [[0, 1], [1]]
    assert "c10d::allreduce_ on HCCL's stream" in done.findings[2]["message"]
    assert [(use["device"], use["rank"]) for use in done.report["runs"][0]["memory"]] == [(0, 0), (1, 1)]


def test_the_planted_faults(run_check):
    done = run_check((EXAMPLES / "planted_faults.py").read_text())
    found = [finding["rule"] for finding in done.findings]
    assert found == ["repeat_interleave.dtype", "index.dtype", "stream-race", "host-sync", "float64-cast"]
    assert done.text.endswith("Ascend910B3: 3 errors, 2 warnings\n") and done.status == 1


def test_the_demo_is_clean(run_check):
    text = (EXAMPLES / "llama.py").read_text().replace("default=80", "default=3")
    done = run_check(text, "--fail-on", "warning")
    assert (done.status, done.findings) == (0, [])


def test_a_full_card_is_passed_over_and_the_peak_survives_a_reset(run_check):
    program = """\
        import torch
        small = torch.empty(1 << 20, device="npu")
        large = torch.empty(100 << 20, dtype=torch.uint8, device="npu")
        del large
        torch.npu.empty_cache()
        torch.npu.reset_peak_memory_stats()
        try:
            torch.empty(1 << 50, device="npu")
        except torch.OutOfMemoryError:
            print("more than the host has")
    """
    done = run_check(program, "--memory", "64MiB")
    assert counted(done.findings) == [(3, "out-of-memory", "1"), (8, "out-of-memory", "1")]
    assert "more than the host has" in done.text
    (use,) = done.report["runs"][0]["memory"]
    assert (use["capacity"], use["peak_allocated"] >> 20, use["peak_site"]["line"]) == (64 << 20, 104, 3)
    assert max(allocated for _, allocated, _ in use["timeline"]) == use["peak_allocated"]
    assert f"{use['peak_reserved'] / use['capacity']:.0%} of 64 MiB" in done.text
    assert use["peak_is_lower_bound"] and "lower bound" in done.text and "lower bound" in done.page
    assert done.status == 1


def test_memory_that_no_kernel_uses_is_counted_beyond_the_hosts_own(run_check):
    program = """\
        import os, torch
        host = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        held = [torch.empty(host >> 30 << 30, dtype=torch.uint8, device="npu:0") for _ in range(4)]
        assert torch.ones(4, device="npu:0").sum().item() == 4
        for attempt in range(2):
            try:
                torch.empty(host // 2, dtype=torch.uint8, device="npu:1")[:1].zero_()
            except torch.OutOfMemoryError:
                print("refused", attempt, host >> 30)
    """
    done = run_check(program, "--memory", "1GiB")
    untouched, used = done.report["runs"][0]["memory"]
    assert f"refused 0 {untouched['peak_allocated'] >> 32}\nrefused 1" in done.text
    assert (untouched["peak_is_lower_bound"], used["peak_is_lower_bound"], done.status) == (False, True, 1)
    assert done.text.count("lower bound") == done.page.count("lower bound") == 1


def test_a_cuda_program_is_checked_unmodified(run_check):
    program = """\
        import torch
        x = torch.ones(3).cuda() + torch.ones(3, device="cuda:0")
        print(torch.cuda.is_available(), x.double().device)
    """
    done = run_check(program, "--from-cuda")
    assert "True npu:0" in done.text
    assert (done.status, counted(done.findings)) == (0, [(3, "float64-cast", "1")])
