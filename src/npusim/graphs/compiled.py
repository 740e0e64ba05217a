"""What a program can observe of a compiler that captures its graphs and replays them."""

import weakref
from collections.abc import Callable, Hashable
from typing import Any

import torch

from npusim.device.calls import tensors
from npusim.graphs import capture


def _signature(value: Any) -> Hashable:
    if isinstance(value, torch.Tensor):
        return value.shape, value.stride()
    return value if isinstance(value, (int, float)) else None


class AsIfReplayed:
    """Runs a function, which is quicker here than replaying it, and adds the two effects of a capture.

    The first call with each set of shapes must be legal in a capture. Later ones overwrite that call's results.
    """

    def __init__(self, function: Callable[..., Any], limit: int, error_mode: str, *, reuses_results: bool) -> None:
        self._function, self._limit, self._error_mode = function, limit, error_mode
        self._reuses_results = reuses_results
        self._results: dict[Hashable, dict[int, weakref.ref[torch.UntypedStorage]]] = {}

    def __call__(self, *args: Any) -> Any:
        returned = self._function(*args)
        key, given, made = tuple(map(_signature, args)), tensors(args), tensors(returned)
        device = next((tensor.device for tensor in given + made if tensor.device.type == "npu"), None)
        if device is None or capture.is_capturing() or any(tensor.grad_fn for tensor in made):
            return returned
        if key not in self._results:
            if len(self._results) >= self._limit:
                return returned
            capture.try_out(lambda: self._function(*args), device, self._error_mode)
            self._results[key] = {}
        if not self._reuses_results or not isinstance(returned, (list, tuple)):
            return returned
        return self._in_reused_memory(returned, self._results[key], given)

    @staticmethod
    def _in_reused_memory(returned: Any, earlier: dict[int, Any], given: list[torch.Tensor]) -> Any:
        results, inputs = list(returned), {tensor.untyped_storage() for tensor in given}
        for position, result in enumerate(results):
            if not isinstance(result, torch.Tensor) or result.is_cpu or result.untyped_storage() in inputs:
                continue
            memory = earlier[position]() if position in earlier else None
            if memory is not None and memory.nbytes() == result.untyped_storage().nbytes():
                memory.copy_(result.untyped_storage())
                results[position] = result.new_empty(0).set_(
                    memory, result.storage_offset(), result.shape, result.stride()
                )
            earlier[position] = weakref.ref(results[position].untyped_storage())
        return type(returned)(results)
