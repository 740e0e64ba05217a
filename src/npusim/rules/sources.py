"""Where a rule's `source` can be read, and what kind of evidence it is."""

import re
from enum import Enum
from urllib.parse import quote

# name in a source: (repository on GitHub, the revision that was read). The last three are CANN's kernels at 9.0.0.
REPOSITORIES = {
    "pytorch": ("Ascend/pytorch", "9e73e708"),
    "op-plugin": ("Ascend/op-plugin", "517f2e7d"),
    "triton-ascend": ("triton-lang/triton-ascend", "a84b1eb5"),
    "ops-math": ("hicann/ops-math", "0bcce5c196"),
    "ops-nn": ("hicann/ops-nn", "fcebf031d1"),
    "ops-cv": ("hicann/ops-cv", "7aa9ee3721"),
}
UPSTREAM = ("pytorch", "op-plugin", "triton-ascend")
_REPORT = re.compile(r"([\w.-]+/[\w.-]+)#(\d+)")


class Evidence(Enum):
    CODE = "upstream's code"
    DOCS = "upstream's docs"
    LOG = "a log from a chip"
    PROJECT = "a project that runs on the chip"
    CANN = "CANN's own repositories"


def url_of(source: str) -> str:
    """A source is `owner/repo#number`, `owner/repo@COMMIT:PATH`, or `NAME:PATH` with a name from the table above."""
    if report := _REPORT.fullmatch(source):
        return f"https://github.com/{report[1]}/issues/{report[2]}"
    name, _, path = source.partition(":")
    name, _, commit = name.partition("@")
    repository, revision = REPOSITORIES.get(name, (name, "HEAD"))
    if "/" not in repository or not path:
        raise ValueError(f"{source!r} is no source. Write owner/repo#number or owner/repo@COMMIT:PATH.")
    return f"https://github.com/{repository}/blob/{commit or revision}/{quote(path)}"


def citation_of(source: str) -> str:
    """The link, unless it would move: nobody noted the commit at which some of CANN's own files were read."""
    return source if "/blob/HEAD/" in url_of(source) else url_of(source)


def evidence_of(source: str) -> Evidence:
    name, _, path = source.partition(":")
    if _REPORT.fullmatch(source):
        return Evidence.LOG
    if name.partition("@")[0] in UPSTREAM:
        return Evidence.DOCS if path.endswith((".md", "_docs.py")) else Evidence.CODE
    return Evidence.CANN if re.search(r"^hicann/|\bops-(math|nn|cv|transformer)\b", name) else Evidence.PROJECT
