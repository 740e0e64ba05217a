"""The room that MoE dispatch needs in its communicator's buffer, by the formulas on upstream's page."""

import os

from npusim.hccl.backend import backend_named
from npusim.numerics.sizes import ceil_div, round_up
from npusim.ops.collective.deployment import Deployment
from npusim.ops.limits import page
from npusim.rules.proof import Proof
from npusim.rules.rule import Rule
from npusim.target import machine
from npusim.target.chips import A2_A3, MIB, Family

_DEFAULT_MIB = 200

_TOO_SMALL = Rule(
    "moe_distribute.buffer",
    "The communicator's buffer must hold all that MoE dispatch could send to a rank, twice",
    "Raise HCCL_BUFFSIZE, or send fewer tokens at a time.",
    page("npu_moe_distribute_dispatch_v2"),
    A2_A3,
    proof=Proof("sample(npu_moe_distribute_dispatch_v2)", ranks=2, env="HCCL_BUFFSIZE=<<4|5>>"),
)


def _needed(layout: Deployment, hidden: int) -> int:
    """In bytes, for the full mesh and tokens in half precision."""
    if machine.chip().family is Family.A2:
        return 2 * (layout.global_bs * min(layout.local_experts, layout.k) * 2 * hidden + 2 * MIB)
    sent = round_up(2 * hidden, 32) + 64
    slot = ceil_div(sent, 480) * 512 if layout.comm_alg == "fullmesh_v2" else round_up(sent, 512)
    returned = (layout.k + layout.shared) * layout.global_bs // layout.ep_world_size * round_up(2 * hidden, 512)
    return 2 * (layout.local_experts * layout.global_bs * slot + returned)


def check(layout: Deployment, hidden: int) -> None:
    is_layered = os.environ.get("HCCL_INTRA_PCIE_ENABLE") == "1" and os.environ.get("HCCL_INTRA_ROCE_ENABLE") == "0"
    if not _TOO_SMALL.active or layout.comm_alg == "hierarchy" or (is_layered and not layout.comm_alg):
        return
    setting = os.environ.get("HCCL_BUFFSIZE", "")
    given = int(setting) if setting.isdecimal() else _DEFAULT_MIB
    given = int(backend_named(layout.group_ep).options.hccl_config.get("hccl_buffer_size", given))
    needed = ceil_div(_needed(layout, hidden), MIB)
    _TOO_SMALL.require(
        needed <= given, f"HCCL_BUFFSIZE is too SMALL, NEEDED_HCCL_BUFFSIZE = {needed}MB, HCCL_BUFFSIZE = {given}MB"
    )
