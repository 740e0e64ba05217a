"""Latent attention and its sparse form, as in DeepSeek-V3 and V3.2."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from npusim.integration.adapters import adapter
from npusim.integration.projects.vllm_ascend.variants import as_torch_npu
from npusim.numerics.preconditions import require_choice
from npusim.ops.bodies import naming
from npusim.ops.matmul.experts import float_product


@adapter(
    """_C_ascend::batch_matmul_transpose(Tensor tensor_a, Tensor tensor_b, Tensor tensor_c, str? format_mode=None,
    str? quant_mode=None) -> ()""",
    shapes="tensor_a[T,N,K] tensor_b[N,K,V] tensor_c[T,N,V]",
    writes=("tensor_c",),
)
def batch_matmul_transpose(tensor_a: Tensor, tensor_b: Tensor, tensor_c: Tensor, format_mode: str | None) -> None:
    """Writes the product of each token's heads with those heads' matrices into `tensor_c`."""
    require_choice("format_mode", format_mode, None, "ND")
    tensor_c.copy_(float_product(tensor_a.transpose(0, 1), tensor_b).transpose(0, 1))


def _variant(schema: str, name: str, finish: Callable[[Any], Any] = lambda result: result, omit: str = "") -> None:
    """Declare an operator whose arguments are those of `torch_npu`'s `name`, but for their order and defaults."""

    def body(**arguments: Any) -> Any:
        return finish(as_torch_npu(name, **arguments))

    body.__doc__ = f"As `torch_npu.{name}`."
    names = (argument.name for argument in torch._C.parse_schema(" ".join(schema.split())).arguments)
    adapter(schema)(naming((each for each in names if each != omit), body))


_WINDOW = "int sparse_mode=3, int pre_tokens=9223372036854775807, int next_tokens=9223372036854775807"
_INDEXED = """Tensor? actual_seq_lengths_query=None, Tensor? actual_seq_lengths_key=None, Tensor? block_table=None"""
_PAGED = """Tensor? block_table=None, Tensor? actual_seq_lengths_query=None, Tensor? actual_seq_lengths_kv=None"""
_LAYOUTS = "int sparse_block_size=1, str layout_query='BSND', str layout_kv='BSND'"
_ATTENDED = "Tensor query, Tensor key, Tensor value, Tensor sparse_indices, float scale_value"
_STATISTICS = "bool return_softmax_lse=False) -> (Tensor attention_out, Tensor softmax_max, Tensor softmax_sum)"

_variant(
    f"""_C_ascend::npu_lightning_indexer(Tensor query, Tensor key, Tensor weights, *, {_INDEXED},
    str layout_query='BSND', str layout_key='BSND', int sparse_count=2048, {_WINDOW}, bool return_value=False)
    -> (Tensor sparse_indices, Tensor sparse_values)""",
    "npu_lightning_indexer",
)
_variant(
    f"""_C_ascend::npu_lightning_indexer_quant(Tensor query, Tensor key, Tensor weights, Tensor query_dequant_scale,
    Tensor key_dequant_scale, *, {_INDEXED}, int query_quant_mode=0, int key_quant_mode=0, str layout_query='BSND',
    str layout_key='BSND', int sparse_count=2048, int sparse_mode=3) -> Tensor""",
    "npu_quant_lightning_indexer",
)
_variant(
    f"""_C_ascend::npu_sparse_flash_attention({_ATTENDED}, *, {_PAGED}, Tensor? query_rope=None, Tensor? key_rope=None,
    {_LAYOUTS}, {_WINDOW}, int attention_mode=2, {_STATISTICS}""",
    "npu_sparse_flash_attention",
)
_variant(
    f"""_C_ascend::npu_kv_quant_sparse_flash_attention({_ATTENDED}, *, int key_quant_mode=1, int value_quant_mode=1,
    Tensor? key_dequant_scale=None, Tensor? value_dequant_scale=None, {_PAGED}, {_LAYOUTS}, {_WINDOW},
    int attention_mode=2, int quant_scale_repo_mode=1, int tile_size=128, int rope_head_dim=64, {_STATISTICS}""",
    "npu_kv_quant_sparse_flash_attention",
    lambda out: (out, *(out.new_empty(0, dtype=torch.float32) for _ in range(2))),
    omit="return_softmax_lse",
)
