"""Load balancing: from logical experts to their replicas."""

import torch
from torch import Tensor

from npusim.numerics.dtypes import FLOATS, INDICES
from npusim.numerics.preconditions import (
    require_absent,
    require_choice,
    require_range,
    require_within,
)
from npusim.ops.limits import warn_unread
from npusim.ops.registry import operator
from npusim.target.errors import require


@operator(
    """npu::npu_moe_update_expert(Tensor expert_ids, Tensor eplb_table, *, Tensor? expert_scales=None,
    Tensor? pruning_threshold=None, Tensor? active_mask=None, int local_rank_id=-1, int world_size=-1,
    int balance_mode=0) -> (Tensor, Tensor)""",
    shapes="expert_ids[T,K] eplb_table[_+,_+] expert_scales[T,K] pruning_threshold[]|[1|K]|[1,1|K] active_mask[T]",
    dtypes={
        "expert_ids": INDICES,
        "eplb_table": (torch.int32,),
        "expert_scales": FLOATS,
        "pruning_threshold": (torch.float32,),
        "active_mask": (torch.bool,),
    },
    limits="Without `expert_scales` the mask is all False; the chip leaves it unwritten.",
)
def npu_moe_update_expert(
    expert_ids: Tensor,
    eplb_table: Tensor,
    expert_scales: Tensor | None,
    pruning_threshold: Tensor | None,
    active_mask: Tensor | None,
    local_rank_id: int,
    world_size: int,
    balance_mode: int,
) -> tuple[Tensor, Tensor]:
    """Picks a replica of each expert by rank or by token, and masks the choices whose share of weight is small."""
    require_choice("balance_mode", balance_mode, 0, 1)
    require(eplb_table.shape[1] > 1, "eplb_table needs a count and a replica in each row, but has one column")
    require_within("expert_ids", expert_ids, 0, eplb_table.shape[0])
    require_within("the first column of eplb_table", eplb_table[:, 0], 1, eplb_table.shape[1])
    replicas = eplb_table[expert_ids, 0].long()
    if balance_mode == 0:
        require_range("world_size", world_size, 1)
        require_range("local_rank_id", local_rank_id, 0, world_size - 1)
        turns = local_rank_id // ((world_size + replicas - 1) // replicas)
    else:
        warn_unread("with balance_mode=1", local_rank_id=local_rank_id != -1, world_size=world_size != -1)
        turns = torch.arange(expert_ids.shape[0], device=expert_ids.device)[:, None] % replicas
    balanced = eplb_table[expert_ids, turns + 1].to(expert_ids.dtype)

    if expert_scales is None or pruning_threshold is None:
        pruning = {"expert_scales": expert_scales, "pruning_threshold": pruning_threshold, "active_mask": active_mask}
        require_absent("unless expert_scales and pruning_threshold are both given", **pruning)
        return balanced, torch.zeros_like(balanced, dtype=torch.bool)
    weights = expert_scales.float()
    kept = weights >= weights.sum(1, keepdim=True) * pruning_threshold
    return balanced, kept if active_mask is None else kept & active_mask[:, None]
