"""`scaled_dot_product_attention` on DTensors. Here it runs the CPU's fused kernel, for which DTensor has no rule."""

from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Shard

from npusim.device.calls import Arguments
from npusim.integration.dtensor.dispatch import run
from npusim.integration.dtensor.split import Gradient, Layout
from npusim.target.errors import require

aten = torch.ops.aten

_SEQUENCE = 2
_INPUTS = dict.fromkeys(("query", "key", "value", "attn_mask", "grad_out", "out"), "BN..") | {"logsumexp": "BN."}
_OUTPUTS: dict[Any, list[Any]] = {
    aten._scaled_dot_product_flash_attention_for_cpu.default: ["BN..", "BN."],
    aten._scaled_dot_product_flash_attention_for_cpu_backward.default: [*map(Gradient, ("query", "key", "value"))],
}


def _over_the_whole_context(operator: Any, arguments: Arguments) -> tuple[DTensor, ...]:
    """Under `context_parallel`, each rank holds some positions, shuffled to balance the load."""
    from torch.distributed.tensor.experimental._attention import context_parallel_unshard

    require(arguments.get("attn_mask") is None, "context_parallel takes no attn_mask: use is_causal")
    mesh, query = arguments["query"].device_mesh, arguments["query"].to_local()

    def whole(local: Tensor, dim: int = _SEQUENCE) -> Tensor:
        return context_parallel_unshard(mesh, [local], [dim])[0]

    slots = torch.arange(query.shape[_SEQUENCE], device=query.device) + mesh.get_local_rank() * query.shape[_SEQUENCE]
    positions = whole(slots[None], 1)[0].cpu().argsort().to(query.device)[slots]
    tensors = {name: whole(value.to_local()) for name, value in arguments.items() if isinstance(value, DTensor)}
    results = (result.index_select(_SEQUENCE, positions) for result in operator(**arguments | tensors))
    return tuple(DTensor.from_local(result, mesh, [Shard(_SEQUENCE)]) for result in results)


@torch.no_grad()
def _attend(operator: Any, args: tuple[Any, ...], kwargs: Arguments) -> Any:
    arguments = dict(zip((argument.name for argument in operator._schema.arguments), args)) | kwargs
    is_context_parallel = aten._scaled_dot_product_flash_attention.default in DTensor._op_dispatcher._custom_op_handlers
    if is_context_parallel and arguments["query"].placements == (Shard(_SEQUENCE),):
        return _over_the_whole_context(operator, arguments)
    layout = Layout(_INPUTS, _OUTPUTS[operator], even="N", plain=True)
    return run("scaled_dot_product_attention", lambda local: operator(**local), layout, arguments)


HANDLERS = dict.fromkeys(_OUTPUTS, _attend)
