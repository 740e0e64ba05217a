"""The three forms of the report."""

import dataclasses
import json
import re
from html.parser import HTMLParser
from pathlib import Path

import pytest

from npusim.tools.check import page, terminal
from npusim.tools.check.report import Finding, MemoryUse, Report, Run, Site

HOSTILE = '[bold]<script>x</script>"&amp; :smile: 模型\x1b[2J\udcff'
SPELLED_OUT = HOSTILE.replace("\x1b", r"\x1b").replace("\udcff", r"\udcff")


def report_of(text="text", severity="error", status=0):
    site = Site(f"/file {text}", 3, f"source {text}")
    finding = Finding("a-rule", severity, site, f"message {text}", "a cure", "", site, site, site, 1200)
    use = MemoryUse(0, None, 4 << 20, 1 << 20, 2 << 20, site, [(0.0, 1 << 20, 2 << 20), (0.5, 512, 2 << 20)])
    report = Report([text], [])
    report.add(Run("Ascend910B3", status, False, 1.0, [use]), [finding])
    return report


class Parsed(HTMLParser):
    def __init__(self, markup):
        super().__init__()
        self.tags, self.addresses, self.texts = set(), [], []
        self.feed(markup)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.addresses += [value for name, value in attributes if name in ("href", "src")]

    def handle_data(self, data):
        self.texts.append(data)


def test_the_programs_text_stays_text_in_the_terminal(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "300")
    terminal.show(report_of(HOSTILE))
    shown = capsys.readouterr().out
    assert "\x1b" not in shown
    assert shown.count(f"/file {SPELLED_OUT}:3  source {SPELLED_OUT}") == 5
    assert f"message {SPELLED_OUT}" in shown


def test_the_programs_text_stays_text_in_the_page_which_loads_nothing():
    markup = page.render(report_of(HOSTILE)).encode().decode()
    parsed = Parsed(markup)
    assert parsed.tags == Parsed(page.render(report_of())).tags >= {"svg", "table"}
    assert {f"/file {SPELLED_OUT}:3", f"source {SPELLED_OUT}", f"message {SPELLED_OUT}"} <= set(parsed.texts)
    assert parsed.addresses == ["#line-0"] and "script" not in parsed.tags and "url(" not in markup


def test_a_narrow_terminal_wraps_all_but_the_places(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "60")
    terminal.show(report_of("long " * 20))
    too_long = [line for line in capsys.readouterr().out.splitlines() if len(line) > 60]
    assert len(too_long) == 5 and all(line.endswith(":3") for line in too_long)


def test_chips_share_a_finding_and_keep_their_counts(capsys):
    report = report_of()
    first = report.findings[0]
    again, new = dataclasses.replace(first, count=5, chips={}), Finding("b-rule", "warning", first.site, "", "")
    report.add(Run("Ascend310P3", 0, False, 1.0, []), [again, new])
    assert [(finding.count, finding.chips) for finding in report.findings] == [
        (1200, {"Ascend910B3": 1200, "Ascend310P3": 5}),
        (1, {"Ascend310P3": 1}),
    ]
    terminal.show(report)
    shown = capsys.readouterr().out
    assert re.search(r"a-rule +1,200 +5 *\n.*b-rule +- +1", shown) and "once, only on Ascend310P3" in shown
    assert shown.endswith("Ascend910B3: 1 error\nAscend310P3: 1 error, 1 warning\n")


@pytest.mark.parametrize(
    ("severity", "threshold", "program", "expected"),
    [("warning", "error", 0, 0), ("warning", "warning", 0, 1), ("error", "error", 0, 1), ("error", "error", 3, 2)],
)
def test_exit_status(severity, threshold, program, expected):
    assert report_of(severity=severity, status=program).exit_status(threshold) == expected


def test_the_json_has_the_fields_that_the_manual_shows():
    def outline(value):
        if isinstance(value, dict):
            return {
                key: outline(item) if key in ("runs", "findings", "memory") else None for key, item in value.items()
            }
        return outline(value[0])

    manual = (Path(__file__).parents[3] / "docs" / "check.md").read_text()
    shown = json.loads(re.search(r"```json\n(.*?)```", manual, re.DOTALL)[1])
    written = json.loads(report_of(HOSTILE).to_json())
    assert outline(written) == outline(shown) and written["version"] == shown["version"] == 1
    assert written["findings"][0]["file"] == f"/file {HOSTILE}"
