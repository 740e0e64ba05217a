"""The manual's links and examples. A block that cannot run as it stands has `<!-- not run -->` on the line above."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from npusim.tools import cli

ROOT = Path(__file__).parents[1]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").rglob("*.md"))]
BLOCK = re.compile(r"^(<!-- not run -->\n)?```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def name_of(page):
    return str(page.relative_to(ROOT))


def blocks(language, *, runnable):
    found = ((page, match) for page in PAGES for match in BLOCK.finditer(page.read_text(encoding="utf-8")))
    return [(page, each[3]) for page, each in found if each[2] == language and not (runnable and each[1])]


def commands(*, runnable):
    lines = (line for _, text in blocks("sh", runnable=runnable) for line in text.replace("\\\n", " ").splitlines())
    words = (shlex.split(line, comments=True) for line in lines if line.startswith("npusim "))
    return list(dict.fromkeys(tuple(each[1:]) for each in words))


def prose(page):
    return BLOCK.sub("", page.read_text(encoding="utf-8"))


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_internal_links_lead_somewhere(page):
    broken = []
    for link in re.findall(r"(?<!\\)\]\((?!https?:)([^)\s]+)\)", re.sub(r"`[^`\n]*`", "", prose(page))):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert broken == []


def test_both_readmes_link_to_every_page_and_give_the_same_commands():
    texts = [(ROOT / name).read_text(encoding="utf-8") for name in ("README.md", "README.zh-CN.md")]
    assert [page.name for page in ROOT.glob("docs/*.md") for text in texts if f"(docs/{page.name})" not in text] == []
    code = [[re.sub(r" *#.*", "", each[3]) for each in BLOCK.finditer(text) if each[2] != "text"] for text in texts]
    assert code[0] == code[1]


def test_python_examples_run(tmp_path):
    """In a process of their own, since they change settings and declare operators."""
    examples = {re.sub(r" *#.*", "", text): name_of(page) for page, text in blocks("python", runnable=True)}
    examples = {text: name for text, name in examples.items() if name != "CONTRIBUTING.md"}  # parts of the source
    program = "".join(f"exec(compile({text!r}, {name!r}, 'exec'), {{}})\n" for text, name in examples.items())
    done = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    assert len(examples) > 3


@pytest.mark.parametrize("words", commands(runnable=False), ids=" ".join)
def test_a_command_has_options_that_exist(words):
    assert cli._parser().parse_args(words).command


def is_short(words):
    """It needs no file of the reader's own, and no other test runs it."""
    return words[0] in ("explain", "info", "env") or "--export" in words


@pytest.mark.parametrize("words", list(filter(is_short, commands(runnable=True))), ids=" ".join)
def test_a_short_command_succeeds(words, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert cli.main(list(words)) == 0
    assert capsys.readouterr().out


def test_every_example_that_a_command_names_is_run_by_a_test():
    named = {word for words in commands(runnable=False) for word in words if word.startswith("examples/")}
    tests = "".join(path.read_text(encoding="utf-8") for path in (ROOT / "tests").glob("*/**/test_*.py"))
    tests += (ROOT / "tests/test_demo.py").read_text(encoding="utf-8")
    assert named and [path for path in named if not (ROOT / path).exists() or Path(path).name not in tests] == []
