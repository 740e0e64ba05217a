"""Goes through a kernel once without values, as Triton's front end does, and rejects what that rejects."""

import ast
import inspect
import linecache
from collections.abc import Sequence
from typing import Any

from npusim.triton.control import Range
from npusim.triton.errors import CompilationError, UnsupportedLanguageConstruct
from npusim.triton.memory import BlockPointer
from npusim.triton.state import state
from npusim.triton.syntax import Source
from npusim.triton.types import plain
from npusim.triton.values import tensor

_UNSUPPORTED = (
    *(ast.Break, ast.Continue, ast.Try, ast.Raise, ast.Delete, ast.Import, ast.ImportFrom, ast.Global, ast.Nonlocal),
    *(ast.FunctionDef, ast.ClassDef, ast.Match, ast.Lambda, ast.Dict, ast.Set, ast.NamedExpr, ast.Yield),
    *(ast.DictComp, ast.SetComp, ast.GeneratorExp, ast.In, ast.NotIn),
)


class _Names(dict[str, Any]):
    def __init__(self, source: Source, names: dict[str, Any]) -> None:
        super().__init__(names)
        self._source = source

    def __missing__(self, name: str) -> Any:
        return self._source.look_up(name)


def _type_of(value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(map(_type_of, value))
    if isinstance(value, BlockPointer):
        return value.dtype, value.block_shape
    return value.type if type(value) is tensor else None


def _require_same_type(name: str, first: Any, second: Any, problem: str) -> None:
    types = _type_of(first), _type_of(second)
    if None not in types and types[0] != types[1]:
        raise TypeError(problem.format(name, *types))


class _Pass:
    """One call of one function. Its methods for statements say whether the function has returned."""

    def __init__(self, source: Source, arguments: dict[str, Any]) -> None:
        self._source, self._names = source, _Names(source, arguments)
        self._written = {
            each.lineno: each for each in reversed(list(ast.walk(source.parse()))) if isinstance(each, ast.stmt)
        }
        self._loops = 0
        self.returned: list[Any] = []

    def _evaluate(self, expression: ast.expr) -> Any:
        return eval(compile(ast.Expression(expression), self._source.file, "eval"), self._names)

    def _bind(self, target: ast.expr, value: Any) -> None:
        if isinstance(target, ast.Name):
            self._names[target.id] = value
        elif isinstance(target, ast.Tuple | ast.List):
            for part, item in zip(target.elts, value, strict=True):
                self._bind(part, item)
        else:
            raise UnsupportedLanguageConstruct("only names can be assigned to: a block's elements cannot")

    def _require_supported(self, statement: ast.stmt) -> None:
        """Of the statement as it was written, less the statements inside it, which a constant may skip."""
        written = self._written.get(statement.lineno, statement)
        if written.lineno == self._source.tree.lineno:
            return
        heads = (each for each in ast.iter_child_nodes(written) if not isinstance(each, ast.stmt))
        for node in (written, *(part for head in heads for part in ast.walk(head))):
            if isinstance(node, _UNSUPPORTED):
                raise UnsupportedLanguageConstruct(f"unsupported AST node type: {type(node).__name__}")
            if isinstance(node, ast.Compare) and len(node.ops) > 1:
                raise UnsupportedLanguageConstruct("simultaneous multiple comparison is not supported")
        if getattr(written, "orelse", None) and not isinstance(written, ast.If):
            raise UnsupportedLanguageConstruct("a loop cannot have an `else`")

    def block(self, statements: Sequence[ast.stmt]) -> bool:
        assert state.survey
        for statement in statements:
            state.survey.line = self._source.file, statement.lineno
            try:
                self._require_supported(statement)
                if self._statement(statement):
                    return True
            except Exception as error:
                raise self._located(error, statement) from error.__cause__
        return False

    def _located(self, error: Exception, statement: ast.stmt) -> Exception:
        file, name = self._source.file, self._source.tree.name
        place = f"{file}:{statement.lineno}, in {name}\n    {linecache.getline(file, statement.lineno).strip()}"
        if isinstance(error, NotImplementedError):
            return error if "\n" in str(error) else NotImplementedError(f"{error}\n{place}")
        if not isinstance(error, CompilationError):
            error = CompilationError(f"{type(error).__name__}: {error}")
        if not any(line.partition("\n")[0].endswith(f", in {name}") for line in error.lines):
            error.lines.insert(0, place)
        return error

    def _statement(self, statement: ast.stmt) -> bool:
        match statement:
            case ast.Assign(targets, value):
                result = self._evaluate(value)
                for target in targets:
                    self._bind(target, result)
            case ast.AugAssign(target):
                self._bind(target, None)
            case ast.Expr(value):
                self._evaluate(value)
            case ast.Return(value):
                if self._loops:
                    raise UnsupportedLanguageConstruct(
                        "Cannot have `return` statements inside `while` or `for` statements"
                    )
                self.returned.append(self._evaluate(value) if value else None)
                _require_same_type("", self.returned[0], self.returned[-1], "Inconsistent return types: {1} and {2}")
                return True
            case ast.If(test, body, orelse):
                condition = self._evaluate(test)
                is_taken = bool(condition)
                return (
                    self._branches(body, orelse)
                    if type(condition) is tensor
                    else self.block(body if is_taken else orelse)
                )
            case ast.For(target, iterated, body):
                return self._for(target, self._evaluate(iterated), body)
            case ast.While(test, body):
                bool(self._evaluate(test))
                self._loop(body, dict(self._names))
            case ast.With(items, body):
                for item in items:
                    self._evaluate(item.context_expr)
                return self.block(body)
        return False

    def _restore(self, names: dict[str, Any]) -> None:
        self._names.clear()
        self._names.update(names)

    def _branches(self, *bodies: Sequence[ast.stmt]) -> bool:
        """Afterwards, only the names that every way defines are known."""
        before, ends = dict(self._names), []
        for body in bodies:
            self._restore(before)
            if not self.block(body):
                ends.append(dict(self._names))
        shared = {name: value for end in ends[:1] for name, value in end.items() if name in ends[-1]}
        for name, value in shared.items():
            problem = "Mismatched type for {} between then block ({}) and else block ({})"
            _require_same_type(name, value, ends[-1][name], problem)
            shared[name] = value if type(value) is tensor else ends[-1][name]
        self._restore(shared)
        return not ends

    def _for(self, target: ast.expr, iterated: Any, body: Sequence[ast.stmt]) -> bool:
        if isinstance(iterated, Range):
            before = dict(self._names)
            self._bind(target, iterated.first())
            self._loop(body, before, getattr(target, "id", ""))
            return False
        if not isinstance(iterated, range):
            raise TypeError("Only `range` and `static_range` iterators are currently supported")
        for value in iterated:
            self._bind(target, value)
            if self.block(body):
                return True
        return False

    def _loop(self, body: Sequence[ast.stmt], before: dict[str, Any], index: str = "") -> None:
        self._loops += 1
        self.block(body)
        self._loops -= 1
        after = {name: self._names[name] for name in before}
        for name in before.keys() - {index}:
            problem = "Loop-carried variable {} has initial type {} but is re-assigned to {} in loop"
            _require_same_type(name, before[name], after[name], problem)
        self._restore(after)


def survey_call(source: Source, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """What the function returns, with types but no values."""
    bound = inspect.signature(source.function).bind(*args, **kwargs)
    bound.apply_defaults()
    going = _Pass(source, {name: plain(value) for name, value in bound.arguments.items()})
    assert state.survey
    line = state.survey.line
    going.block(source.tree.body)
    state.survey.line = line
    return next(iter(going.returned), None)
