"""What test files written for Ascend import. PyTorch's own test library is slow to import, so it is not loaded here."""

import os

from torch_npu.testing._numpy_aliases import restore_numpy_aliases

__all__: list[str] = []

restore_numpy_aliases()

# PyTorch's device-generic tests read these, and then run on `npu` alone.
os.environ["PYTORCH_TESTING_DEVICE_FOR_CUSTOM"] = "privateuse1"
os.environ["PYTORCH_TESTING_DEVICE_EXCEPT_FOR"] = "cuda,cpu"
