"""`auto_dispatch_capture`: puts each operator that takes lengths on the host in a task group, for `NPUGraph.update`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch

from npusim.device.calls import mapped, tensors
from npusim.graphs.recorder import CaptureMode
from npusim.graphs.tasks import Group
from npusim.target.errors import suffix
from torch_npu.npu import _graph_tasks, streams

_handlers: dict[str, type["NpuGraphOpHandler"]] = {}


class NpuGraphOpHandler:
    """How an operator is captured and updated. `UPDATE_SPECS` is {operator: [("arg" or "kwarg", where, key)]}."""

    UPDATE_SPECS: ClassVar[dict[str, list[tuple[str, Any, str]]]] = {}

    @classmethod
    def prepare_capture(cls, func: Any, args: Any, kwargs: Any) -> tuple[Any, Any, Any]:
        return func, args, kwargs

    @classmethod
    def postprocess_result(cls, result: Any, kwargs: Any) -> Any:
        return result

    @classmethod
    def get_update_specs(cls, op_name: str) -> list[tuple[str, Any, str]]:
        return cls.UPDATE_SPECS.get(op_name, [])

    @classmethod
    def update_args(cls, dispatch_record: Any, update_input: dict[str, Any]) -> None:
        for kind, where, key in cls.get_update_specs(dispatch_record.op_cache_entry.__name__):
            if key in update_input and (kind == "kwarg" or where < len(dispatch_record.args)):
                (dispatch_record.kwargs if kind == "kwarg" else dispatch_record.args)[where] = update_input[key]

    @classmethod
    def record_wrap_kwarg(cls, key: str, value: Any, tensor_param_names: Sequence[str]) -> Any:
        return _kept(value)


def register_npu_graph_handler(op_names: str | Sequence[str]) -> Callable[[type], type]:
    def register(handler: type) -> type:
        _handlers.update(dict.fromkeys([op_names] if isinstance(op_names, str) else op_names, handler))
        return handler

    return register


class _Attention(NpuGraphOpHandler):
    """The fused inference operators take their lengths by keyword, and those need no spec."""

    UPDATE_SPECS: ClassVar = {
        **{f"npu_fused_infer_attention_score{form}": [] for form in (".default", ".out", "_v2.default", "_v2.out")},
        "_npu_paged_attention.default": [("arg", 7, "context_lens")],
        "npu_multi_head_latent_attention.out": [("arg", 5, "context_lens")],
    }


register_npu_graph_handler(list(_Attention.UPDATE_SPECS))(_Attention)


def _kept(value: Any) -> Any:
    """Device tensors by address and everything else by value."""
    return mapped(lambda tensor: tensor.clone() if tensor.is_cpu else tensor.detach(), torch.Tensor, value)


@dataclass
class _Record:
    op_cache_entry: Any
    args: list[Any]
    kwargs: dict[str, Any]
    results: list[torch.Tensor]
    handle: Group
    event: _graph_tasks.ExternalEvent
    handler: type[NpuGraphOpHandler]

    def update(self, changes: dict[str, Any], stream: torch.Stream) -> None:
        self.kwargs.update({key: value for key, value in changes.items() if key in self.kwargs})
        self.handler.update_args(self, changes)
        previous = self.handle.tasks
        _graph_tasks.graph_task_update_begin(stream, self.handle)
        try:
            for target, result in zip(self.results, tensors(self.op_cache_entry(*self.args, **self.kwargs))):
                if target.data_ptr() != result.data_ptr():
                    target.copy_(result)
        except BaseException:
            _graph_tasks.graph_task_update_end(stream)
            self.handle.tasks = previous
            raise
        _graph_tasks.graph_task_update_end(stream)
        self.event.record(stream)


class AutoDispatch(CaptureMode):
    _update_streams: ClassVar[dict[int, streams.Stream]] = {}

    def __init__(self) -> None:
        super().__init__()
        self._records: list[_Record] = []
        self._device = streams.current_stream().device_index

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, handler = kwargs or {}, _handlers.get(func.__name__)
        if not handler or not getattr(handler, "should_handle", lambda *call: True)(func, args, kwargs):
            return func(*args, **kwargs)
        stream, event = streams.current_stream(), _graph_tasks.ExternalEvent()
        event.wait(stream)  # so each replay needs an update
        event.reset(stream)
        func, args, kwargs = handler.prepare_capture(func, args, kwargs)
        _graph_tasks.graph_task_group_begin(stream)
        try:
            result = func(*args, **kwargs)
        finally:
            handle = _graph_tasks.graph_task_group_end(stream)
        names = [argument.name for argument in func._schema.arguments if "Tensor" in str(argument.type)]
        wrapped = {key: handler.record_wrap_kwarg(key, value, names) for key, value in kwargs.items()}
        self._records.append(_Record(func, _kept(args), wrapped, _kept(tensors(result)), handle, event, handler))
        return handler.postprocess_result(result, kwargs)

    def update(self, changes: Sequence[dict[str, Any]]) -> None:
        if len(changes) not in (1, len(self._records)):
            raise RuntimeError(
                f"The graph has {len(self._records)} operators that need to be updated, but cpu_update_input has "
                f"{len(changes)} elements. Give one for each, or one for all." + suffix()
            )
        if self._device not in self._update_streams:
            self._update_streams[self._device] = streams.Stream(self._device)
        stream = self._update_streams[self._device]
        with streams.stream(stream), torch.inference_mode():
            for position, record in enumerate(self._records):
                record.update(changes[position % len(changes)], stream)
