"""Print src/npusim/ops/listings.tsv from upstream: python tools/derive_listings.py OP_PLUGIN PYTORCH VLLM_ASCEND"""

import re
import sys
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import torch_npu  # noqa: F401
from npusim.ops.aten import support
from npusim.ops.registry import OPERATORS
from npusim.target.chips import Family

HEADER = """\
# What upstream says of each operator. Written by tools/derive_listings.py.
# kernels: those that its wrapper calls, the usual one first. not listed: the chips that upstream's page, docstring or
# API tables leave out or mark as unsupported, unless upstream's code or vLLM Ascend uses the operator there. The API
# tables cover only the 910B, the 910_93 and the 950.
# operator\tkernels\tnot listed\tsource"""

PRODUCTS = {
    Family.GEN1: r"Atlas ?训练系列",
    Family.P310: r"Atlas ?推理系列",
    Family.B310: r"200I/500 A2",
    Family.A2: r"Atlas (800I )?A2",
    Family.A3: r"Atlas A3",
    Family.A5: r"950",
}
TABLE_COLUMNS = (Family.A2, Family.A3, Family.A5)
TABLES = "torch torch-Tensor torch-nn torch-nn-functional torch-linalg torch-fft torch-special"
DOCSTRINGS = "codegen/templates/_op_plugin_docs.py"
# Of a wrapper with several kernels, the one that a plain call reaches on the 910B. Otherwise it is the shortest name.
USUAL = """aclnnFusedInferAttentionScoreV3 aclnnGroupedMatmulV5 aclnnQuantMatmulV5 aclnnWeightQuantBatchMatmulV2
    aclnnMoeInitRoutingV3 aclnnDynamicQuantV2 aclnnApplyRotaryPosEmbV2 aclnnTopKTopPSample aclnnMoeFinalizeRoutingV2"""
# Listed functions come down to these, as `nn.Linear` does to `mm`, so a call says nothing about what the user wrote.
PARTS = "mm nonzero set_ is_pinned is_set_to record_stream var_mean"

_FUNCTION = re.compile(r"(?ms)^( {0,4})(?:[\w:][^(){};=]*?[\s&*])(?!if\b)(\w+)\([^{};]*\)\s*\{(.*?)^\1\}")
_KERNEL = re.compile(r'(?:EXEC_\w+\(\s*|exec: )(aclnn\w+)|RunAtbCmd\w*\([^;]*"(\w+Operation)"')


def families(text: str) -> set[Family]:
    return {family for family, pattern in PRODUCTS.items() if re.search(pattern, text)}


def wrappers(op_plugin: Path) -> Iterator[tuple[str, str, str]]:
    """Each operator's name, its definition with the helpers that it calls, and the whole file."""
    for entry in (op_plugin / "op_plugin/config/op_plugin_functions.yaml").read_text().split("- func: ")[1:]:
        yield re.split(r"[.(]", entry)[0], entry, ""
    for folder in ("opapi", "atb"):
        for path in sorted((op_plugin / "op_plugin/ops" / folder).glob("*.cpp")):
            text = re.sub(r"(?s)//[^\n]*|/\*.*?\*/", "", path.read_text(errors="replace"))
            functions: dict[str, str] = defaultdict(str)
            for _, name, body in _FUNCTION.findall(text):
                functions[name] += body
            for name, body in functions.items():
                helpers = (other for helper, other in functions.items() if re.search(rf"\b{helper}\(", body))
                yield name.removesuffix("_symint"), "".join((body, *helpers)), text


def pages(op_plugin: Path) -> Iterator[tuple[str, set[Family], str]]:
    for path in sorted((op_plugin / "docs/zh/custom_APIs/torch_npu").glob("*torch_npu-*.md")):
        rows = "\n".join(re.findall(r"(?m)^\|.*√", path.read_text()))
        yield path.stem.partition("torch_npu-")[2], families(rows), f"op-plugin:{path.relative_to(op_plugin)}"
    for entry in (op_plugin / DOCSTRINGS).read_text().split("\n_add_torch_npu_docstr(")[1:]:
        if products := re.search(r"支持的(?:芯片)?型号[:\uff1a]?\s*((?:.+\n)+)", entry):
            yield entry.split('"')[1], families(products[1]), f"op-plugin:{DOCSTRINGS}"


def custom_rows(op_plugin: Path) -> Iterator[tuple[str, list[str], set[Family], str]]:
    kernels: dict[str, set[str]] = defaultdict(set)
    listed: dict[str, set[Family]] = defaultdict(set)
    sources: dict[str, str] = {}
    for name, definition, _ in wrappers(op_plugin):
        kernels[name] |= {aclnn or atb for aclnn, atb in _KERNEL.findall(definition)}
    for name, found, source in pages(op_plugin):
        if found:
            listed[name] |= found
            sources.setdefault(name, source)
    for qualified, name in sorted({(f"{each.namespace}::{each.name}", each.name) for each in OPERATORS.values()}):
        ordered = sorted(kernels[name], key=lambda kernel: (kernel not in USUAL.split(), len(kernel), kernel))
        if not qualified.startswith("npusim::"):
            yield qualified, ordered, set(Family) - listed[name] if name in sources else set(), sources.get(name, "")


def _key(name: str) -> str:
    """The same for `nn.AvgPool3d`, `nn.functional.avg_pool3d` and `aten::avg_pool3d`."""
    return re.sub(r"^(aten::|torch\.)?(Tensor\.|nn\.functional\.|nn\.)?|[._]", "", name).lower()


def aten_rows(pytorch: Path) -> Iterator[tuple[str, list[str], set[Family], str]]:
    """An operator with a kernel is left out for a chip only if every function, method and module of its name is."""
    listed: dict[str, set[Family]] = defaultdict(set)
    sources: dict[str, str] = {}
    for table in TABLES.split():
        path = f"docs/zh/api/native_api/pytorch_2-13-0/{table}.md"
        for entry in (pytorch / path).read_text().split("**原生文档**")[1:]:
            name, marks = re.search(r"\[([\w.]+)", entry), re.findall(r"\| ([✔✘]) \|", entry)
            if name and len(marks) == len(TABLE_COLUMNS):
                listed[_key(name[1])] |= {family for family, mark in zip(TABLE_COLUMNS, marks) if mark == "✔"}
                sources.setdefault(_key(name[1]), f"pytorch:{path}")
    for name in sorted({overload.partition(".")[0] for overload in support.having("kernel")}):
        is_part = name.startswith("aten::_") or name.removeprefix("aten::") in PARTS.split()
        if not is_part and _key(name) in sources and (missing := set(TABLE_COLUMNS) - listed[_key(name)]):
            yield name, [], missing, sources[_key(name)]


def calls_in(folder: Path) -> set[str]:
    return {name for path in folder.rglob("*.py") for name in re.findall(r"torch_npu\.(\w+)\(", path.read_text())}


def main(op_plugin: Path, pytorch: Path, vllm_ascend: Path) -> None:
    # vLLM Ascend runs one body of code on the 910B and its successors, and another on the 310P.
    from_910b, on_310p = calls_in(vllm_ascend / "vllm_ascend"), calls_in(vllm_ascend / "vllm_ascend/_310p")
    # Code written for the 950 counts for more than a table's silence.
    on_950 = {name for name, _, file in wrappers(op_plugin) if re.search("Ascend950|IsAclnnOnly|FLOAT8|Float8", file)}
    print(HEADER)
    for name, kernels, missing, source in (*aten_rows(pytorch), *custom_rows(op_plugin)):
        if (short := name.partition("::")[2]) in on_950:
            missing.discard(Family.A5)
        if short in from_910b and Family.A2 not in missing:
            missing -= {Family.A3, Family.A5}
        if short in on_310p:
            missing.discard(Family.P310)
        chips = " ".join(family.value for family in Family if family in missing)
        if kernels or chips:
            print(name, " ".join(kernels) or "-", chips or "-", source if chips else "-", sep="\t")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
