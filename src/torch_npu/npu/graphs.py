"""Graph capture and replay."""

import json
import warnings
import weakref
from pathlib import Path
from typing import Any

import torch

from npusim.device import runtime
from npusim.device.core import native
from npusim.device.streams import current_stream
from npusim.graphs import capture
from npusim.graphs.replay import Program
from npusim.graphs.tasks import Group, Task
from npusim.target.errors import Code, suffix
from torch_npu.npu import _super_kernel, memory, streams
from torch_npu.npu._device import synchronize
from torch_npu.npu._graph_handlers import AutoDispatch
from torch_npu.npu._graph_tasks import (
    graph_task_group_begin,
    graph_task_group_end,
    graph_task_update_begin,
    graph_task_update_end,
)
from torch_npu.npu._graphed_callables import graphed_callables
from torch_npu.npu._super_kernel import super_kernel_scope_begin, super_kernel_scope_end

__all__ = [
    "NPUGraph",
    "graph",
    "graph_pool_handle",
    "graph_task_group_begin",
    "graph_task_group_end",
    "graph_task_update_begin",
    "graph_task_update_end",
    "is_current_stream_capturing",
    "make_graphed_callables",
    "super_kernel_scope_begin",
    "super_kernel_scope_end",
]

PoolId = tuple[int, int]


class _Pool:
    """A private pool is kept until the last graph that shares it is gone."""

    def __init__(self, pool_id: PoolId) -> None:
        self.id = pool_id
        weakref.finalize(self, native.release_pool, pool_id[1])


_pools: weakref.WeakValueDictionary[PoolId, _Pool] = weakref.WeakValueDictionary()


def is_current_stream_capturing() -> bool:
    return capture.is_capturing()


def graph_pool_handle() -> PoolId:
    return memory._new_pool_id()


def _described(task: Task) -> dict[str, Any]:
    return {"name": task.name} | ({"tasks": list(map(_described, task.tasks))} if isinstance(task, Group) else {})


class NPUGraph:
    def __init__(self) -> None:
        self.auto_dispatch_capture = False
        self._capture: capture.Capture | None = None
        self._program: Program | None = None
        self._pool: _Pool | None = None
        self._updatable: AutoDispatch | None = None

    def capture_begin(self, pool: PoolId | None = None, capture_error_mode: str = "global") -> None:
        if self._program or self._capture:
            raise RuntimeError("This NPUGraph instance already owns a captured graph. Make another, or reset() it.")
        if capture_error_mode not in capture.ERROR_MODES:
            raise RuntimeError(
                f"Unknown capture error mode {capture_error_mode!r}. Choose from {', '.join(capture.ERROR_MODES)}."
                + suffix()
            )
        if pool is not None and not (isinstance(pool, tuple) and list(map(type, pool)) == [int, int]):
            raise TypeError(f"pool must come from graph_pool_handle() or NPUGraph.pool(), but is {pool!r}.")
        runtime.start()
        pool = pool if pool and any(pool) else graph_pool_handle()
        self._pool = _pools.get(pool) or _pools.setdefault(pool, _Pool(pool))
        self._device = native.current_device()
        self._capture = capture.Capture(pool[1], capture_error_mode)
        if self.auto_dispatch_capture:
            self._updatable = AutoDispatch().__enter__()

    def capture_end(self) -> None:
        if not self._capture:
            raise RuntimeError("capture_end() called before capture_begin().")
        if current_stream() != self._capture.recorder.origin:
            raise RuntimeError("Capture must end on the same stream it began on.")
        self._program = self._end()

    def _end(self) -> Program:
        ending, self._capture = self._capture, None
        assert ending
        if self._updatable:
            self._updatable.__exit__(None, None, None)
        return ending.end()

    def _captured(self, method: str) -> Program:
        if not self._program:
            raise RuntimeError(f"Called NPUGraph::{method} without a preceding successful capture.")
        return self._program

    def replay(self) -> None:
        capture.replay(self._captured("replay"), self._device)

    def reset(self) -> None:
        if self._capture:
            self._end()
        self._program = self._pool = self._updatable = None

    def pool(self) -> PoolId:
        self._captured("pool()")
        assert self._pool
        return self._pool.id

    def update(self, cpu_update_input: list[dict[str, Any]]) -> None:
        """Give the attention operators new sequence lengths: one dict for each, or one for all."""
        if not self._updatable:
            raise RuntimeError(
                "The current graph configuration does not support update. Capture with auto_dispatch_capture=True."
                + suffix(Code.PARAM)
            )
        self._updatable.update(cpu_update_input)

    def debug_dump(self, debug_path: str) -> None:
        """Write the names of the graph's tasks, in order, as JSON."""
        if self._program:
            Path(debug_path).write_text(json.dumps(list(map(_described, self._program.tasks)), indent=1))
        else:
            warnings.warn("Called NPUGraph::debug_dump without a preceding successful capture.", stacklevel=2)

    def super_kernel_optimize(self, optimize_options: dict | None = None, debug_options: dict | None = None) -> None:
        """The options are checked. Fusing kernels changes only the chip's speed."""
        _super_kernel.check_options(optimize_options, debug_options)
        self._captured("super_kernel_optimize")


class graph:
    """Context manager that captures its block into `npu_graph`, on a side stream."""

    default_capture_stream: streams.Stream | None = None

    def __init__(
        self,
        npu_graph: NPUGraph,
        pool: PoolId | None = None,
        stream: torch.Stream | None = None,
        auto_dispatch_capture: bool = False,
        capture_error_mode: str = "global",
    ) -> None:
        if graph.default_capture_stream is None:
            graph.default_capture_stream = streams.Stream()
        self.npu_graph, self.pool, self.capture_error_mode = npu_graph, pool, capture_error_mode
        self.capture_stream = graph.default_capture_stream if stream is None else stream
        self.stream_ctx = streams.stream(self.capture_stream)
        npu_graph.auto_dispatch_capture = auto_dispatch_capture

    def __enter__(self) -> None:
        synchronize()
        memory.empty_cache()
        self.stream_ctx.__enter__()
        try:
            self.npu_graph.capture_begin(self.pool, self.capture_error_mode)
        except BaseException:
            self.stream_ctx.__exit__()
            raise

    def __exit__(self, kind: type | None, *details: object) -> None:
        try:
            self.npu_graph.capture_end()
        except RuntimeError:
            self.npu_graph.reset()
            if kind is None:  # otherwise it only follows from the block's own error
                raise
        finally:
            self.stream_ctx.__exit__()


def make_graphed_callables(
    callables: Any,
    sample_args: Any,
    num_warmup_iters: int = 3,
    allow_unused_input: bool = False,
    pool: PoolId | None = None,
) -> Any:
    """Functions or modules whose forward and backward each replay a graph."""
    shared = graph_pool_handle() if pool is None else pool

    def captured(work: Any) -> tuple[Any, Any]:
        new = NPUGraph()
        with graph(new, shared):
            result = work()
        return new.replay, result

    if isinstance(callables, tuple):
        return graphed_callables(callables, sample_args, num_warmup_iters, allow_unused_input, captured)
    return graphed_callables((callables,), (sample_args,), num_warmup_iters, allow_unused_input, captured)[0]
