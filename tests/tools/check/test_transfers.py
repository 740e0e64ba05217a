"""The host as a party to a race."""

from pathlib import Path


def lines(text, mark):
    return [number for number, line in enumerate(text.splitlines(), 1) if line.endswith(f"  # {mark}")]


def test_the_host_races_with_a_non_blocking_copy_until_it_waits(run_check):
    text = (Path(__file__).with_name("programs") / "transfers.py").read_text()
    done = run_check(text)
    expected = [*zip(lines(text, "host-race"), lines(text, "earlier")), (*lines(text, "changed"), None)]
    early = done.findings.pop(1)
    assert (early["rule"], early["severity"], [early["line"]]) == ("early-array", "warning", lines(text, "early-array"))
    assert {finding["rule"] for finding in done.findings} == {"host-race"}
    found = [(finding["line"], finding["other"] and finding["other"]["line"]) for finding in done.findings]
    assert found == sorted(expected)
    assert "The host reads a tensor that a non_blocking copy on the default stream" in done.findings[0]["message"]
    assert done.status == 1
