"""Shows `npusim check` a collective as the chip runs it: on HCCL's own stream, until someone waits for it."""

from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from npusim.hccl.work import Work

watch: Any = None  # the `StreamWatch`, once the check has started


def observe(name: str, arguments: dict[str, Any], work: Work, *, sees_wait: bool) -> None:
    """Where the caller's `wait` cannot be seen, it is taken to follow at once."""
    if name == "barrier":
        watch.on_stream_action("synchronize_device", torch.accelerator.current_device_index(), 0, 0)
        return
    given = [leaf for leaf in tree_leaves(arguments) if isinstance(leaf, torch.Tensor) and not leaf.is_cpu]
    if not given:
        return
    is_root = arguments.get("root_rank") == arguments["hccl"].rank()
    only_reads = name == "send" or name == ("broadcast_" if is_root else "reduce_")
    writes = [] if only_reads else given if name == "recv_" else work.result()
    work.wait_watchers.append(wait := watch.on_collective(f"c10d::{name}", given, writes))
    if not sees_wait:
        wait()
