import pytest

import torch_npu
from npusim.rules import rule
from npusim.target import machine, releases


def test_the_release_is_what_programs_are_told(use_cann):
    assert machine.cann() == machine.CANN_VERSION == "9.0.0"
    use_cann("8.3.rc1")
    assert torch_npu.utils.get_cann_version() == "8.3.RC1"
    assert [torch_npu.npu.utils._is_gte_cann_version(version) for version in ("8.2.RC1", "8.5.0")] == [True, False]


@pytest.mark.parametrize(
    ("name", "message"),
    [("8.3.RC2", "nearest before it is 8.3.RC1"), ("7.0.0", "'7.0.0'. Choose"), ("new", "not a CANN version")],
)
def test_an_unknown_release_is_refused(use_cann, name, message):
    use_cann(name)
    with pytest.raises(ValueError, match=f"NPUSIM_CANN: .*{message}"):
        machine.cann()


def test_a_rule_applies_only_in_its_releases(use_cann, monkeypatch):
    monkeypatch.setattr(rule, "RULES", {})
    lifted = rule.Rule("lifted", "summary", "Fix.", "a/b#1", releases=releases.before("9.0.0"))
    lifted.broken("refused")
    use_cann("8.5.1")
    with pytest.raises(RuntimeError, match="refused"):
        lifted.broken("refused")


def test_spans_in_words():
    assert releases.describe(releases.before("8.5.0")) == "CANN before 8.5.0"
    assert releases.describe(releases.since("9.1.0")) == "CANN 9.1.0 and later"
    assert releases.describe(("8.5.0", "8.5.1")) == "CANN 8.5.0 to 8.5.1"
