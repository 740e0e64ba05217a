"""The part of upstream's operator package that other projects import."""

from torch_npu.op_plugin import atb

__all__ = ["atb"]
