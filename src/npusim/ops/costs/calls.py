"""Puts the cost of one call together. A kernel is taken to read each input once, and to write each output once."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from npusim.device.calls import Arguments, find_schema, tensors_in
from npusim.device.plans import plan_of
from npusim.hccl.backend import communicator_named
from npusim.hccl.traffic import Traffic, traffic_of
from npusim.ops.costs import attention, products
from npusim.ops.registry import OPERATORS

FORMULAS = products.FORMULAS | attention.FORMULAS

# The families whose operators may have matrix products inside.
_MULTIPLYING = {"attention", "bert", "convolution", "linear_attention", "matmul", "recurrent", "sparse"}
_MULTIPLYING_IN_ATEN = "_trilinear _native_multi_head_attention _transformer_encoder_layer_fwd _cdist_forward".split()  # noqa: SIM905
# These write their first argument without reading it.
_OVERWRITING = """copy_ fill_ zero_ normal_ uniform_ bernoulli_ random_ exponential_ _foreach_copy_
    _foreach_zero_""".split()  # noqa: SIM905
# These touch only some rows of their first argument, as every operator does of an argument that is named a cache.
_INDEXING = """embedding index index_select gather take index_put_ _index_put_impl_ index_add_ index_copy_ scatter_
    scatter_add_ scatter_reduce_ put_ npu_scatter_nd_update_ scatter_update_ npu_quant_scatter_
    npu_gather_sparse_index""".split()  # noqa: SIM905


def _routed(rows: Tensor, arguments: Arguments) -> int:
    return arguments["expert_ids"].numel() * rows.shape[-1] * rows.itemsize


# operator: (its collective, the bytes of the whole tensor that this works on)
_FUSED_TRAFFIC: dict[str, tuple[str, Callable[[Arguments, Sequence[Tensor]], int]]] = {
    "npu_mm_all_reduce_base": ("all_reduce", lambda _, outputs: outputs[0].nbytes),
    **dict.fromkeys(
        ("npu_all_gather_base_mm", "npu_all_gather_quant_mm"),
        ("all_gather", lambda given, _: given["input"].nbytes * given["world_size"]),
    ),
    **dict.fromkeys(
        ("npu_mm_reduce_scatter_base", "npu_quant_mm_reduce_scatter"),
        ("reduce_scatter", lambda given, outputs: outputs[0].nbytes * given["world_size"]),
    ),
    "npu_alltoallv_gmm": ("all_to_all", lambda given, _: given["gmm_x"].nbytes),
    "npu_gmm_alltoallv": ("all_to_all", lambda _, outputs: outputs[0].nbytes),
    **{
        f"npu_moe_distribute_{way}{form}": ("all_to_all", size)
        for form in ("", "_v2")
        for way, size in (
            ("dispatch", lambda given, outputs: _routed(outputs[0], given)),
            ("combine", lambda given, _: _routed(given["expand_x"], given)),
        )
    },
}


class Cost(NamedTuple):
    operations: int  # of matrix products
    dtype: torch.dtype | None  # that they are done in
    memory_bytes: int
    host_bytes: int  # copied to or from the host
    traffic: Traffic | None


def _bytes(tensor: Tensor) -> int:
    """On the card. A broadcast dimension is read once."""
    if tensor.is_cpu or tensor.layout != torch.strided:
        return 0
    if tensor.is_contiguous():
        return tensor.nbytes
    return tensor.itemsize * math.prod(size for size, stride in zip(tensor.shape, tensor.stride()) if stride)


class Costing:
    """What is the same for every call of one operator."""

    def __init__(self, name: str) -> None:
        packet, schema = name.partition(".")[0], find_schema(name)
        short, given = packet.partition("::")[2], [each for each in schema.arguments if "Tensor" in str(each.type)]
        declared = [each for each in given if each.alias_info and each.alias_info.is_write]
        self._written = [each.name for each in declared] + list(plan_of(name).hidden_writes)
        unread = {each.name for each in declared if each.is_out or each.name == "out"}
        unread |= {"self"} if short in _OVERWRITING else set()
        self._read = [each.name for each in given if each.name not in unread]
        self._partial = [
            each.name for at, each in enumerate(given) if "cache" in each.name or (not at and short in _INDEXING)
        ]
        self._new = [at for at, result in enumerate(schema.returns) if not result.alias_info]
        self._formula: products.Formula | None
        self._factor, self._formula = FORMULAS.get(packet, ("", None))
        self._partial_reads = attention.PARTIAL_READS.get(packet)
        self._traffic = _FUSED_TRAFFIC.get(short)
        self._is_copy = packet == "aten::copy_"
        self.is_view = not (self._written or self._new) or short.endswith(
            ("_get_max_workspace", "_get_workspace", "_infer_output")
        )
        multiplies = OPERATORS[name].family in _MULTIPLYING if name in OPERATORS else short in _MULTIPLYING_IN_ATEN
        self.may_lack_products = multiplies and not self._formula

    def _outputs(self, arguments: Arguments, results: Sequence[Any]) -> list[Tensor]:
        new = [tensor for at in self._new for tensor in tensors_in(results[at])]
        return new + [
            tensor for name in self._written if name not in self._partial for tensor in tensors_in(arguments[name])
        ]

    def cost(self, arguments: Arguments, results: Sequence[Any]) -> Cost:
        outputs = self._outputs(arguments, results)
        read = {name: sum(map(_bytes, tensors_in(arguments[name]))) for name in self._read}
        written = sum(map(_bytes, outputs))
        if self._partial_reads:
            read |= self._partial_reads(arguments)
        elif self._partial:  # as many bytes as come out of it, or go into it
            most = max([written, *(size for name, size in read.items() if name not in self._partial)])
            read |= {name: min(read.get(name, most), most) for name in self._partial}
        moved = written + sum(read.values())
        crosses = self._is_copy and arguments["self"].is_cpu != arguments["src"].is_cpu
        operations = self._formula(arguments, outputs) if self._formula else 0
        dtype = tensors_in(arguments[self._factor])[0].dtype if operations else None
        traffic = None
        if self._traffic:
            group = communicator_named(arguments.get("hcom") or arguments["group_ep"])
            traffic = traffic_of(self._traffic[0], group, self._traffic[1](arguments, outputs))
        return Cost(operations, dtype, moved, moved * crosses, traffic)


costing = functools.cache(Costing)
