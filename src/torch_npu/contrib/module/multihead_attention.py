"""fairseq's attention module on `npu_multi_head_attention`."""

from typing import Any

import torch
from torch import Tensor, nn

from npusim.rules.notices import warn_once
from torch_npu.contrib._checks import expect
from torch_npu.contrib.function import matmul_transpose
from torch_npu.contrib.module.ensemble_dropout import NpuCachedDropout

_SCORE_SIZES = "batch_size", "squence_length", "num_attention_heads", "attention_head_size"  # upstream's spelling


class _MHAConfig:
    use_fussion_mha = False

    @classmethod
    def set_fussion(cls) -> None:
        cls.use_fussion_mha = True


def Matmul_transpose(tensor1: Tensor, tensor2: Tensor) -> Tensor:
    return matmul_transpose(tensor1, tensor2)


class MultiheadAttention(nn.Module):
    """Inputs are matrices of tokens, one sequence after another, and `key_padding_mask` is added to the scores.

    As upstream, `add_bias_kv` only adds parameters; `add_zero_attn`, `q_noise` and the arguments of `forward` after
    `key_padding_mask` have no effect; and `forward` gives two Nones until `_MHAConfig.set_fussion()` is called.
    """

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        kdim: int | None = None,
        vdim: int | None = None,
        dropout: float = 0.0,
        bias: bool = True,
        add_bias_kv: bool = False,
        add_zero_attn: bool = False,
        self_attention: bool = False,
        encoder_decoder_attention: bool = False,
        q_noise: float = 0.0,
        qn_block_size: int = 8,
    ) -> None:
        super().__init__()
        self.embed_dim, self.kdim, self.vdim = embed_dim, kdim or embed_dim, vdim or embed_dim
        widths = self.kdim, self.vdim, embed_dim, embed_dim
        self.qkv_same_dim = len(set(widths)) == 1
        expect(embed_dim % num_heads == 0, f"embed_dim must be divisible by num_heads: {embed_dim} and {num_heads}")
        expect(self.qkv_same_dim or not self_attention, f"self_attention needs kdim = vdim = embed_dim: {widths[:3]}")
        expect(
            q_noise <= 0 or not any(width % qn_block_size for width in widths),
            f"qn_block_size must divide the widths {widths[:3]}, but is {qn_block_size}",
        )
        if add_bias_kv or add_zero_attn or q_noise > 0:
            warn_once("As on the chip, MultiheadAttention's result ignores add_bias_kv, add_zero_attn and q_noise.")
        self.num_heads, self.head_dim = num_heads, embed_dim // num_heads
        self.scaling, self.add_zero_attn = self.head_dim**-0.5, add_zero_attn
        self.self_attention, self.encoder_decoder_attention = self_attention, encoder_decoder_attention
        self.dropout_prob, self.dropout_module = dropout, NpuCachedDropout(dropout, type(self).__name__)
        self.k_proj, self.v_proj, self.q_proj, self.out_proj = (nn.Linear(width, embed_dim, bias) for width in widths)
        self.bias_k, self.bias_v = (nn.Parameter(torch.empty(1, 1, embed_dim)) if add_bias_kv else None for _ in "kv")
        self.onnx_trace = self.tpu = False
        self.reset_parameters()

    def prepare_for_onnx_export_(self) -> None:
        self.onnx_trace = True

    def prepare_for_tpu_(self, **kwargs: Any) -> None:
        self.tpu = True

    def reset_parameters(self) -> None:
        for layer in (self.k_proj, self.v_proj, self.q_proj):
            nn.init.xavier_uniform_(layer.weight, 0.5**0.5 if self.qkv_same_dim else 1)
        nn.init.xavier_uniform_(self.out_proj.weight, 1)
        if self.out_proj.bias is not None:
            nn.init.zeros_(self.out_proj.bias)
        for extra in (self.bias_k, self.bias_v):
            if extra is not None:
                nn.init.xavier_normal_(extra)

    def transpose_for_scores(self, x: Tensor) -> Tensor:
        """Tokens as `[batch, heads, length, size]`. As upstream, the caller must first set the four attributes."""
        sizes = [getattr(self, name) for name in _SCORE_SIZES]
        return torch.ops.npu.npu_confusion_transpose(x, (0, 2, 1, 3), sizes, False)

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        bsz: int,
        tgt_len: int,
        s_len: int,
        key_padding_mask: Tensor | None = None,
        incremental_state: dict[str, Any] | None = None,
        need_weights: bool = True,
        static_kv: bool = False,
        attn_mask: Tensor | None = None,
        before_softmax: bool = False,
        need_head_weights: bool = False,
    ) -> tuple[Tensor | None, None]:
        if not _MHAConfig.use_fussion_mha:
            warn_once("As on the chip, MultiheadAttention returns None until _MHAConfig.set_fussion() is called.")
            return None, None
        if attn_mask is not None or incremental_state is not None or before_softmax or need_head_weights:
            warn_once("As on the chip, MultiheadAttention ignores the arguments after key_padding_mask.")
        return self.multi_attn(query, key, value, key_padding_mask, bsz, tgt_len), None

    def multi_attn(
        self, query: Tensor, key: Tensor, value: Tensor, key_padding_mask: Tensor | None, bsz: int, tgt_len: int
    ) -> Tensor:
        layers, src_len = (self.q_proj, self.k_proj, self.v_proj, self.out_proj), len(key) // bsz
        weights, biases = [layer.weight for layer in layers], [layer.bias for layer in layers]
        keep = self.dropout_module([(bsz, self.num_heads, tgt_len, src_len), query.dtype, query.device])
        operands = query, key, value, *weights[:3], key_padding_mask, weights[3], *biases, keep
        settings = self.num_heads, self.head_dim, src_len, tgt_len, self.dropout_prob
        return torch.ops.npu.npu_multi_head_attention(*operands, *settings, softmax_use_float=True)[0]

    def apply_sparse_mask(self, attn_weights: Tensor, tgt_len: int, src_len: int, bsz: int) -> Tensor:
        """A hook for subclasses."""
        return attn_weights

    def upgrade_state_dict_named(self, state_dict: dict[str, Tensor], name: str) -> None:
        """Split the joint projection of an old checkpoint into three."""
        prefix = f"{name}." if name else ""
        for kind in ("weight", "bias"):
            for key in [key for key in state_dict if key.endswith(f"{prefix}in_proj_{kind}")]:
                parts = zip("qkv", state_dict.pop(key).chunk(3))
                state_dict.update({f"{prefix}{letter}_proj.{kind}": part for letter, part in parts})
