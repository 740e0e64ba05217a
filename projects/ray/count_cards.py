"""What a Ray node asks about its cards. No cluster starts, because that would probe addresses outside the machine."""

from ray._private.accelerators.npu import NPUAcceleratorManager as Manager

count, kind = Manager.get_current_node_num_accelerators(), Manager.get_current_node_accelerator_type()
assert count == 4, count

Manager.set_current_process_visible_accelerator_ids(["1", "3"])  # as Ray does in a worker, before its task

import torch  # noqa: E402

assert torch.npu.device_count() == 2 and torch.npu.get_device_name() == kind
assert torch.ones(2, device="npu:1").sum().item() == 2
print(f"Ray counts {count} cards of type {kind}, and a worker sees the two that it is given")
