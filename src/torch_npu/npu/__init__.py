"""`torch.npu`."""

import importlib
import importlib.util
from typing import Any

from npusim.device import runtime as _runtime
from torch_npu.npu import amp, memory, npu_config, random, streams, utils
from torch_npu.npu._backends import *
from torch_npu.npu._core_limits import *
from torch_npu.npu._device import (
    _exchange_device,
    _get_device_index,
    _is_in_bad_fork,
    _lazy_call,
    _NPUDeviceProperties,
    can_device_access_peer,
    current_device,
    device,
    device_count,
    device_of,
    get_device_capability,
    get_device_name,
    get_device_properties,
    get_soc_version,
    init,
    is_available,
    is_bf16_supported,
    is_initialized,
    set_device,
    synchronize,
)
from torch_npu.npu._graph_handlers import NpuGraphOpHandler, register_npu_graph_handler
from torch_npu.npu._graph_tasks import _launch_host_func, _subscribe_report, _unsubscribe_report
from torch_npu.npu._legacy_types import *
from torch_npu.npu._recovery import restart_device, stop_device
from torch_npu.npu.autocast_utils import *
from torch_npu.npu.deterministic import *
from torch_npu.npu.graphs import *
from torch_npu.npu.memory import *
from torch_npu.npu.mstx import mstx
from torch_npu.npu.npu_config import *
from torch_npu.npu.npu_config import CubeMathType, config, conv, matmul
from torch_npu.npu.random import *
from torch_npu.npu.random import _get_generator, _get_rng_state_offset, _set_rng_state_offset
from torch_npu.npu.streams import *
from torch_npu.npu.streams import (
    StreamContext,
    current_stream,
    default_stream,
    get_sync_debug_mode,
    set_stream,
    set_sync_debug_mode,
    stream,
)
from torch_npu.npu.utils import clear_npu_overflow_flag, get_npu_overflow_flag, ipc_collect, set_op_timeout_ms

_lazy_init = init
_maybe_exchange_device = _exchange_device
_utils = utils


def __getattr__(name: str) -> Any:
    if name == "_initialized":  # activation checkpointing keeps the generator's state only if this is true
        return _runtime.started
    if name == "default_generators":
        return random._default_generators()
    if name.isidentifier() and not name.startswith("__") and importlib.util.find_spec(f"{__name__}.{name}"):
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
