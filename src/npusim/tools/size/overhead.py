"""What a card holds beside the program's tensors, as far as public sources give it. Each figure is the least."""

import os
from typing import Any

from npusim.target.chips import MIB

# The fixed part of a kernel's workspace, on a 910B3: flashserve/flash-linear-attention-npu#614.
WORKSPACE = 16 * MIB

# In MiB for each communicator: pytorch:torch_npu/csrc/core/npu/register/OptionsManager.cpp.
_GROUP_BUFFER, _PAIR_BUFFER = ("HCCL_BUFFSIZE", 200), ("P2P_HCCL_BUFFSIZE", 20)


def _setting(variable: str, default: int) -> int:
    text = os.environ.get(variable, "").strip()
    return int(text) if text.isdecimal() else default


class HcclBuffers:
    """HCCL makes a communicator at a group's first collective, and one for each pair of ranks that send and receive."""

    def __init__(self) -> None:
        self._sizes: dict[tuple[str, int | None], int] = {}

    def on_collective(self, name: str, arguments: dict[str, Any], *details: object, **more: object) -> None:
        options, peer = arguments["hccl"].options, arguments.get("dst", arguments.get("src"))
        if arguments["hccl"].size() > 1 and (options.group_id, peer) not in self._sizes:
            for_group = options.hccl_config.get("hccl_buffer_size", _setting(*_GROUP_BUFFER))
            self._sizes[options.group_id, peer] = MIB * (for_group if peer is None else _setting(*_PAIR_BUFFER))

    @property
    def total(self) -> int:
        return sum(list(self._sizes.values()))
