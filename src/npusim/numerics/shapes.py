"""Shapes that are declared: `x[T,H] weight[E,H,2*H]|[H,2*H] index[T,K+] bias[...,1|H] stride[2]`.

Each word names an argument, then the shapes that it may have. A list of tensors holds to them one by one, a list of
numbers has the shape `[length]`, and None always passes. A dimension is one of:

    _       any size
    H       any size where a capitalised name first stands, and the same size after that
    K+ _+   the same, but not 0
    2*H     arithmetic on earlier names and on integer arguments, such as `T*top_k`. It passes if one of them is None
    1|H     either
    ... *B  any number of dimensions, once in a shape. With a name, they are the same wherever it stands
"""

import functools
import re
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from npusim.target.errors import require

Sizes = dict[str, Any]
Shape = tuple[str, ...]

_NAME = re.compile(r"[A-Za-z]\w*")


@functools.cache
def _parse(declared: str) -> tuple[dict[str, list[Shape]], tuple[str, ...]]:
    """The shapes of each argument, and the integer arguments that they mention."""
    shapes = {}
    for word in declared.split():
        if not (found := re.fullmatch(r"(\w+)(\[[^][]*\](?:\|\[[^][]*\])*)", word)):
            raise ValueError(f"{word!r} is not a declared shape. Write it as x[T,H], with no spaces.")
        shapes[found[1]] = [tuple(filter(None, dims.split(","))) for dims in found[2][1:-1].split("]|[")]
    mentioned = _NAME.findall(" ".join(re.findall(r"\[.*?\]", declared)))
    return shapes, tuple(dict.fromkeys(name for name in mentioned if name[0].islower()))


def declared_names(declared: str) -> tuple[str, ...]:
    shapes, numbers = _parse(declared)
    return (*shapes, *numbers)


def _fits(dim: str, size: Any, sizes: Sizes) -> bool:
    if "|" in dim:
        return any(_fits(choice, size, sizes) for choice in dim.split("|"))
    if dim.endswith("+"):
        return size > 0 and _fits(dim[:-1], size, sizes)
    if dim in ("_", "..."):
        return True
    if dim[0] == "*" or (dim.isidentifier() and dim[0].isupper()):
        return sizes.setdefault(dim.lstrip("*"), size) == size
    if any(sizes.get(name) is None for name in _NAME.findall(dim)):
        return True
    try:
        return eval(dim, {"__builtins__": {}}, sizes) == size  # our own declaration, never a user's text
    except ZeroDivisionError:
        return False


def _match(dims: Shape, shape: Sequence[Any], known: Sizes) -> Sizes | None:
    parts: list[Any] = list(shape)
    for position, dim in enumerate(dims):
        if dim[0] in ".*" and len(shape) >= len(dims) - 1:
            run = slice(position, position + len(shape) - len(dims) + 1)
            parts[run] = [parts[run]]
    sizes = dict(known)
    return sizes if len(parts) == len(dims) and all(_fits(*pair, sizes) for pair in zip(dims, parts)) else None


def _complaint(name: str, allowed: list[Shape], shape: Sequence[Any], sizes: Sizes, origins: dict[str, str]) -> str:
    wanted = " or ".join(f"[{', '.join(dims)}]" for dims in allowed)
    known = [
        f"{symbol} is {sizes[symbol]}" + (f" as in {origins[symbol]}" if symbol in origins else "")
        for symbol in dict.fromkeys(_NAME.findall(wanted))
        if sizes.get(symbol) is not None
    ]
    known += ["+ means not 0"] * bool(re.search(r"\+[],|]", wanted))
    return f"{name} must have shape {wanted}{', where ' * bool(known)}{' and '.join(known)}, but has {list(shape)}"


def _solve(declared: str, found: tuple[Any, ...], numbers: tuple[Any, ...]) -> Sizes:
    shapes, mentioned = _parse(declared)
    sizes, origins = dict(zip(mentioned, numbers)), dict[str, str]()
    for (name, allowed), given in zip(shapes.items(), found):
        for shape in given:
            matched = next((new for dims in allowed if (new := _match(dims, shape, sizes)) is not None), None)
            if matched is None:
                require(False, _complaint(name, allowed, shape, sizes, origins))
            else:
                origins |= dict.fromkeys(matched.keys() - sizes.keys(), name)
                sizes = matched
    return sizes


_remembered = functools.lru_cache(4096)(_solve)


def _shapes_of(value: Any) -> tuple[Any, ...]:
    if isinstance(value, Tensor):
        return (value.shape,)
    if value is None:
        return ()
    if value and all(isinstance(item, Tensor | None) for item in value):
        return tuple(item.shape for item in value if item is not None)
    return ((len(value),),)


def match_shapes(declared: str, arguments: Mapping[str, Any]) -> Sizes:
    shapes, mentioned = _parse(declared)
    call = declared, tuple([_shapes_of(arguments[name]) for name in shapes]), tuple([arguments[n] for n in mentioned])
    try:
        return _remembered(*call)
    except TypeError:  # symbolic sizes have no hash, and torch 2.9 cannot add a bool to one
        return _solve(*call[:2], tuple(int(each) if isinstance(each, bool) else each for each in call[2]))


def require_shapes(declared: str, /, **arguments: Any) -> Mapping[str, Any]:
    """For shapes that depend on an operator's mode. Gives the size of each name."""
    return match_shapes(declared, arguments)
