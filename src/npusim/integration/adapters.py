"""Stand-ins for the operators that other projects compile against CANN.

An adapter's namespace is the project's own under `torch.ops`, or the name that it gives to `cpp_extension.load`.
"""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from npusim.integration import imports
from npusim.ops.registry import OPERATORS, Body, Operator

_PROJECTS = "npusim.integration.projects"

ADAPTERS: dict[str, Operator] = {}
_HOST_FUNCTIONS: dict[str, Callable[..., Any]] = {}

# Hears the name of each adapter as it runs. `check` fills this slot.
sink: Callable[[str], None] | None = None


def adapter(schema: str, **options: Any) -> Callable[[Body], Body]:
    """As `@operator`. One that the program has already declared keeps its place, so a later npusim breaks none."""

    def declare(body: Body) -> Body:
        name = schema.partition("(")[0].strip()
        if name in ADAPTERS and body.__module__.startswith(_PROJECTS):
            return body
        if name in OPERATORS:
            raise ValueError(
                f"{name} exists already. To replace an adapter, declare yours before the project loads it."
            )
        try:
            has_namespace = "::" in torch._C.parse_schema(" ".join(schema.split())).name
        except RuntimeError:
            has_namespace = False
        if not has_namespace:
            raise ValueError(f"{schema!r} is not a schema such as 'project::name(Tensor x, float alpha) -> Tensor'.")

        @functools.wraps(body)
        def announced(**arguments: Any) -> Any:
            if sink:
                sink(name)
            return body(**arguments)

        ADAPTERS[name] = Operator(schema, announced, **options)
        return body

    return declare


def host_function(*names: str) -> Callable[[Body], Body]:
    """Stand in for functions of an extension, `module::name`, that only launch kernels which `torch_npu` has too.

    The function gets the caller's own arguments. An adapter of the same name comes first.
    """

    def declare(function: Body) -> Body:
        _HOST_FUNCTIONS.update(dict.fromkeys(names, function))
        return function

    return declare


def missing(namespace: str, name: str) -> str:
    return (
        f"{namespace}::{name} is compiled against CANN, and npusim has no adapter for it. Declare one before its use:\n"
        f'    @npusim.adapter("{namespace}::{name}(Tensor x, ...) -> Tensor")\n'
        f"    def {name}(x, ...):  # plain PyTorch, on CPU tensors"
    )


class Extension(ModuleType):
    """What `cpp_extension.load` gives in place of a module that needs CANN. Only a call needs the adapter."""

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name.startswith("__"):
            raise AttributeError(name)
        return functools.partial(self._call, name)

    def _call(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        if any(declared.name == name for declared in declared_in(self.__name__)):
            return getattr(getattr(torch.ops, self.__name__), name)(*args, **kwargs)
        qualified = f"{self.__name__}::{name}"
        if qualified not in _HOST_FUNCTIONS:
            raise NotImplementedError(missing(self.__name__, name))
        if sink:
            sink(qualified)
        return _HOST_FUNCTIONS[qualified](*args, **kwargs)


def declared_in(namespace: str) -> list[Operator]:
    return [declared for declared in ADAPTERS.values() if declared.namespace == namespace]


def is_adapted(namespace: str) -> bool:
    return any(name.startswith(f"{namespace}::") for name in (*ADAPTERS, *_HOST_FUNCTIONS))


def _provide_fla_npu(_: ModuleType) -> None:
    """Not sooner, for other projects take another path where it is absent."""
    for name in ("fla_npu", "fla_npu.ops", "fla_npu.ops.ascendc"):
        imports.alias(name, f"{_PROJECTS}.fla_npu")


def load_with_their_projects() -> None:
    imports.when_imported("vllm_ascend", _provide_fla_npu)
    imports.alias("vllm_ascend.vllm_ascend_C", f"{_PROJECTS}.vllm_ascend")
    imports.when_imported("mindspeed", lambda _: __import__(f"{_PROJECTS}.mindspeed"))
