"""Where experts live among the ranks, and the limits that dispatch and combine share."""

from dataclasses import dataclass

import torch
from torch import Tensor

from npusim.device.dry_runs import is_outlining
from npusim.hccl.communicator import Communicator
from npusim.numerics.preconditions import (
    has_values,
    require_choice,
    require_range,
    require_within,
)
from npusim.numerics.shapes import require_shapes
from npusim.numerics.sizes import ceil_div
from npusim.ops.collective.groups import find_group
from npusim.ops.limits import page, warn_unread
from npusim.rules.proof import Proof
from npusim.rules.rule import Rule
from npusim.target.chips import Family
from npusim.target.errors import require

_PAGE = page("npu_moe_distribute_dispatch_v2")
_ON_A2, _AFTER_A2 = (Family.A2,), (Family.A3, Family.A5)
_SPLIT = "Split the batch, or use all_to_all_single."

_HIDDEN_A2 = Rule(
    "moe_distribute.hidden_size_910b",
    "On the 910B, MoE dispatch and combine need a hidden size that is a multiple of 32, up to 10240",
    "Pad the hidden size.",
    _PAGE,
    _ON_A2,
    proof=Proof("sample(npu_moe_distribute_dispatch_v2, x=f16(2, <<48|64>>), scales=None)", ranks=2),
)
_HIDDEN = Rule(
    "moe_distribute.hidden_size",
    "On the 910_93 and the 950, MoE dispatch and combine need a hidden size from 1024 to 8192",
    "Pad the hidden size, or use all_to_all_single.",
    _PAGE,
    _AFTER_A2,
    proof=Proof("sample(npu_moe_distribute_dispatch_v2[1], x=f16(2, <<512|1024>>))", ranks=2),
)
_TOKENS = Rule(
    "moe_distribute.tokens",
    "MoE dispatch and combine take 1 to 512 tokens a rank",
    _SPLIT,
    _PAGE,
    proof=Proof(
        """
            x, experts = f16(<<513|512>>, 1024), i32([[0, 2]] * <<513|512>>)
            torch_npu.npu_moe_distribute_dispatch_v2(x, experts, hcom, 2, rank, 4)
        """,
        chip="950",
        ranks=2,
    ),
)
_FULLMESH_TOKENS = Rule(
    "moe_distribute.fullmesh_tokens",
    "On the 910B, MoE dispatch and combine take at most 256 tokens a rank with `comm_alg='fullmesh'`",
    _SPLIT,
    _PAGE,
    _ON_A2,
    proof=Proof(
        """
            x, experts = f16(<<257|256>>, 32), i32([[0, 2]] * <<257|256>>)
            torch_npu.npu_moe_distribute_dispatch_v2(x, experts, hcom, 2, rank, 4, comm_alg="fullmesh")
        """,
        ranks=2,
    ),
)
_EXPERTS = Rule(
    "moe_distribute.experts",
    "MoE dispatch and combine take at most 1024 experts, and 16 for each token",
    "Use all_to_all_single.",
    _PAGE,
    proof=Proof(
        """
            experts = i32([list(range(<<17|16>>))])
            torch_npu.npu_moe_distribute_dispatch_v2(f16(1, 1024), experts, hcom, 2, rank, 32)
        """,
        chip="950",
        ranks=2,
    ),
)
_KINDS_A2 = Rule(
    "moe_distribute.expert_kinds",
    "On the 910B, MoE dispatch and combine have no shared-expert ranks, constant experts or tensor-parallel group",
    "Compute those experts outside the operators.",
    _PAGE,
    _ON_A2,
    proof=Proof(
        """
            x, experts = f16(1, 1024), i32([[0, 2]])
            torch_npu.npu_moe_distribute_dispatch_v2(x, experts, hcom, 2, rank, 4, shared_expert_rank_num=1)
        """,
        chip="<<910B|910_93>>",
        ranks=2,
    ),
)
_DTYPES = Rule(
    "moe_distribute.index_dtype",
    "MoE dispatch and combine take `expert_ids` only in int32, and `x_active_mask` only in bool",
    "Cast the argument.",
    _PAGE,
    proof=Proof("sample(npu_moe_distribute_dispatch_v2, expert_ids=<<i64|i32>>([[0, 2], [3, 1]]))", ranks=2),
)
_MASK_ORDER = Rule(
    "moe_distribute.mask_order",
    "In a one-dimensional `x_active_mask`, every True must come before the first False",
    "Move the active tokens to the front, or give a mask of shape [tokens, k].",
    _PAGE,
    reads_values=True,
    proof=Proof(
        "sample(npu_moe_distribute_dispatch_v2[1], x_active_mask=bools(<<[False, True]|[True, False]>>))",
        chip="950",
        ranks=2,
    ),
)


@dataclass
class Deployment:
    """The fields are the operators' arguments.

    The first ranks hold the shared experts, and the rest hold equal runs of the routed ones. Each rank has `places`
    places for experts, of which a shared-expert rank uses one; `rank * places + place` numbers a destination.
    """

    expert_ids: Tensor
    group_ep: str
    ep_world_size: int
    ep_rank_id: int
    moe_expert_num: int
    shared_expert_num: int
    shared_expert_rank_num: int
    global_bs: int
    group_tp: str = ""
    tp_world_size: int = 0
    tp_rank_id: int = 0
    x_active_mask: Tensor | None = None
    elastic_info: Tensor | None = None
    comm_alg: str = ""
    zero_expert_num: int = 0
    copy_expert_num: int = 0
    const_expert_num: int = 0

    def __post_init__(self) -> None:
        require_shapes("expert_ids[T,K] x_active_mask[T]|[T,K]", **vars(self))
        ranks, shared_ranks, shared = self.ep_world_size, self.shared_expert_rank_num, self.shared_expert_num
        for name, value in (("ep_rank_id", self.ep_rank_id), ("shared_expert_rank_num", shared_ranks)):
            require(0 <= value < ranks, f"{name} should be in [0, ep_world_size = {ranks}), but is {value}")
        require(
            (shared > 0 and shared_ranks % shared == 0) if shared_ranks else shared in (0, 1),
            f"shared_expert_num must divide shared_expert_rank_num, or be 0 or 1 when that is 0, "
            f"but they are {shared} and {shared_ranks}",
        )
        require(
            self.moe_expert_num > 0 and self.moe_expert_num % (ranks - shared_ranks) == 0,
            f"moe_expert_num must be a multiple of the {ranks - shared_ranks} ranks that hold routed experts, "
            f"but is {self.moe_expert_num}",
        )
        extra = {name: vars(self)[name] for name in ("zero_expert_num", "copy_expert_num", "const_expert_num")}
        for name, value in extra.items():
            require_range(name, value, 0, 2**31 - 1)
        require_choice("tp_world_size", self.tp_world_size, 0, 1, 2)
        require_choice("comm_alg", self.comm_alg, "", "fullmesh", "fullmesh_v1", "fullmesh_v2", "hierarchy")

        self.tokens, self.k = self.expert_ids.shape
        self.all_experts = self.moe_expert_num + sum(extra.values())
        self.places = self.moe_expert_num // (ranks - shared_ranks)
        self.shared = shared if shared_ranks else 0
        self.is_shared_rank = self.ep_rank_id < shared_ranks
        self.local_experts = 1 if self.is_shared_rank else self.places
        self.paired = self.tp_world_size == 2
        require(self.places == 1 or not self.paired, f"tp_world_size=2 needs one expert a rank, not {self.places}")
        if not self.tp_world_size:
            warn_unread("with tp_world_size=0", group_tp=bool(self.group_tp), tp_rank_id=bool(self.tp_rank_id))
        self.global_bs = self.global_bs or self.tokens * ranks
        fits = self.global_bs % ranks == 0 and self.global_bs >= self.tokens * ranks
        require(
            fits, f"global_bs must be 0, or {ranks} times a batch of {self.tokens} or more, but is {self.global_bs}"
        )

    @property
    def capacity(self) -> int:
        """The most rows that can reach this rank from its expert-parallel group."""
        if self.is_shared_rank:
            senders = ceil_div(self.ep_world_size, self.shared_expert_rank_num // self.shared)
            return self.global_bs // self.ep_world_size * senders
        return self.global_bs * min(self.places, self.k)

    def check_limits(self, hidden: int, name: str = "x") -> None:
        if not (has_values(self.expert_ids) or is_outlining()):  # comparing would fix a symbolic size
            return
        dtypes = self.expert_ids.dtype, torch.bool if self.x_active_mask is None else self.x_active_mask.dtype
        _DTYPES.check(dtypes == (torch.int32, torch.bool), dtypes)
        _HIDDEN_A2.require(hidden % 32 == 0 and 0 < hidden <= 10240, f"{name}'s hidden size {hidden} is not supported")
        _HIDDEN.require(1024 <= hidden <= 8192, f"the hidden size of {name} should be in [1024, 8192], but is {hidden}")
        _TOKENS.check(0 < self.tokens <= 512, f"{self.tokens} in expert_ids")
        _FULLMESH_TOKENS.check(self.comm_alg != "fullmesh" or self.tokens <= 256, self.tokens)
        fits = 0 < self.k <= 16 and self.moe_expert_num <= 1024
        _EXPERTS.check(fits, f"moe_expert_num={self.moe_expert_num}, and {self.k} in expert_ids")
        if self.shared or self.const_expert_num or self.paired:
            _KINDS_A2.broken("shared_expert_rank_num, const_expert_num and tp_world_size are not supported")
        self.groups()

    def groups(self) -> tuple[Communicator, Communicator | None]:
        """The expert-parallel group, and the tensor-parallel pair if there is one."""
        if self.elastic_info is not None and has_values(self.elastic_info) and self.elastic_info.any():
            raise NotImplementedError("npusim does not simulate a group that has lost ranks; elastic_info must be 0.")
        experts = find_group(self.group_ep, self.ep_world_size, self.expert_ids, None, self.ep_rank_id, "ep_")
        pair = find_group(self.group_tp, 2, self.expert_ids, None, self.tp_rank_id, "tp_") if self.paired else None
        return experts, pair

    def label(self, step: str) -> str:
        """What every rank must agree on."""
        shared = f"{self.shared} shared on {self.shared_expert_rank_num} ranks"
        return f"MoE {step}({self.moe_expert_num} experts, {shared}, k={self.k}, global_bs={self.global_bs})"

    def active_choices(self) -> Tensor:
        if self.x_active_mask is None:
            return torch.ones_like(self.expert_ids, dtype=torch.bool)
        mask = self.x_active_mask.bool()
        if mask.dim() == 1:
            _MASK_ORDER.require(not (mask[1:] & ~mask[:-1]).any(), "x_active_mask has a True after a False")
            mask = mask[:, None]
        return mask.expand_as(self.expert_ids)

    def destinations(self) -> Tensor:
        """`[tokens, k + shared experts]`: where each copy of a token goes, or -1 if it stays behind."""
        active, ids = self.active_choices(), self.expert_ids.long()
        require_within("expert_ids", ids[active], 0, self.all_experts)
        routed = (ids + self.shared_expert_rank_num * self.places).masked_fill(ids >= self.moe_expert_num, -1)
        copies = self.shared_expert_rank_num // max(self.shared, 1)  # ranks that hold each shared expert
        hosts = torch.arange(self.shared) * copies + self.ep_rank_id % max(copies, 1)
        shared = torch.where(active.any(1, keepdim=True), hosts * self.places, -1)
        return torch.cat((routed.masked_fill(~active, -1), shared), 1)


def transposed_runs(counts: Tensor) -> Tensor:
    """For rows in runs of `counts[i, j]`, ordered by i and then j: the order that sorts them by j and then i."""
    outer, inner = counts.shape
    return torch.arange(inner).repeat(outer).repeat_interleave(counts.flatten()).argsort(stable=True)
