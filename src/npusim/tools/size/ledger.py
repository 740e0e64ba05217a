"""Labels each block of a card with what it holds, so that the peak can be itemised.

A block is labelled by where it is allocated. It is labelled again once it is known to be a parameter, a gradient or
an optimiser's state.
"""

import collections
import functools
import os
import re
import sys
import weakref
from collections.abc import Iterable
from types import CodeType, FrameType
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from npusim.device import runtime
from npusim.device.core import native
from npusim.integration.patches.sizing import local_parts
from npusim.rules.places import Owner, Place, owner_of
from npusim.tools.check import origins
from npusim.tools.check.report import Site
from npusim.tools.size import report
from npusim.tools.size.steps import Steps

_LISTED = 12
_MODULE_CALL = nn.Module._wrapped_call_impl.__code__
_CACHE = re.compile(r"(^|_)(kv_?)?caches?(_|$)")
_KINDS_BY_CODE = (
    (
        re.compile(r"torch/nn/modules/module\.py:_apply$|fsdp.*:alloc_storage$|zero/partition_parameters\.py"),
        report.PARAMETERS,
    ),
    (re.compile(r"_fsdp_collectives\.py|torch/nn/parallel/distributed\.py|distributed_c10d\.py"), report.COMMUNICATION),
)


class Label(NamedTuple):
    kind: str
    place: Place
    via: Place | None
    module: str
    phase: str
    step: int


@functools.lru_cache(1 << 16)
def _hint(code: CodeType) -> tuple[str | None, bool]:
    """What a function allocates, if its name tells, and whether it is the program's own or a library's."""
    file, is_own = code.co_filename, owner_of(code.co_filename) is not Owner.PLUMBING
    if is_own and (_CACHE.search(code.co_name) or _CACHE.search(os.path.basename(file).removesuffix(".py"))):
        return report.CACHES, True
    return next((kind for pattern, kind in _KINDS_BY_CODE if pattern.search(f"{file}:{code.co_name}")), None), is_own


class Ledger:
    def __init__(self, steps: Steps) -> None:
        self._steps = steps
        self._labels: list[Label] = []
        self._numbers: dict[Label, int] = {}
        self._modules: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
        self._names: dict[int, str] = {}
        self._last_node = 0
        self._awaits_backward = False

    def _number(self, label: Label) -> int:
        if (number := self._numbers.get(label)) is None:
            number = self._numbers[label] = len(self._labels)
            self._labels.append(label)
        return number

    def meet(self, module: nn.Module, *details: object) -> None:
        if id(module) not in self._modules:
            self._modules[id(module)] = module
            self._names.pop(id(module), None)

    def _name(self, frame: FrameType) -> str:
        """Of the module that this frame calls, within the outermost one."""
        module = frame.f_locals["self"]
        if id(module) in self._names and self._modules.get(id(module)) is module:
            return self._names[id(module)]
        root, outer = module, frame.f_back
        while outer:
            root, outer = outer.f_locals["self"] if outer.f_code is _MODULE_CALL else root, outer.f_back
        named = [*root.named_modules(), ("", module)] if id(root) not in self._names else [("", module)]
        for name, each in named:
            self.meet(each)
            self._names.setdefault(id(each), re.sub(r"(?<![^.])\d+(?![^.])", "*", name) or type(each).__name__)
        self.find_weights([each for _, each in named])
        return self._names[id(module)]

    def label_allocation(self) -> int:
        frame, kind, own_frames = sys._getframe(1), None, 0
        while frame and (code := frame.f_code) is not _MODULE_CALL:
            if kind is None and own_frames < 2:
                kind, is_own = _hint(code)
                own_frames += is_own
            frame = frame.f_back  # type: ignore[assignment]
        in_backward = torch._C._current_autograd_node() is not None
        if frame or in_backward:
            self._steps.on_pass()
        if in_backward and not self._awaits_backward:
            self._awaits_backward = True
            torch.autograd.Variable._execution_engine.queue_callback(self._after_backward)
        node, last_node = torch._C._autograd._get_sequence_nr(), self._last_node
        self._last_node = node
        if in_backward:
            phase, usual = "backward", report.ACTIVATIONS if frame else report.TEMPORARIES
        elif frame or (node != last_node and kind is None):
            phase, usual = "forward", report.ACTIVATIONS
        else:
            phase, usual = ("the optimiser", report.TEMPORARIES) if self._steps.is_stepping else ("", report.OTHER)
        place, via, _ = origins.here()
        module = self._name(frame) if frame else ""
        return self._number(Label(kind or usual, place, via, module, phase, self._steps.current))

    def _after_backward(self) -> None:
        self._awaits_backward = False
        self.find_weights()

    def _relabel(self, tensors: Iterable[Any], kind: str, module: str = "", only: Iterable[str] = report.KINDS) -> None:
        for tensor in (part for each in tensors for part in local_parts(each)):
            if (number := native.exchange_label(tensor, -1)) >= 0 and (old := self._labels[number]).kind in only:
                is_shared = 2 * tensor.nbytes < tensor.untyped_storage().nbytes()  # a flat buffer for many modules
                owner = "" if is_shared else module or old.module
                native.exchange_label(tensor, self._number(old._replace(kind=kind, module=owner)))

    def find_weights(self, modules: Iterable[nn.Module] | None = None) -> None:
        with torch._C.DisableTorchFunction():
            for module in list(self._modules.values()) if modules is None else modules:
                # DeepSpeed's own dictionary of parameters gathers one that is looked up.
                if weights := [
                    each for each in dict(vars(module).get("_parameters", {}).items()).values() if each is not None
                ]:
                    name = self._names.get(id(module), type(module).__name__)
                    gradients = [each.grad if each.is_leaf else None for each in weights]
                    gradients += [getattr(each, "main_grad", None) for each in weights]
                    self._relabel(gradients, report.GRADIENTS, name)
                    self._relabel(weights, report.PARAMETERS, name)

    def find_state(self, optimiser: torch.optim.Optimizer) -> None:
        """Weights that no module has are taken for the optimiser's master copies, if there are modules."""
        weights = [weight for group in optimiser.param_groups for weight in group["params"]]
        with torch._C.DisableTorchFunction():
            self._relabel(tree_leaves(list(optimiser.state.values())), report.OPTIMISER)
            self._relabel([weight.grad for weight in weights if weight.is_leaf], report.GRADIENTS)
            self._relabel(weights, report.OPTIMISER if self._modules else report.PARAMETERS)
        self.find_weights()

    def on_collective(self, name: str, arguments: dict[str, Any], *details: object, **more: object) -> None:
        self._relabel(tree_leaves(list(arguments.values())), report.COMMUNICATION, only=[report.OTHER])

    def _contents(self, device: int, card: int) -> report.Contents | None:
        reserved, last, *flat = native.memory_at_peak(device)
        if not flat:
            return None
        sizes: collections.Counter[int] = collections.Counter()
        for number, size in zip(flat[::2], flat[1::2]):
            sizes[number] += size
        kinds = dict.fromkeys(report.KINDS, 0) | {report.FRAGMENTATION: reserved - sizes.total()}
        lines: collections.Counter[tuple[Place, Place | None, str]] = collections.Counter()
        modules: collections.Counter[str] = collections.Counter()
        for number, size in sizes.items():
            label = self._labels[number]
            kinds[label.kind] += size
            lines[label.place, label.via, label.kind] += size
            modules[label.module] += size
        del modules[""]
        listed = [
            report.Line(Site.of(place), via and Site.of(via), kind, size)
            for (place, via, kind), size in lines.most_common(_LISTED)
        ]
        peak = self._labels[last]
        where = Site.of(peak.place), peak.via and Site.of(peak.via), peak.phase, peak.step
        return report.Contents(card, sizes.total(), reserved, kinds, listed, dict(modules.most_common(_LISTED)), *where)

    def contents(self) -> list[report.Contents]:
        found = (self._contents(device, card) for device, card in enumerate(runtime.visible_devices()))
        return [each for each in found if each]
