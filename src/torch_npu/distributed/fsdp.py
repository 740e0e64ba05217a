"""PyTorch's FSDP2 needs no changes to run on the simulated device."""

from torch.distributed.fsdp import fully_shard

__all__ = ["fully_shard"]
