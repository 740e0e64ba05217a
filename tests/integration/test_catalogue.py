"""What holds for every rule, and the page that lists them."""

import pytest
from generate_rules_doc import render
from pages import cell

from npusim.integration.catalogue import every_rule
from npusim.rules.sources import Evidence, citation_of, evidence_of, url_of


def test_every_rule_has_chips_a_cure_and_a_source():
    for rule in every_rule().values():
        assert rule.chips and rule.cure and url_of(rule.source).startswith("https://github.com/"), rule.id


def test_links_are_pinned():
    """A file of CANN's own whose commit is not known is named, and not linked."""
    unpinned = [rule for rule in every_rule().values() if citation_of(rule.source) != url_of(rule.source)]
    assert [rule.id for rule in unpinned if evidence_of(rule.source) is not Evidence.CANN] == []
    assert citation_of("owner/repo:a.md") == "owner/repo:a.md"
    assert citation_of("owner/repo@1a2b:a.md") == "https://github.com/owner/repo/blob/1a2b/a.md"


def test_sources_become_links():
    assert url_of("owner/repo#12") == "https://github.com/owner/repo/issues/12"
    assert url_of("pytorch:a b/(c).md") == "https://github.com/Ascend/pytorch/blob/9e73e708/a%20b/%28c%29.md"
    assert url_of("owner/repo:a.md") == "https://github.com/owner/repo/blob/HEAD/a.md"
    with pytest.raises(ValueError, match="is no source"):
        url_of("hearsay")


def test_the_reference_lists_every_rule_once_on_pages_that_a_browser_renders():
    pages = render()
    whole = "".join(pages.values())
    assert [rule_id for rule_id in every_rule() if whole.count(f"\n| `{rule_id}` |") != 1] == []
    assert max(len(page.encode()) for page in pages.values()) < 100_000


def test_a_rule_s_text_cannot_break_its_table():
    assert cell("a|b <i> [B,*]\n`x<|y`") == r"a\|b &lt;i&gt; \[B,\*\] `x<\|y`"
