"""The kernels of torch's optimisers with `fused=True`."""

from typing import Any

from torch import Tensor

from npusim.numerics.preconditions import has_values
from npusim.ops.aten.wrappers.declaration import Kernel, breaks, gives, wrapper
from npusim.ops.aten.wrappers.refusals import is_one_batch
from npusim.rules.rule import Rule

_SGD = "_fused_sgd_ _fused_sgd_.tensor_lr"

breaks(
    Rule(
        "fused_sgd.momentum",
        "`SGD(fused=True)` needs a momentum above 0",
        "Leave out fused=True.",
        wrapper("FusedSgdKernelOpApi.cpp"),
        proof="""
            weight = f32(4).requires_grad_()
            weight.grad = f32(4)
            torch.optim.SGD([weight], momentum=<<0|0.9>>, fused=True).step()
        """,
    ),
    _SGD,
    lambda momentum: momentum <= 0 and f"momentum must be positive, but got {momentum:g}",
)
breaks(
    Rule(
        "fused_sgd.layout",
        "`SGD(fused=True)` needs dense parameters, and gradients with the same strides",
        "Make the parameters and their gradients contiguous.",
        wrapper("FusedSgdKernelOpApi.cpp"),
        proof="""
            weight = f32(2, 2).requires_grad_()
            weight.grad = f32(2, 2)<<.t()|>>
            torch.optim.SGD([weight], momentum=0.9, fused=True).step()
        """,
    ),
    _SGD,
    lambda self, grads: (
        self
        and not is_one_batch(self, grads)
        and "Expected at::native::check_fast_path_restrictions({params, grads}) to be true, but got false."
    ),
)

SCALER_IGNORED = Rule(
    "fused_adamw.scaler",
    "`AdamW(fused=True)` ignores what `torch.amp.GradScaler` tells it: it neither unscales nor skips an overflow",
    "Leave out fused=True, or train in bfloat16 without a scaler.",
    wrapper("FusedAdamW"),
    severity="warning",
    proof="""
        weight = f32(4).requires_grad_()
        optimizer, scaler = torch.optim.AdamW([weight], fused=<<True|False>>), torch.amp.GradScaler("npu")
        scaler.scale(weight.sum()).backward()
        scaler.step(optimizer)
    """,
)


@gives(SCALER_IGNORED, "_fused_adamw_")
def _adamw(
    usual: Kernel, *lists: Any, grad_scale: Tensor | None = None, found_inf: Tensor | None = None, **settings: Any
) -> None:
    if found_inf is not None and has_values(found_inf) and found_inf.item():
        SCALER_IGNORED.broken("The gradients overflowed, but the fused AdamW applies them: it never reads found_inf.")
    elif grad_scale is not None:
        SCALER_IGNORED.broken("The fused AdamW applies the gradients still scaled: it never reads grad_scale.")
    usual(*lists, **settings)
