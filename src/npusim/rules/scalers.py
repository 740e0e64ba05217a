"""Where upstream's gradient scaler, which descends from an old release of torch's, refuses what torch's takes."""

import inspect
from typing import Any

from npusim.rules.rule import Rule
from npusim.target.errors import Code

_SOURCE = "pytorch:torch_npu/npu/amp/grad_scaler.py"

FUSED_OPTIMISER = Rule(
    "amp.fused_optimizer",
    "`torch.npu.amp.GradScaler` and `ShardedGradScaler` cannot step an optimiser of torch's with `fused=True`",
    "Leave out fused=True, or train in bfloat16 without a scaler.",
    _SOURCE,
    error=TypeError,
    code=(Code.TYPE, "PTA"),
    proof="""
        weight = f32(4).requires_grad_()
        optimizer, scaler = torch.optim.AdamW([weight], fused=<<True|False>>), torch.npu.amp.GradScaler()
        scaler.scale(weight.sum()).backward()
        scaler.step(optimizer)
    """,
)
HOST_LOSS = Rule(
    "amp.cpu_loss",
    "`torch.npu.amp.GradScaler` scales only tensors on the device",
    "Keep the loss on the device.",
    _SOURCE,
    error=ValueError,
    code=(Code.VALUE, "PTA"),
    proof="torch.npu.amp.GradScaler().scale(f32(1)<<.cpu()|>>)",
)
FOREIGN_STATE = Rule(
    "amp.state_dict",
    "`torch.npu.amp.GradScaler` cannot load the state of torch's scaler, as from a run on CUDA",
    'Add "dynamic": True to the state.',
    _SOURCE,
    error=KeyError,
    code=(Code.VALUE, "PTA"),
    proof='torch.npu.amp.GradScaler().load_state_dict(<<torch.amp.GradScaler("npu")|torch.npu.amp.GradScaler()>>'
    ".state_dict())",
)


def check_step(optimizer: Any) -> None:
    """Upstream passes the scaler to every optimiser that unscales by itself, which torch has ceased to do."""
    if getattr(optimizer, "_step_supports_amp_scaling", False):
        try:
            inspect.signature(optimizer.step).bind_partial(grad_scaler=None)
        except TypeError:
            name = getattr(optimizer.step, "__qualname__", "step")
            FUSED_OPTIMISER.broken(f"{name}() got an unexpected keyword argument 'grad_scaler'")
