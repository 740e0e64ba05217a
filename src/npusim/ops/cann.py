"""How CANN's kernels word a refusal, and the limit on rank that most of them share."""

from collections.abc import Iterable

import torch

from npusim.numerics.dtypes import cann_name
from npusim.rules.rule import Rule
from npusim.target.errors import BAD_PARAMETER, CALL_FAILED, kernel_failure

MAX_RANK = 8

RANK_LIMIT = Rule(
    "rank-limit",
    f"copies on the device, and most kernels, refuse a tensor with more than {MAX_RANK} dimensions",
    "Merge neighbouring dimensions that move together, or do the step in two parts.",
    "sgl-project/sglang#14159",
    code=CALL_FAILED,
    proof="f32(2, 2).view([2, 2] + [1] * <<7|6>>).transpose(0, 1).contiguous()",
)


def refusal(kernel: str, detail: str) -> str:
    return kernel_failure(kernel, detail, BAD_PARAMETER)


def wrong_dtype(kernel: str, argument: str, found: torch.dtype, accepted: Iterable[torch.dtype]) -> str:
    listed = "".join(f"{cann_name(dtype)}," for dtype in accepted)
    return refusal(
        kernel, f"Tensor {argument} not implemented for {cann_name(found)}, should be in dtype support list [{listed}]."
    )


def check_rank(kernel: str, argument: str, tensor: torch.Tensor) -> None:
    if tensor.dim() > MAX_RANK and tensor.numel():
        detail = f"The {argument} tensor cannot be larger than {MAX_RANK} dimensions, but has {tensor.dim()}."
        RANK_LIMIT.broken(refusal(kernel, detail), kernel)
