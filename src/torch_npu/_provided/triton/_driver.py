"""`triton.runtime.driver.active`, and `triton.testing`'s timer."""

import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from npusim.target import machine
from npusim.target.chips import DEFAULT_CHIP
from npusim.triton.extensions import SUB_CORES
from torch_npu import npu


@dataclass(frozen=True)
class GPUTarget:
    backend: str
    arch: int | str
    warp_size: int


class Utils:
    def get_aicore_num(self) -> int:
        """A chip with no public figure borrows the default chip's."""
        return machine.chip().cube_cores or DEFAULT_CHIP.cube_cores or 0

    def get_aivector_core_num(self) -> int:
        return SUB_CORES * self.get_aicore_num()

    def get_arch(self) -> str:
        return machine.chip().name

    def get_device_properties(self, device: Any) -> dict[str, int]:
        return {
            "max_shared_mem": 1,
            "num_aicore": self.get_aicore_num(),
            "num_vectorcore": self.get_aivector_core_num(),
        }


class Driver:
    utils = Utils()
    is_active = staticmethod(npu.is_available)
    get_current_device = staticmethod(npu.current_device)
    set_current_device = staticmethod(npu.set_device)

    def get_current_target(self) -> GPUTarget:
        return GPUTarget("npu", self.utils.get_arch(), 0)

    def get_active_torch_device(self) -> torch.device:
        return torch.device("npu", npu.current_device())

    def get_current_stream(self, device: int | None = None) -> int:
        return npu.current_stream(device).npu_stream

    def get_device_interface(self) -> Any:
        return npu


@dataclass(frozen=True)
class Backend:
    compiler: Any
    driver: type[Driver]


def do_bench(
    fn: Callable[[], object],
    warmup: float = 25,
    rep: float = 100,
    grad_to_none: Sequence[torch.Tensor] | None = None,
    quantiles: Sequence[float] | None = None,
    return_mode: str = "mean",
) -> Any:
    """Milliseconds on the host, which say nothing about the chip."""

    def times(budget: float) -> list[float]:
        found: list[float] = []
        while not found or sum(found) < budget:
            for tensor in grad_to_none or ():
                tensor.grad = None
            start = time.perf_counter()
            fn()
            found.append(1000 * (time.perf_counter() - start))
        return found

    times(warmup)
    found = times(rep)
    if quantiles is not None:
        picked = torch.tensor(found).quantile(torch.tensor(quantiles)).tolist()
        return picked[0] if len(picked) == 1 else picked
    summaries: dict[str, Any] = {
        "min": min,
        "max": max,
        "mean": statistics.mean,
        "median": statistics.median,
        "all": list,
    }
    return summaries[return_mode](found)
