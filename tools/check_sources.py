"""Check that each file of upstream's that a rule cites exists, and names the rule's operator. Exits with 1 if not.

Give a git directory for each repository that has the pinned commit: op-plugin=DIR pytorch=DIR triton-ascend=DIR
"""

import argparse
import functools
import re
import subprocess
import sys
from collections import Counter

import torch_npu  # noqa: F401
from npusim.integration.catalogue import every_rule
from npusim.ops.aten.rules.kernels import KERNELS
from npusim.ops.registry import OPERATORS
from npusim.rules.rule import Rule
from npusim.rules.sources import REPOSITORIES, UPSTREAM

# Upstream has one page for an operator, its gradient, its other versions and its other modes.
_VARIANT = r"_(backward|grad|fwd|functional|get_max_workspace|v\d|unpad|qlens|mla$|splitfuse|quant)"
_OF_OPERATORS = {each.name for each in OPERATORS.values()} | {kernel.rule.id.partition(".")[0] for kernel in KERNELS}


@functools.cache
def read(folder: str, commit: str, path: str) -> str | None:
    done = subprocess.run(["git", "-C", folder, "show", f"{commit}:{path}"], capture_output=True, check=False)
    return None if done.returncode else done.stdout.decode(errors="replace")


def names(text: str, operator: str) -> bool:
    """In any spelling: `max_pool2d`, `MaxPool2d`, or with Markdown's backslashes."""
    name = operator.strip("_").removeprefix("npu_").replace("_", r"[_\\]*")
    return bool(re.search(rf"(?i)(?<![a-z0-9]){name}(_|_symint|_out)?\b", text))


def verdict(rule: Rule, folders: dict[str, str]) -> str:
    repository, _, path = rule.source.partition(":")
    text, operator = read(folders[repository], REPOSITORIES[repository][1], path), rule.id.partition(".")[0]
    if text is None:
        return "WRONG: the file does not exist"
    if operator not in _OF_OPERATORS:
        return "exists, and the rule is about no one operator"
    if names(text, operator):
        return "names the operator"
    base = re.sub(_VARIANT, "", operator)
    forms = [base + ending for ending in ("", "_base", "_v2", "_v3", "_generator_backward")]
    if any(names(text, form) for form in (*forms, *_OF_OPERATORS.intersection(rule.summary.split("`")))):
        return "names another form of the operator, or another that the rule covers"
    return "WRONG: the file does not name the operator"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="+", metavar="NAME=DIR")
    folders = dict(each.partition("=")[::2] for each in parser.parse_args().folders)
    for name, folder in folders.items():
        if name not in UPSTREAM or read(folder, REPOSITORIES[name][1], "") is None:
            parser.error(f"{name}={folder} must be one of {', '.join(UPSTREAM)}, with the commit in rules/sources.py")
    rules = [rule for rule in every_rule().values() if rule.source.partition(":")[0] in folders]
    verdicts = {rule: verdict(rule, folders) for rule in rules}
    wrong = [f"{rule.id}: {found}: {rule.source}" for rule, found in verdicts.items() if found.startswith("WRONG")]
    print(*wrong, *(f"{count:5} {found}" for found, count in Counter(verdicts.values()).most_common()), sep="\n")
    return bool(wrong)


if __name__ == "__main__":
    sys.exit(main())
