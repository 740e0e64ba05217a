"""The arguments of the inference operators, and the shapes and dtypes that follow from them."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from npusim.numerics.attention.layouts import PACKED, to_bnsd
from npusim.numerics.dtypes import HALVES
from npusim.numerics.preconditions import require_choice, require_rank
from npusim.numerics.quant.number_formats import BYTE_FORMATS, INT4, NumberFormat, named_type
from npusim.ops.attention import masks
from npusim.ops.attention.arguments import Spelt
from npusim.ops.attention.sequences import Pages
from npusim.ops.quant.chip_formats import find_format, number_format
from npusim.target.errors import require

_PLAIN_LAYOUTS = ("BSH", "BSND", "BNSD", "NSD", "TND", "NTD")
_MIXED_LAYOUTS = ("BNSD_BSND", "BSH_BNSD", "BSND_BNSD", "BSH_NBSD", "BSND_NBSD", "BNSD_NBSD", "NTD_TND", "TND_NTD")
_BLOCK_LAYOUTS = {3: "SH", 4: "NSD", 5: "NHSW"}


@dataclass
class InferenceArguments(Spelt):
    """The fields are spelt as in `npu_fused_infer_attention_score`."""

    query: Tensor
    value: Tensor
    key: Tensor = None  # type: ignore[assignment]  # the operators that only give shapes have none
    pse_shift: Tensor | None = None
    atten_mask: Tensor | None = None
    actual_seq_lengths: list[int] | None = None
    actual_seq_lengths_kv: list[int] | None = None
    dequant_scale1: Tensor | None = None
    quant_scale1: Tensor | None = None
    dequant_scale2: Tensor | None = None
    quant_scale2: Tensor | None = None
    quant_offset2: Tensor | None = None
    antiquant_scale: Tensor | None = None
    antiquant_offset: Tensor | None = None
    key_antiquant_scale: Tensor | None = None
    key_antiquant_offset: Tensor | None = None
    value_antiquant_scale: Tensor | None = None
    value_antiquant_offset: Tensor | None = None
    dequant_scale_query: Tensor | None = None
    block_table: Tensor | None = None
    query_padding_size: Tensor | None = None
    kv_padding_size: Tensor | None = None
    key_shared_prefix: Tensor | None = None
    value_shared_prefix: Tensor | None = None
    actual_shared_prefix_len: list[int] | None = None
    query_rope: Tensor | None = None
    key_rope: Tensor | None = None
    key_rope_antiquant_scale: Tensor | None = None
    learnable_sink: Tensor | None = None
    num_heads: int = 1
    num_key_value_heads: int = 0
    scale: float = 1.0
    pre_tokens: int = masks.ALL_TOKENS
    next_tokens: int = masks.ALL_TOKENS
    input_layout: str = "BSH"
    sparse_mode: int = masks.DEFAULT
    inner_precise: int = 0
    block_size: int = 0
    antiquant_mode: int = 0
    query_quant_mode: int = 0
    key_antiquant_mode: int = 0
    value_antiquant_mode: int = 0
    softmax_lse_flag: bool = False
    query_dtype: int | None = None
    key_dtype: int | None = None
    value_dtype: int | None = None
    dequant_scale_key_dtype: int | None = None
    dequant_scale_value_dtype: int | None = None
    out_dtype: int | None = None

    def __post_init__(self) -> None:
        require(self.num_heads > 0, f"{self.name('num_heads')} should be greater than 0, but is {self.num_heads}")
        require_choice("input_layout", self.input_layout, *_PLAIN_LAYOUTS, *_MIXED_LAYOUTS)
        require_choice("inner_precise", self.inner_precise, 0, 1, 2, 3)
        self.layout, _, out_layout = self.input_layout.partition("_")
        self.out_layout, self.key_heads = out_layout or self.layout, self.num_key_value_heads or self.num_heads
        self.packed, self.paged = self.layout in PACKED, self.block_table is not None
        self.q = to_bnsd(self.query, self.layout, self.num_heads, "query")
        self.kinds = {name: self._kind(name) for name in ("query", "key", "value") if getattr(self, name) is not None}
        self.query_kind = self.kinds["query"]
        self._stores: dict[str, Pages | Tensor] = {}

    def _kind(self, name: str) -> NumberFormat | None:
        dtype, code = getattr(self, name).dtype, getattr(self, f"{name}_dtype")
        kind = INT4 if dtype == torch.int32 else find_format(dtype if code is None else code)
        if code is not None and (dtype.itemsize == 2 if kind else named_type(code) != dtype):
            require(False, f"{name}_dtype is {kind or named_type(code)}, which a {name} of {dtype} cannot hold")
        return kind

    def store_of(self, name: str) -> Pages | Tensor:
        """The pages of a cache, or else a BNSD view."""
        if name not in self._stores:
            tensor, heads = getattr(self, name), self.key_heads
            if self.block_table is not None:
                require_rank(name, tensor, *_BLOCK_LAYOUTS)
                self._stores[name] = Pages(name, tensor, self.block_table, _BLOCK_LAYOUTS[tensor.dim()], heads)
            else:
                self._stores[name] = view = to_bnsd(tensor, self.layout, heads, name)
                require(view.shape[1] == heads, f"{name} has {view.shape[1]} heads, not num_key_value_heads, {heads}")
        return self._stores[name]

    def size_of(self, name: str) -> int:
        store, kind = self.store_of(name), self.kinds[name]
        return (store.size if isinstance(store, Pages) else store.shape[3]) * (kind.per_item if kind else 1)

    @cached_property
    def value_size(self) -> int:
        return self.size_of("value") or self.q.shape[3]

    @property
    def result_dtype(self) -> torch.dtype:
        if self.quant_scale2 is not None:
            return number_format(self.out_dtype, BYTE_FORMATS, "out_dtype").storage
        if self.out_dtype is not None:
            allowed, asked = HALVES if self.query_kind else (self.query.dtype,), named_type(self.out_dtype)
            require_choice("without an output scale, out_dtype", asked, *allowed)
            return allowed[allowed.index(asked)]
        if self.query_kind is None:
            return self.query.dtype
        return torch.float16 if self.query_rope is None else self.query_rope.dtype

    @property
    def decoding(self) -> bool:
        """Whether this goes to the incremental kernel, which heeds neither query lengths nor the sparse mode."""
        return self.q.shape[2] == 1 and not self.packed and self.query_rope is None
