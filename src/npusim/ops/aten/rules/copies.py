"""Rules about `copy_` and `contiguous`, which every cast, transfer and clone comes down to."""

from collections.abc import Iterator

import torch

from npusim.device.calls import Arguments
from npusim.device.plans import Check
from npusim.ops import cann
from npusim.ops.aten.rules.kernels import parse_dtypes
from npusim.ops.aten.rules.situations import CHANNELS_LAST
from npusim.rules.rule import Rule
from npusim.target.chips import Family

BFLOAT16_CAST = Rule(
    "bfloat16-cast",
    "a cast to or from bfloat16 on the device fails",
    "This chip has no bfloat16. Use float16 or float32, and cast on the CPU before moving the tensor.",
    "hiyouga/LlamaFactory#7522",
    (Family.GEN1, Family.P310),
    code=cann.CALL_FAILED,
    proof="f32(4).to(torch.<<bfloat16|float16>>)",
)
_CASTABLE = parse_dtypes("f16 f32 f64 ints uints bool complex")
_COPY_KERNEL = "aclnnInplaceCopy"


def _check_cast(arguments: Arguments) -> None:
    target, source = arguments["self"], arguments["src"]
    # A blocking transfer casts on the host.
    on_device = target.is_cpu == source.is_cpu or arguments["non_blocking"]
    if on_device and target.dtype != source.dtype and target.numel():
        BFLOAT16_CAST.broken(cann.wrong_dtype("aclnnCast", "self", torch.bfloat16, _CASTABLE))


def _check_copy_rank(arguments: Arguments) -> None:
    target, source = arguments["self"], arguments["src"]
    # A transfer between devices, or to or from the host, is a plain memory copy unless it must gather or scatter.
    strided = any(not tensor.is_cpu and not tensor.is_contiguous() for tensor in (target, source))
    if target.device == source.device or strided:
        cann.check_rank(_COPY_KERNEL, "self", target)


def _check_contiguous(arguments: Arguments) -> None:
    tensor, layout = arguments["self"], arguments["memory_format"]
    if tensor.is_contiguous(memory_format=layout):
        return
    if layout == torch.contiguous_format:
        cann.check_rank(_COPY_KERNEL, "self", tensor)
    elif tensor.dim() == (4 if layout == torch.channels_last else 5):
        CHANNELS_LAST.broken("NPU contiguous operator only supported contiguous memory format.")


def checks(name: str) -> Iterator[Check]:
    if name == "aten::contiguous":
        yield Check(_check_contiguous, above_rank=cann.MAX_RANK, channels_last=True)
    if name == "aten::copy_":
        yield Check(_check_copy_rank, above_rank=cann.MAX_RANK)
        if BFLOAT16_CAST.active:
            yield Check(_check_cast, dtypes=(torch.bfloat16,))
