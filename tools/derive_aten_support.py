"""Print src/npusim/ops/aten/support.txt from the table of facts: python tools/derive_aten_support.py FACTS_DIR"""

import csv
import sys
import textwrap
from collections import defaultdict
from pathlib import Path

HEADER = """\
# How Ascend's backend serves each ATen overload of torch 2.13 that it does not leave to torch's decomposition,
# and each of its own operators that CANN's kernels serve.
# Source: op-plugin:op_plugin/config/op_plugin_functions.yaml and pytorch:torch_npu/csrc/aten/npu_native_functions.yaml.
# Written by tools/derive_aten_support.py. The traits in brackets are explained in support.py."""
FORMATS = {"aclnn takes it": "takes-internal", "aclop": "internal-by-aclop", "raises": "refuses-internal"}


def traits(row: dict[str, str]) -> str:
    found = [
        row["status"].split()[-1],
        "aclop-only" * (row["via"] == "aclop"),
        "aclnn-only" * (row["via"] == "aclnn"),
        "structured" * row["via"].startswith("structured"),
        FORMATS.get(row["private_format_input"], ""),
        "same-device" * (row["generated_same_device_check"] == "yes"),
        "whole" * (row["overrides_composite_implicit"] == "yes"),
    ]
    return " ".join(filter(None, found))


def table(facts: Path) -> str:
    groups = defaultdict(list)
    for row in csv.DictReader((facts / "aten-support.tsv").read_text().splitlines(), delimiter="\t"):
        if row["status"] != "composite":
            groups[traits(row)].append(row["overload"].removeprefix("aten::"))
    for row in csv.DictReader((facts / "custom-ops.tsv").read_text().splitlines(), delimiter="\t"):
        if row["implementation"].startswith("acl"):
            row |= {"status": "custom", "via": row["implementation"]}
            groups[traits(defaultdict(str, row))].append(row["name"])
    sections = (f"[{key}]\n{textwrap.fill(' '.join(names), 120)}" for key, names in sorted(groups.items()))
    return "\n\n".join([HEADER, *sections]) + "\n"


if __name__ == "__main__":
    print(table(Path(sys.argv[1])), end="")
