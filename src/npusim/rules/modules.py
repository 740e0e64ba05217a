"""Where upstream's `Module.npu` and `Module.to` differ from torch's."""

from npusim.rules.proof import Proof
from npusim.rules.rule import Rule
from npusim.target.chips import BEFORE_A2
from npusim.target.errors import Code

_SOURCE = "pytorch:torch_npu/utils/_module.py"

DEVICE_INDEX = Rule(
    "module.npu_device",
    "`Module.npu`, and so a redirected `Module.cuda`, takes only an index, and no string or `torch.device`",
    "Call module.to(device).",
    _SOURCE,
    error=TypeError,
    code=(Code.TYPE, "PTA"),
    proof='torch.nn.Linear(2, 2).<<npu|to>>("npu:0")',
)
ROUNDED_WEIGHT = Rule(
    "module.conv3d_weight",
    "with JIT compile, moving a `Conv3d` to the device rounds its weight to float16, and leaves it as float32",
    "Call torch.npu.set_compile_mode(jit_compile=False) first.",
    _SOURCE,
    BEFORE_A2,
    severity="warning",
    proof=Proof(
        """
            layer = torch.nn.Conv3d(2, 2, 2)
            weight = layer.weight.detach().clone()
            assert torch.equal(layer.npu().weight.cpu(), weight)
        """,
        chip="<<310P|910B>>",
    ),
)
