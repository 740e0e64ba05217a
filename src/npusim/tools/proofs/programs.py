"""Writes a proof out as a whole program that needs only torch and `torch_npu`.

A proof may use `torch`, `torch_npu`, `F`, `dist`, `triton` and `tl`, and these short forms:

    f16(4, 8)             ones on the device; likewise bf16, f32, f64, c64, e4m3, e5m2 and e8m0
    i32(4, 8)             zeros on the device; likewise i8, i16, i64, u8 and bools
    i64([1, 3])           these values on the device
    nz(f16(4, 8))         in the format FRACTAL_NZ
    sample(npu_x, dim=1)  the operator's first sample call with `dim` changed. `npu_x[2]` is its third.
"""

import ast
import textwrap
from dataclasses import dataclass, field

from npusim.rules.proof import Proof, Side, choose
from npusim.tools.proofs import sample_text

_WIDTH = 100
_IMPORTS = {
    "dist": "import torch.distributed as dist",
    "F": "import torch.nn.functional as F",
    "torch_npu": "import torch_npu",
    "triton": "import triton",
    "tl": "import triton.language as tl",
}
JOINING = """\
dist.init_process_group("hccl")
rank = dist.get_rank()
torch.npu.set_device(rank)
"""
_NAMING = """\
backend = dist.group.WORLD._get_backend(torch.device("npu"))
hcom = backend.get_hccl_comm_name(rank)
"""
_WINDOW = "backend._window_register_and_exchange(1 << 16, list(range(dist.get_world_size())))\n"


@dataclass(frozen=True)
class Program:
    source: str
    chip: str
    cann: str
    env: dict[str, str] = field(default_factory=dict)
    ranks: int = 0
    watched: bool = False

    @property
    def needs_triton(self) -> bool:
        return "import triton" in self.source


def expression(text: str) -> ast.expr:
    return ast.parse(text, mode="eval").body


class _ShortForms(ast.NodeTransformer):
    def __init__(self) -> None:
        self.has_internal_formats = False

    def visit_Call(self, node: ast.Call) -> ast.AST:
        name = node.func.id if isinstance(node.func, ast.Name) else ""
        if name == "sample":
            changes = {str(keyword.arg): ast.unparse(keyword.value) for keyword in node.keywords}
            return self.visit(expression(sample_text.changed_call(ast.unparse(node.args[0]), changes)))
        self.generic_visit(node)
        if name != "nz" and name not in sample_text.DTYPES:
            return node
        arguments = ", ".join(map(ast.unparse, node.args))
        if name == "nz":
            self.has_internal_formats = True
            return expression(f"torch_npu.npu_format_cast({arguments}, 29)")
        dtype = sample_text.DTYPES[name]
        if arguments.startswith("["):
            maker = "tensor"
        else:
            maker = "ones" if dtype.is_floating_point or dtype.is_complex else "zeros"
        typed = "" if name == "f32" and maker == "ones" else f", dtype={dtype}"
        return expression(f"torch.{maker}({arguments or '()'}{typed}).npu()")


def _laid_out(statement: ast.stmt) -> str:
    """A long call gets a line for each argument."""
    text, call = ast.unparse(statement), getattr(statement, "value", None)
    if len(text) <= _WIDTH or not isinstance(call, ast.Call) or not (call.args or call.keywords):
        return text
    lines = "".join(f"    {ast.unparse(argument)},\n" for argument in (*call.args, *call.keywords))
    return f"{text.removesuffix(ast.unparse(call))}{ast.unparse(call.func)}(\n{lines})"


def write_out(proof: Proof, side: Side) -> Program:
    short_forms, ranks = _ShortForms(), int(choose(str(proof.ranks), side))
    tree = short_forms.visit(ast.parse(choose(textwrap.dedent(proof.program), side)))
    used = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)} | {"torch_npu", "dist" * bool(ranks)}
    lines = [
        "import torch\n",
        *(f"{line}\n" for name, line in _IMPORTS.items() if name in used),
        "\n",
        JOINING * bool(ranks),
        _NAMING * ("hcom" in used),
        _WINDOW * ("table_shape" in ast.unparse(tree)),  # the tables that such an argument describes are in a window
        "torch.npu.config.allow_internal_format = True\n" * short_forms.has_internal_formats,
        *(f"{_laid_out(statement)}\n" for statement in tree.body),
    ]
    env = dict(setting.split("=", 1) for setting in choose(proof.env, side).split())
    return Program("".join(lines), choose(proof.chip, side), choose(proof.cann, side), env, ranks, proof.watched)
