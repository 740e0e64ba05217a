"""The `torch.backends` entry point. It imports no torch itself, because `import torch` is what calls it."""

import os
import sys
from importlib import import_module


def autoload() -> None:
    """Make `import torch` enough, as upstream does, but only on request: a device changes CPU-only programs too."""
    if os.environ.get("NPUSIM_AUTOLOAD") != "1":
        return
    # Whichever of our modules is importing torch cannot be imported again until it is done.
    loading = (name for name, module in list(sys.modules.items()) if _is_loading(module))
    if not any(name.partition(".")[0] in ("npusim", "torch_npu") for name in loading):
        import_module("torch_npu")


def _is_loading(module: object) -> bool:
    return getattr(getattr(module, "__dict__", {}).get("__spec__"), "_initializing", False)
