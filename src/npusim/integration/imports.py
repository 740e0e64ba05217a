"""Import hooks, so that slow or optional packages are touched only in programs that use them."""

import contextlib
import gc
import importlib
import importlib.util
import sys
from collections.abc import Callable, Iterator
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

Action = Callable[[ModuleType], object]

_actions: dict[str, list[Action]] = {}
_aliases: dict[str, str] = {}


class _ThenAct:
    """A module's own loader, followed by the actions that wait for that module."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        name = module.__name__
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        _act(name)


class _ActsWhenLoaded(ModuleSpec):
    """For a module whose loader is running already, as when Dynamo's import of `triton` starts the device."""

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "_initializing" and not value and self.name in sys.modules:  # importlib's last step
            _act(self.name)


def _act(name: str) -> None:
    for action in _actions.pop(name, ()):
        action(sys.modules[name])


class _Finder:
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if real_name(name) != name:
            real = importlib.util.find_spec(real_name(name))
            return real and ModuleSpec(name, self, origin=real.origin)  # type: ignore[arg-type]
        if name not in _actions:
            return None
        others = (finder.find_spec(name, path, target) for finder in sys.meta_path if finder is not self)
        spec = next(filter(None, others), None)
        if spec and spec.loader:
            spec.loader = _ThenAct(spec.loader)  # type: ignore[assignment]
        return spec

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def get_code(self, name: str) -> Any:
        """For `python -m`."""
        real: Any = importlib.util.find_spec(real_name(name))
        return real.loader.get_code(real.name)

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = importlib.import_module(real_name(module.__name__))


def real_name(name: str) -> str:
    """By the longest alias that starts the name."""
    start = name
    while start and start not in _aliases:
        start = start.rpartition(".")[0]
    return _aliases[start] + name.removeprefix(start) if start else name


def when_imported(name: str, action: Action) -> None:
    """Call `action` with the module once it is loaded, which may be now."""
    _actions.setdefault(name, []).append(action)
    if name in sys.modules:
        spec = sys.modules[name].__spec__
        if getattr(spec, "_initializing", False):
            spec.__class__ = _ActsWhenLoaded
        else:
            _act(name)


@contextlib.contextmanager
def no_garbage_collection() -> Iterator[None]:
    """Declaring the operators makes no garbage, but enough objects to set off a walk over all of torch's."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def alias(name: str, package: str) -> None:
    """Let `import name` give `package`, and likewise for its submodules."""
    _aliases[name] = package


sys.meta_path.insert(0, _Finder())
