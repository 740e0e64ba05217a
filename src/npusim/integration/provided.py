"""Packages of an Ascend machine that npusim stands in for only on request. This imports no torch.

Once a module named `triton` exists, torch and other libraries take their Triton paths.
"""

import sys
from pathlib import Path

TRITON = "NPUSIM_TRITON"  # if it is 1 as Python starts, npusim-triton.pth does what `provide_triton` does

_TORCH_NPU = Path(__file__).parents[2] / "torch_npu"
TRITON_FOLDER = _TORCH_NPU / "_provided"
ACL_FOLDER = _TORCH_NPU / "_cann"


def provide_triton() -> None:
    folder = str(TRITON_FOLDER)
    loaded = getattr(sys.modules.get("triton"), "__file__", None)
    if loaded and not loaded.startswith(folder):
        raise ImportError(f"Another Triton is already imported ({loaded}). Set {TRITON}=1 before Python starts.")
    if folder not in sys.path:
        sys.path.insert(0, folder)
