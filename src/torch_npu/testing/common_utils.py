"""Input builders and skip decorators for Ascend test files."""

import functools
import itertools
import os
import statistics
import unittest
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

import torch_npu

Test = Callable[..., Any]


def get_npu_device() -> str:
    return f"npu:{os.environ.get('SET_NPU_DEVICE', 0)}"


def set_npu_device() -> str:
    torch_npu.npu.set_device(device := get_npu_device())
    return device


def is_iterable(obj: Any) -> bool:
    try:
        return iter(obj) is not None
    except TypeError:
        return False


def iter_indices(tensor: torch.Tensor) -> Iterable[Any]:
    """Every index of `tensor`: integers for a vector, tuples above that, and none for a scalar."""
    if tensor.dim() > 1:
        return itertools.product(*map(range, tensor.shape))
    return range(len(tensor) if tensor.dim() else 0)


@contextmanager
def freeze_rng_state() -> Iterator[None]:
    """Restore the CPU's generator afterwards. The device's generators move on."""
    with torch.random.fork_rng(devices=[], device_type="npu"):
        yield


def _on_both(values: np.ndarray, device: Any = None, npu_format: int = -1) -> tuple[torch.Tensor, torch.Tensor]:
    on_npu = torch.from_numpy(values).to(get_npu_device() if device is None else device)
    return torch.from_numpy(values), on_npu if npu_format == -1 else torch_npu.npu_format_cast(on_npu, npu_format)


def create_common_tensor(
    item: Sequence[Any], minValue: float, maxValue: float, device: Any = None
) -> tuple[torch.Tensor, torch.Tensor]:
    """The same uniform values on the CPU and the NPU. `item` is (NumPy dtype, storage format or -1, shape)."""
    dtype, npu_format, shape = item[:3]
    return _on_both(np.random.uniform(minValue, maxValue, shape).astype(dtype), device, npu_format)


def create_dtype_tensor(
    shape: Any,
    dtype: torch.dtype,
    npu_format: int = -1,
    min_value: Any = -5,
    max_value: Any = 5,
    no_zero: bool = False,
    device: Any = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """The same values on the CPU and the NPU. Any dtype but bool, half and float gives int32, `max_value` included."""
    floating = {torch.float16: np.float16, torch.float32: np.float32}.get(dtype)
    values: np.ndarray
    if floating:
        values = np.random.uniform(min_value, max_value, shape).astype(floating)
    elif dtype == torch.bool:
        values = np.random.randint(2, size=shape).astype(np.bool_)
    else:
        values = np.random.randint(min_value, max_value + 1, shape).astype(np.int32)
    if no_zero:
        values[values == 0] = 1
    return _on_both(values, device, npu_format if floating else -1)


def test_2args_broadcast(fn: Callable[[torch.Tensor, torch.Tensor], torch.Tensor]) -> list[list[np.ndarray]]:
    """[CPU result, NPU result] of a binary function, for two ways of broadcasting its second argument."""
    results = []
    for small in ((1, 1, 1), (4, 5)):
        operands = [_on_both(np.random.rand(*shape).astype(np.float32)) for shape in ((2, 3, 4, 5), small)]
        results.append([fn(left, right).cpu().numpy() for left, right in zip(*operands)])
    return results


test_2args_broadcast.__test__ = False  # type: ignore[attr-defined]  # or pytest collects it wherever it is imported


def check_operators_in_prof(
    expected_operators: list[str], prof: Any, unexpected_operators: Sequence[str] | None = None
) -> bool | None:
    """Whether a profile holds every expected name and no unexpected one. Names found leave `expected_operators`."""
    names = [event.key.replace("cached_", "") for event in prof.key_averages()]
    if not names:
        print("torch profiling is empty")
        return None
    for name in names:
        if name in (unexpected_operators or ()):
            return False
        if name in expected_operators:
            expected_operators.remove(name)
    return not expected_operators


class _SkipWhenRun:
    """Decides when the test runs, so that importing a test file never starts the device."""

    def reason(self) -> str | None:
        raise NotImplementedError

    def __call__(self, fn: Test) -> Test:
        @functools.wraps(fn)
        def guarded(*args: Any, **kwargs: Any) -> Any:
            if reason := self.reason():
                raise unittest.SkipTest(reason)
            return fn(*args, **kwargs)

        return guarded


class SupportedDevices(_SkipWhenRun):
    """Skip unless the chip's family is listed: Ascend910A, Ascend910B, Ascend910_93, Ascend310P, Ascend950..."""

    def __init__(self, supported_devices: list[str]) -> None:
        self.supported_devices = supported_devices

    def reason(self) -> str | None:
        name = torch_npu.npu.get_device_name(0)
        family = name[: 12 if name.startswith("Ascend910_") else 9 if name.startswith("Ascend950") else 10]
        if family in self.supported_devices:
            return None
        return f"Only run on {self.supported_devices!r}, current device is {family}. NPUSIM_CHIP selects the chip."


class SkipIfNotGteCANNVersion(_SkipWhenRun):
    def __init__(self, base_version: str, module: str = "CANN") -> None:
        self.base_version, self.module = base_version, module

    def reason(self) -> str | None:
        from torch_npu.npu.utils import _is_gte_cann_version, get_cann_version

        if _is_gte_cann_version(self.base_version, self.module):
            return None
        return f"Only run on {self.base_version} or greater; {self.module} is {get_cann_version(self.module)}."


class SkipIfNoLapack(_SkipWhenRun):
    def reason(self) -> str | None:
        return None if torch._C.has_lapack else "PyTorch compiled without Lapack"


def _create_scaling_models_optimizers(
    device: Any = "npu", optimizer_ctor: Any = torch.optim.SGD, optimizer_kwargs: dict[str, Any] | None = None
) -> tuple[Any, ...]:
    """Two equal models and their optimizers: a control, and one to train with loss scaling."""
    models = [torch.nn.Sequential(*(torch.nn.Linear(8, 8) for _ in range(2))).to(device) for _ in range(2)]
    models[1].load_state_dict(models[0].state_dict())
    settings = {"lr": 1.0} | (optimizer_kwargs or {})
    return *models, *(optimizer_ctor(model.parameters(), **settings) for model in models)


def _create_scaling_case(
    device: Any = "npu",
    dtype: torch.dtype = torch.float,
    optimizer_ctor: Any = torch.optim.SGD,
    optimizer_kwargs: dict[str, Any] | None = None,
) -> tuple[Any, ...]:
    """The models and optimizers above, four (input, target) batches, the loss, and the step that is to overflow."""
    batches = [tuple(torch.randn(8, 8, dtype=dtype, device=device) for _ in range(2)) for _ in range(4)]
    return *_create_scaling_models_optimizers(device, optimizer_ctor, optimizer_kwargs), batches, torch.nn.MSELoss(), 2


@functools.cache
def get_cycles_per_ms() -> float:
    """The argument that makes `torch.npu._sleep` last one millisecond, measured."""
    cycles = 1_000_000
    marks = [torch_npu.npu.Event(enable_timing=True) for _ in range(8)]
    for mark in marks:
        torch_npu.npu._sleep(cycles)
        mark.record()
    marks[-1].synchronize()
    return cycles / statistics.median(start.elapsed_time(end) for start, end in itertools.pairwise(marks))
