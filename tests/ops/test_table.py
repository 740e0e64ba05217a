"""The page that lists the operators."""

from generate_operators_doc import render, row

from npusim.ops.registry import OPERATORS


def test_every_operator_says_what_it_computes():
    public = (each for each in OPERATORS.values() if each.namespace in ("npu", "atb"))
    assert [each.qualified_name for each in public if not each.description] == []


def test_the_page_lists_every_operator_once():
    page = render().partition("## Shapes that depend on values")[0]
    names = {each.name for each in OPERATORS.values() if each.namespace == "npu"}
    assert [name for name in names if sum(page.count(f"\n| `{name}`{end}") for end in (" |", " (dep")) != 1] == []


def test_only_an_operator_s_own_arguments_are_said_to_have_no_effect():
    gaps = row([OPERATORS["npu::npu_fusion_attention"]])[-1]
    assert gaps.endswith("No effect: `gen_mask_parallel`, `sync`.")
