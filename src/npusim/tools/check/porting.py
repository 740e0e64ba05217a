"""Notes what a CUDA program needs on a card, what was redirected, and what now means something else.

Device arguments and compilation are noted as they happen. A comparison or an attribute cannot be hooked, so those are
found in the text of the user's modules that were loaded.
"""

import ast
import atexit
import inspect
import linecache
import re
import sys
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch

from npusim.integration import porting
from npusim.integration.porting import Kind
from npusim.rules.places import Owner, owner_of
from npusim.tools.check.journals import PORTING, Journal

Note = tuple[Kind, str, str]

_TO_ADD: Note = (
    "add",
    "On a card nothing redirects CUDA's calls until the program asks for it.",
    "After `import torch`, add `import torch_npu` and `from torch_npu.contrib import transfer_to_npu`.",
)
_COMPARISON: Note = (
    "changed",
    'A tensor\'s device.type is now "npu", so it is never "cuda", and its device equals no torch.device("cuda").',
    'Test x.is_cuda, which is redirected, or x.device.type != "cpu".',
)
# A pattern for a dotted name: what it now does, and what to do instead.
_CHANGED = {
    r"torch\.backends\.(cuda|cudnn)\..*(allow_tf32|fp32_precision)|torch\.set_float32_matmul_precision": (
        "does nothing",
        "The chip's counterpart is torch.npu.matmul.allow_hf32, or torch.npu.conv.allow_hf32.",
    ),
    r"torch\.backends\.cudnn\.(benchmark|deterministic|enabled)": (
        "does nothing",
        "For repeatable results, call torch.use_deterministic_algorithms(True).",
    ),
    r"torch\.cuda\.DoubleTensor": ("now makes float32 tensors", "Do float64 work on the CPU."),
    r"torch\.cuda\.get_device_capability": ("now gives None", "Set TORCH_NPU_DEVICE_CAPABILITY, or do not ask."),
    r"torch\.version\.cuda": ("is None", "Read torch.version.cann."),
    r"torch\.jit\.script(_method)?": ("now returns its argument", "Nothing is scripted, so do not save the result."),
}
_REDIRECTED_MODULES = ("amp", "memory", "random")


class _AsRule(NamedTuple):
    """What a journal reads of a rule."""

    id: str
    cure: str
    severity: str = "warning"


def _of_name(name: str) -> Note | None:
    for pattern, (effect, advice) in _CHANGED.items():
        if re.fullmatch(pattern, name):
            return "changed", f"{name} {effect}.", advice
    if not name.startswith("torch.cuda."):
        return None
    first = name.split(".")[2].replace("CUDAGraph", "NPUGraph")
    found = getattr(torch.npu, first, None)  # type: ignore[attr-defined]
    if first in _REDIRECTED_MODULES or not (found is None or inspect.ismodule(found)):
        return "redirected", f"{name} -> {name.replace('torch.cuda', 'torch.npu').replace('CUDAGraph', 'NPUGraph')}", ""
    return "changed", f"{name} is not redirected, and still means CUDA.", "Skip it where there is no CUDA."


def _compares_with_cuda(node: ast.Compare | ast.Call) -> bool:
    """As `x.device.type == "cuda"`, `"cuda" in str(x.device)` or `str(x.device).startswith("cuda")`."""
    if isinstance(node, ast.Call) and getattr(node.func, "attr", "") != "startswith":
        return False
    parts = list(ast.walk(node))
    texts = [part.value for part in parts if isinstance(part, ast.Constant) and isinstance(part.value, str)]
    owners = [ast.unparse(part.value) for part in parts if isinstance(part, ast.Attribute) and part.attr == "device"]
    is_of_tensor = any(owner not in ("torch", "self", "args", "config", "cfg") for owner in owners)
    return is_of_tensor and any(text.startswith("cuda") for text in texts) and "npu" not in texts


def read(tree: ast.AST) -> Iterator[tuple[int, Note]]:
    """Each line that names something of CUDA's, with its note."""
    inner = {id(node.value) for node in ast.walk(tree) if isinstance(node, ast.Attribute)}
    for node in ast.walk(tree):
        if isinstance(node, ast.Compare | ast.Call) and _compares_with_cuda(node):
            yield node.lineno, _COMPARISON
        elif isinstance(node, ast.Attribute):
            if node.attr in ("cuda", "is_cuda") and not re.fullmatch(r"torch(\.\w+)?", ast.unparse(node.value)):
                yield node.end_lineno or 0, ("redirected", f".{node.attr} -> .{node.attr.replace('cuda', 'npu')}", "")
            elif id(node) not in inner and (note := _of_name(ast.unparse(node))):
                yield node.lineno, note


def _import_line(tree: ast.AST) -> int:
    imports = (node for node in ast.walk(tree) if isinstance(node, ast.Import | ast.ImportFrom))
    return min((node.lineno for node in imports if re.search(r"\btorch\b", ast.unparse(node))), default=1)


def _read_modules(journal: Journal, modules: Mapping[str, object]) -> None:
    for name, module in list(modules.items()):
        file = inspect.getattr_static(module, "__file__", None)
        if not isinstance(file, str) or not file.endswith(".py") or owner_of(file) is not Owner.USER:
            continue
        text = "".join(linecache.getlines(file))
        if name != "__main__" and not re.search("cuda|cudnn|torch.jit|matmul_precision", text):
            continue
        try:
            tree = ast.parse(text)
        except (SyntaxError, ValueError, RecursionError):  # it has changed since it was loaded
            continue
        asks = [(_import_line(tree), _TO_ADD)] * (name == "__main__" and "transfer_to_npu" not in text)
        for line, (kind, what, advice) in (*asks, *read(tree)):
            journal.record(_AsRule(kind, advice), what, what, origin=((file, line), None, None))


def start(directory: str) -> None:
    journal = Journal(directory, PORTING)
    porting.sink = lambda kind, what, advice: journal.record(_AsRule(kind, advice), what, what)
    _read_modules(journal, {"__main__": sys.modules["__main__"]})  # Python drops a script's file name when it ends
    atexit.register(_read_modules, journal, sys.modules)
