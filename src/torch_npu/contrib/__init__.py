"""Ready-made functions and modules built on the custom operators."""

from torch_npu.contrib import function, module

# Upstream offers these in the two sub-packages only.
_NOT_HERE = {
    "dropout_with_byte_mask",
    "fuse_add_softmax_dropout",
    "DropoutWithByteMask",
    "NpuPreGenDropout",
    "QuantConv2d",
}
_names = {name: getattr(home, name) for home in (function, module) for name in home.__all__ if name not in _NOT_HERE}
globals().update(_names)
__all__ = sorted(_names)
