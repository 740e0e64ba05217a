"""Finds the rules behind the text of an error.

A card names the kernel, and words its reason in its own way. So the kernel picks the operator, and rules are ranked by
the words and pairs of words that they share with the text, of which rare ones count for more.
"""

import collections
import functools
import itertools
import math
import re

from npusim.integration import catalogue
from npusim.ops import listings
from npusim.ops.aten.rules.kernels import KERNELS
from npusim.ops.registry import OPERATORS
from npusim.rules.rule import Rule
from npusim.tools.explain import messages

_MOST = 5
# Every refusal has these, so they tell nothing.
_BOILERPLATE = re.compile(
    r"call \w+ failed|error code is|ERR\d{5} [A-Z]+[ a-z]+|E[A-Z0-9]\d{4}\b|\b(161002|561103|561002)\b|"
    r"\b[A-Z]\w*Error\b|aclnn\w+|\[(DT_\w+,? ?)+\]|^\s*File \".*",
    re.MULTILINE,
)
_COMMON = re.compile("a|an|and|are|as|at|be|but|by|for|from|got|has|in|is|it|its|of|on|or|that|the|this|to|with")


def _stem(kernel: str) -> str:
    """One word for `aclnnInplaceAddsGetWorkspaceSize`, `aclnnAddV3` and `aclnnAdd`."""
    return re.sub(r"^aclnn(inplace)?|(v\d+|weightnz|getworkspacesize|tensor|scalar|s)+$", "", kernel.lower())


def _features(text: str) -> set[str]:
    """`actualSeqLengths` and `actual_seq_lengths` give the same words."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", _BOILERPLATE.sub(" ", text)).lower()
    words = [
        word.removesuffix("s") for word in re.findall(r"[a-z][a-z0-9]*|\d+", spaced) if not _COMMON.fullmatch(word)
    ]
    return {*words, *map(" ".join, itertools.pairwise(words))}


_wording = functools.cache(_features)  # of a rule


@functools.cache
def _names() -> dict[str, set[str]]:
    """For a rule about one operator, the stems of the kernels and the names that a text would know it by."""
    rules = catalogue.every_rule()
    custom = {declared.name: declared.qualified_name for declared in OPERATORS.values()}
    of_kernels = {kernel.rule.id: kernel for kernel in KERNELS}
    found = {}
    for rule_id in rules:
        name, dot, _ = rule_id.partition(".")
        qualified = custom.get(name, f"aten::{name}")
        kernels = [*listings.of(qualified).kernels, *re.findall(r"aclnn\w+", messages.table().get(rule_id, ""))]
        if kernel := of_kernels.get(rule_id):
            kernels = [kernel.name, *(each for name in kernel.operators for each in listings.of(name).kernels)]
        if dot and (kernels or name in custom):
            found[rule_id] = {*map(_stem, kernels), *[name] * (name in custom)}
    return found


def named_in(text: str) -> set[str]:
    """The custom operators and the kernels that the text names. An unknown kernel counts as the one it begins with."""
    known = set().union(*_names().values()) | {
        _stem(name) for each in listings.table().values() for name in each.kernels
    }
    stems = map(_stem, set(re.findall(r"\b(?:aclnn[A-Z]\w{1,80}|[A-Z]\w{1,80}Operation)", text)))
    kernels = {max((each for each in known if each and stem.startswith(each)), key=len, default=stem) for stem in stems}
    return kernels | {name.removesuffix("_symint") for name in re.findall(r"\b_?npu_\w+", text)}


def rules_for(text: str) -> list[Rule]:
    """The likeliest first."""
    rules = catalogue.every_rule()
    if cited := [rules[each] for each in dict.fromkeys(re.findall(r"\[([\w.-]+)\]", text)) if each in rules]:
        return cited[:_MOST]
    said = {rule_id: _wording(messages.table().get(rule_id, "")) for rule_id in rules}
    known = {rule_id: said[rule_id] | _wording(rule.summary) for rule_id, rule in rules.items()}
    counts = collections.Counter(itertools.chain.from_iterable(known.values()))
    found, named, scores = _features(text[max(0, text.find("call aclnn")) :]), named_in(text), {}

    def weight(features: set[str]) -> float:
        return sum(math.log(len(rules) / counts[feature]) for feature in features)

    whole = weight(found & counts.keys()) or math.inf
    for rule_id in rules:
        names = _names().get(rule_id)
        own = {feature for name in names or () for feature in _wording(name)}
        common = (known[rule_id] & found) - own
        shared = weight(common)
        share = weight(said[rule_id] & found) / (weight(said[rule_id]) or math.inf)
        share = max(share, shared / whole)  # the text may be the shorter
        if names and names & named:
            scores[rule_id] = (shared + 15) * (1 + share) * (shared > 6 or len(common) > 4)
        elif not (names and named):
            scores[rule_id] = shared * (1 + share) * (shared > 15 and share > (0.8 if names else 0.4))
    best = sorted((each for each in scores if scores[each]), key=lambda each: -scores[each])[:_MOST]
    return [rules[rule_id] for rule_id in best if scores[rule_id] > scores[best[0]] / 2]


def operators_for(text: str) -> list[str]:
    """Those whose kernels the text names, for when no rule matches."""
    named = named_in(text)
    listed = ((name.partition("::")[2], listing) for name, listing in listings.table().items())
    return sorted((name for name, each in listed if named & {name, *map(_stem, each.kernels)}), key=len)[:_MOST]
