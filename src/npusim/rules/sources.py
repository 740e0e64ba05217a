"""Where a rule's `source` can be read."""

import re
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


def url_of(source: str) -> str:
    """A source is `owner/repo#number`, `owner/repo:PATH`, or `NAME:PATH` with a name from the table above."""
    if issue := re.fullmatch(r"([\w.-]+/[\w.-]+)#(\d+)", source):
        return f"https://github.com/{issue[1]}/issues/{issue[2]}"
    name, _, path = source.partition(":")
    repository, revision = REPOSITORIES.get(name, (name, "HEAD"))
    if "/" not in repository or not path:
        raise ValueError(f"{source!r} is no source. Write owner/repo#number or owner/repo:PATH.")
    return f"https://github.com/{repository}/blob/{revision}/{quote(path)}"
