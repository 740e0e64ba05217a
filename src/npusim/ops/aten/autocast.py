"""The chip's autocast lists. Source: pytorch:torch_npu/csrc/aten/AutoCastOps.cpp."""

from typing import Any

import torch

from npusim.device.calls import library
from npusim.device.core import native

_LOWER_PRECISION = """
    _convolution _convolution.deprecated convolution conv1d conv2d conv3d conv_tbc conv_transpose1d
    conv_transpose2d.input conv_transpose3d.input prelu addmm addmv addr addbmm baddbmm matmul mm mv bmm einsum linear
    chain_matmul linalg_multi_dot _thnn_fused_lstm_cell _thnn_fused_gru_cell lstm_cell gru_cell rnn_tanh_cell
    rnn_relu_cell scaled_dot_product_attention _scaled_dot_product_flash_attention
"""
_FLOAT32 = """
    acos asin cosh sinh tan erfinv exp expm1 log log2 log10 log1p reciprocal rsqrt pow.Tensor_Scalar pow.Tensor_Tensor
    pow.Scalar softplus layer_norm native_layer_norm group_norm frobenius_norm.dim nuclear_norm nuclear_norm.dim
    cosine_similarity dist pdist cdist renorm logsumexp kl_div binary_cross_entropy_with_logits poisson_nll_loss
    cosine_embedding_loss nll_loss nll_loss2d hinge_embedding_loss l1_loss smooth_l1_loss huber_loss mse_loss
    margin_ranking_loss multilabel_margin_loss soft_margin_loss triplet_margin_loss multi_margin_loss
"""
_FLOAT32_UNLESS_GIVEN = """
    sum sum.dim_IntList prod prod.dim_int cumsum cumprod softmax.int log_softmax.int linalg_vector_norm
    linalg_matrix_norm linalg_matrix_norm.str_ord norm.Scalar norm.ScalarOpt_dim
"""
_WIDEST = "addcdiv addcmul atan2 bilinear cross dot grid_sampler index_put tensordot scatter_add"


def _refuse_binary_cross_entropy(*args: Any, **kwargs: Any) -> torch.Tensor:
    raise RuntimeError(
        "binary_cross_entropy and BCELoss are unsafe to autocast. "
        "Drop the sigmoid before them and use binary_cross_entropy_with_logits or BCEWithLogitsLoss."
    )


def register() -> None:
    for policy, overloads in enumerate((_LOWER_PRECISION, _FLOAT32, _FLOAT32_UNLESS_GIVEN, _WIDEST)):
        native.set_autocast_policy([f"aten::{overload}" for overload in overloads.split()], policy)
    library("aten").impl("binary_cross_entropy", _refuse_binary_cross_entropy, "AutocastPrivateUse1")
