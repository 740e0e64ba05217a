"""Upstream loads ATB's library on first use, and vLLM asks for that ahead of time."""


def _register_atb_extensions() -> None:
    """Make `torch.ops.atb` ready. Here `import torch_npu` has done so already."""
