"""The `explain` command."""

import argparse
import codecs
import difflib
import os
import re
import sys

from npusim.integration import catalogue

_LONGEST_TEXT = 1 << 20
_LONGEST_NAME = 100


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "words",
        nargs="+",
        metavar="RULE | OPERATOR | ERROR",
        help="a rule's id, an operator's name, or an error: its text, a file that holds it, or - for standard input",
    )


def _read(source: str | int) -> str:
    """Only an error's English matters, so bytes in another encoding can be dropped."""
    try:
        with open(source, "rb", closefd=isinstance(source, str)) as file:
            content = file.read(_LONGEST_TEXT + 1)
    except OSError as error:
        raise ValueError(f"cannot read {source!r}: {error.strerror}") from None
    if len(content) > _LONGEST_TEXT:
        raise ValueError("the text is over 1 MiB. Give only the part around the error, as from `tail -n 200`.")
    is_wide = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return re.sub(r"\x1b\[[\d;]*m|[\0\r]", "", content.decode("utf-16" if is_wide else "utf-8-sig", "replace"))


def _of_name(name: str) -> str | None:
    from npusim.tools.explain import article, operators

    if rule := catalogue.every_rule().get(name.strip("[]")):
        return article.of_rule(rule)
    found = operators.find(name)
    return found and operators.of_operator(found)


def _unknown(name: str) -> ValueError:
    from npusim.tools.explain import operators

    names, wanted = [*catalogue.every_rule(), *operators.overloads()], name.lower().removeprefix("torch_npu.")
    nearest = difflib.get_close_matches(wanted, names, n=5, cutoff=0.7)
    nearest += sorted((each for each in names if wanted in each), key=len)[:5]
    listed = ", ".join(dict.fromkeys(nearest or difflib.get_close_matches(wanted, names, n=3, cutoff=0)))
    return ValueError(f"there is no rule, operator or file {name!r}. The nearest names: {listed}.")


def _of_error(text: str) -> int:
    from npusim.tools.explain import article, matching

    if rules := matching.rules_for(text):
        others = ["Other rules that may match", *article.listing(rules[1:]), ""] * (len(rules) > 1)
        print("The rule that matches best:\n", article.of_rule(rules[0]), *others, sep="\n", end="")
        return 0
    print("No rule matches this error, so npusim may accept the call that the card refused.")
    if names := matching.operators_for(text):
        print(f"`npusim explain NAME` lists the rules of the operators that use this kernel: {', '.join(names)}.")
    return 1


def run(parser: argparse.ArgumentParser, arguments: argparse.Namespace) -> int:
    text = " ".join(arguments.words).strip()
    is_name = len(text) <= _LONGEST_NAME and len(text.split()) == 1 and text != "-"
    if is_name and (explained := _of_name(text)):
        sys.stdout.write(explained)
        return 0
    if text == "-" or os.path.exists(text):
        text = _read(0 if text == "-" else text)
    elif is_name and not re.fullmatch(r"aclnn\w+|\d{6}", text):
        raise _unknown(text)
    if not text.strip():
        raise ValueError("there is no text to explain. Give a rule's id, an operator's name or an error.")
    return _of_error(text)
