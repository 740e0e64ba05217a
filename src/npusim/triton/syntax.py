"""Python's syntax means something else in a kernel. This rewrites a function to mean that, at the same lines."""

import ast
import functools
import inspect
import os
import textwrap
import types
from collections.abc import Callable
from typing import Any

from npusim.triton import control
from npusim.triton.functions import maximum, minimum
from npusim.triton.state import state
from npusim.triton.types import constexpr, plain
from npusim.triton.values import LANGUAGE, as_tensor, tensor


def _assigned(value: Any) -> Any:
    """A number becomes a tensor once it has a name, unless the name is annotated `tl.constexpr`."""
    if type(value) is tensor:
        return value
    value = plain(value)
    if type(value) in (tuple, list):
        return tuple(map(_assigned, value))
    return as_tensor(value) if isinstance(value, int | float) else value


def _boolean(name: str, *operands: Callable[[], Any]) -> Any:
    """`and` and `or` stop early only at a constant."""
    if len(operands) > 2 and state.survey:
        state.survey.doubt("chain")
    blocks = []
    for operand in operands:
        value = operand()
        if type(value) is tensor:
            blocks.append(value)
        elif bool(value) == (name == "logical_or"):
            return value
    return functools.reduce(LANGUAGE[name], blocks) if blocks else value


def _negated(value: Any) -> Any:
    """Triton-Ascend inverts every bit of an integer."""
    return ~value if type(value) is tensor else not value


def _chosen(condition: Any, first: Callable[[], Any], second: Callable[[], Any]) -> Any:
    if type(condition) is not tensor:
        return first() if condition else second()
    if not state.survey:
        return _assigned(first() if condition else second())
    bool(condition)
    values = _assigned(first()), _assigned(second())
    if type(values[0]) is tensor and values[0].type != values[1].type:
        raise TypeError(f"Ternary expression with dynamic condition has inconsistent types {[v.type for v in values]}")
    return values[0]


def _extreme(of_constants: Callable[..., Any], of_tensors: Callable[..., tensor]) -> Callable[..., Any]:
    def find(*values: Any, **options: Any) -> Any:
        if any(type(value) is tensor for value in values):
            return functools.reduce(functools.partial(of_tensors, **options), values)
        return of_constants(*values)

    return find


def _asserted(condition: Any, message: str = "") -> None:
    control.device_assert(condition, message)


HELPERS = {
    "_triton_assigned": _assigned,
    "_triton_boolean": _boolean,
    "_triton_negated": _negated,
    "_triton_chosen": _chosen,
    "_triton_asserted": _asserted,
    "_triton_value": lambda owner: getattr(owner, "value", owner),
}
BUILTINS = {
    **{each.__name__: each for each in (len, list, float, int, isinstance, getattr, hasattr)},
    "range": control.Range,
    "print": control.print_,
    "min": _extreme(min, minimum),
    "max": _extreme(max, maximum),
}


def is_constant(annotation: Any) -> bool:
    return annotation is not None and "constexpr" in (
        ast.unparse(annotation) if isinstance(annotation, ast.AST) else str(annotation)
    )


def _call(helper: str, *arguments: ast.expr) -> ast.Call:
    return ast.copy_location(ast.Call(ast.Name(f"_triton_{helper}", ast.Load()), list(arguments), []), arguments[-1])


def _delayed(expression: ast.expr) -> ast.Lambda:
    return ast.copy_location(ast.Lambda(ast.arguments([], [], None, [], [], None, []), expression), expression)


class _Rewriter(ast.NodeTransformer):
    def visit(self, node: Any) -> Any:
        self.generic_visit(node)
        match node:
            case ast.Assign(value=value):
                node.value = _call("assigned", value)
            case ast.AnnAssign(target, annotation, value) if value:
                new = ast.Assign([target], value if is_constant(annotation) else _call("assigned", value))
                return ast.copy_location(new, node)
            case ast.AugAssign(ast.Name(name) as target, operation, value):
                result = ast.copy_location(ast.BinOp(ast.Name(name, ast.Load()), operation, value), node)
                return ast.copy_location(ast.Assign([target], _call("assigned", result)), node)
            case ast.BoolOp(operation, values):
                method = ast.Constant("logical_and" if isinstance(operation, ast.And) else "logical_or")
                return _call("boolean", method, *map(_delayed, values))
            case ast.UnaryOp(ast.Not(), operand):
                return _call("negated", operand)
            case ast.IfExp(test, body, orelse):
                return _call("chosen", test, _delayed(body), _delayed(orelse))
            case ast.Attribute(owner, "value", ast.Load()):
                return _call("value", owner)
            case ast.Assert(test, message):
                return ast.copy_location(ast.Expr(_call("asserted", test, *filter(None, [message]))), node)
        return node


class Source:
    """A `@triton.jit` function's text, as it was when the function was declared."""

    def __init__(self, function: Any) -> None:
        self.function, self.file = function, function.__code__.co_filename
        try:
            lines, self._start = inspect.getsourcelines(function)
        except OSError as error:
            raise ValueError(f"@jit functions should be defined in a Python file ({error})") from None
        self.text = textwrap.dedent("".join(lines))
        self._indented = "".join(lines)

    def parse(self) -> ast.FunctionDef:
        is_indented = self._indented[0].isspace()
        module = ast.parse("if 1:\n" * is_indented + self._indented)
        tree: Any = module.body[0].body[0] if is_indented else module.body[0]  # type: ignore[attr-defined]
        return ast.increment_lineno(tree, self._start - 1 - is_indented)

    @functools.cached_property
    def tree(self) -> ast.FunctionDef:
        tree = self.parse()
        tree.decorator_list, tree.returns, tree.body = [], None, [_Rewriter().visit(each) for each in tree.body]
        return ast.fix_missing_locations(tree)

    def outer_names(self) -> dict[str, Any]:
        cells = zip(self.function.__code__.co_freevars, self.function.__closure__ or ())
        return self.function.__globals__ | {name: cell.cell_contents for name, cell in cells}

    def look_up(self, name: str) -> Any:
        """A name that is not the kernel's own, as far as the front end allows it."""
        outer = self.outer_names()
        if name in HELPERS or name not in outer:
            if name not in (known := BUILTINS | HELPERS | {"breakpoint": control.breakpoint_}):
                raise NameError(f"{name} is not defined")
            return known[name]
        value = outer[name]
        home = getattr(value, "__module__", None) or ""
        is_allowed = (
            isinstance(value, constexpr | types.ModuleType)
            or home.startswith(("npusim.triton", "triton"))
            or hasattr(value, "source")
            or hasattr(value, "_fields")
            or is_constant(outer.get("__annotations__", {}).get(name))
            or self._is_annotated_constant(name)
            or os.environ.get("TRITON_ALLOW_NON_CONSTEXPR_GLOBALS") == "1"
        )
        if not is_allowed:
            raise NameError(
                f"Cannot access global variable {name} from within @jit'ed function. Make it a tl.constexpr(...)"
            )
        return plain(value)

    def _is_annotated_constant(self, name: str) -> bool:
        """From Python 3.14, a module's annotations are made only when they are asked for."""
        module = inspect.getmodule(self.function)
        return module is not None and is_constant(inspect.get_annotations(module).get(name))

    def runnable(self) -> Callable[..., Any]:
        module = compile(ast.Module([self.tree], []), self.file, "exec", dont_inherit=True)
        code = next(each for each in module.co_consts if getattr(each, "co_name", "") == self.tree.name)
        names = BUILTINS | {name: plain(value) for name, value in self.outer_names().items()} | HELPERS
        function = types.FunctionType(code, names, None, tuple(map(plain, self.function.__defaults__ or ())))
        function.__kwdefaults__ = self.function.__kwdefaults__
        return function
