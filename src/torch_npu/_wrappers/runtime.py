"""The names at the top of `torch_npu` that are no operators."""

import torch
from torch import Tensor

from npusim.device.streams import stream_action
from npusim.target.errors import suffix

__all__ = ["erase_stream", "matmul_checksum", "unsupported_dtype"]

unsupported_dtype = [torch.quint8, torch.quint4x2, torch.quint2x4, torch.qint32, torch.qint8]


def _require_npu(*tensors: object) -> None:
    if not all(isinstance(tensor, Tensor) and tensor.device.type == "npu" for tensor in tensors):
        raise TypeError("tensor should be torch.Tensor, and device type should be npu" + suffix())


def erase_stream(tensor: Tensor, stream: torch.Stream) -> None:
    """Undo `tensor.record_stream(stream)`."""
    _require_npu(tensor)
    if not isinstance(stream, torch.Stream):
        raise TypeError(f"stream should be torch_npu.npu.Stream, but got {type(stream)}" + suffix())
    stream_action("erase_stream", stream.device_index, stream.stream_id, tensor.untyped_storage().data_ptr())


def matmul_checksum(a: Tensor, b: Tensor, c: Tensor) -> Tensor:
    """Whether the row sums of `c` stray too far from those of `a @ b`. If they do, `c` is computed again."""
    _require_npu(a, b, c)
    expected = (a.float() @ b.float().sum(-1, keepdim=True)).squeeze(-1)
    peak, typical, columns = c.abs().amax(-1), c.abs().mean(-1), b.shape[-1]
    bound = (peak * columns**0.5 if (peak / typical).min() > 5 else typical * columns).float() * 5 / 256
    strays = ((c.float().sum(-1) - expected).abs() > bound + 5e-20).any()
    return (torch.matmul(a, b, out=c).abs().mean(-1) != typical).any() if strays else strays
