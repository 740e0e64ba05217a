"""For each of CANN's kernels, a call that a user might write to reach it with `x`, a 4 x 4 tensor."""

from typing import Any

import torch

_LINE, _IMAGE, _VOLUME = _SHAPED = "x.view(1, 2, 8)", "x.view(1, 1, 4, 4)", "x.view(1, 1, 2, 2, 4)"
_LIKE = "dtype=x.dtype, device=x.device"
_MASK = "torch.eye(4, dtype=torch.bool).to(x.device)"
_OF_TWO = """
    add atan2 bitwise_and bitwise_or bitwise_xor cdist complex div eq equal floor_divide fmod gcd ge gt isclose le
    logaddexp logaddexp2 logical_and logical_or logical_xor lt matmul maximum minimum mm mul ne polar pow remainder rsub
    sub xlogy
"""
_WITH_A_NUMBER = "cummax cummin kthvalue log_softmax logsumexp repeat_interleave roll softmax topk"
_LOSSES = "binary_cross_entropy binary_cross_entropy_with_logits l1_loss mse_loss smooth_l1_loss soft_margin_loss"


def _at(*shape: int) -> str:
    return f"torch.zeros({list(shape)}, dtype=torch.int64, device=x.device)"


def _resized(x: str, mode: str) -> str:
    return f"F.interpolate({x}, scale_factor=2, mode={mode!r})"


_CALLS = {
    **{name: f"torch.{name}(x, x)" for name in _OF_TWO.split()},
    **{name: f"F.{name}(x, x)" for name in _LOSSES.split()},
    **{name: f"torch.{name}(x, x, x)" for name in ("addcdiv", "addcmul", "addmm", "lerp", "clamp")},
    **{name: f"torch.{name}(x, 1)" for name in _WITH_A_NUMBER.split()},
    **{f"reflection_pad{n}d": f"F.pad({x}, {[1, 1] * n}, mode='reflect')" for n, x in enumerate(_SHAPED, 1)},
    **{f"replication_pad{n}d": f"F.pad({x}, {[1, 1] * n}, mode='replicate')" for n, x in enumerate(_SHAPED, 1)},
    **{f"upsample_nearest{n}d": _resized(x, "nearest") for n, x in enumerate(_SHAPED, 1)},
    "adaptive_avg_pool2d": f"F.adaptive_avg_pool2d({_IMAGE}, 2)",
    "adaptive_avg_pool2d_backward": f"torch.ops.aten._adaptive_avg_pool2d_backward({_IMAGE}, {_IMAGE})",
    "adaptive_avg_pool3d": f"F.adaptive_avg_pool3d({_VOLUME}, 2)",
    "adaptive_avg_pool3d_backward": f"torch.ops.aten._adaptive_avg_pool3d_backward({_VOLUME}, {_VOLUME})",
    "adaptive_max_pool2d": f"F.adaptive_max_pool2d({_IMAGE}, 2)",
    "addbmm": "torch.addbmm(x, x[None], x[None])",
    "addmv": "torch.addmv(x[0], x, x[0])",
    "addr": "torch.addr(x, x[0], x[0])",
    "affine_grid": "torch.affine_grid_generator(x[None, :2, :3], [1, 1, 2, 2], True)",
    "arange": f"torch.arange(4, {_LIKE})",
    "avg_pool2d": f"F.avg_pool2d({_IMAGE}, 2)",
    "avg_pool2d_backward": f"torch.ops.aten.avg_pool2d_backward({_IMAGE}, {_IMAGE}, [1], [1], [0], False, True, None)",
    "avg_pool3d": f"F.avg_pool3d({_VOLUME}, 2)",
    "avg_pool3d_backward": (
        f"torch.ops.aten.avg_pool3d_backward({_VOLUME}, {_VOLUME}, [1], [1], [0], False, True, None)"
    ),
    "baddbmm": "torch.baddbmm(x, x[None], x[None])",
    "batch_norm": "F.batch_norm(x, None, None, training=True)",
    "batch_norm_backward": (
        "torch.ops.aten.native_batch_norm_backward(x, x, None, None, None, x[0], x[0], True, 1e-05, "
        "[True, False, False])[0]"
    ),
    "batch_norm_stats": "torch.batch_norm_stats(x.npu(), 1e-05)",
    "bincount": "torch.bincount(x[0])",
    "bmm": "torch.bmm(x[None], x[None])",
    "cat": "torch.cat([x, x])",
    "channel_shuffle": "F.channel_shuffle(x.view(1, 4, 2, 2), 2)",
    "cholesky": "torch.linalg.cholesky(x[:1, :1])",
    "clamp_max": "x.clamp_max(x[0])",
    "clamp_min": "x.clamp_min(x[0])",
    "col2im": "F.fold(x[None], 4, 2, stride=2)",
    "constant_pad_nd": "F.pad(x, (1, 1))",
    "convolution": f"F.conv2d({_IMAGE}, {_IMAGE})",
    "cross": "torch.linalg.cross(x[:, :3], x[:, 1:])",
    "ctc_loss": f"torch._ctc_loss(x[:, None], {_at(1, 1)} + 1, [4], [1])[0]",
    "dot": "torch.dot(x[0], x[1])",
    "elu_backward": "torch.ops.aten.elu_backward(x, 1, 1, 1, False, x)",
    "embedding": f"F.embedding({_at(2)}, x)",
    "embedding_backward": f"torch.ops.aten.embedding_dense_backward(x, {_at(4)}, 2, -1, False)",
    "embedding_bag": f"F.embedding_bag({_at(2, 2)}, x)",
    "embedding_renorm": f"torch.embedding_renorm_(x, {_at(2)}, 1.0, 2.0)",
    "eye": f"torch.eye(3, {_LIKE})",
    "fill": "x.fill_(1)",
    "fill_diagonal": "x.fill_diagonal_(1)",
    "flip": "x.flip(0)",
    "gather": f"x.gather(0, {_at(2, 4)})",
    "gelu_backward": "torch.ops.aten.gelu_backward(x, x)",
    "glu_backward": "torch.ops.aten.glu_backward(x[:, :2], x, 1)",
    "grid_sampler_2d": f"F.grid_sample({_IMAGE}, x.view(1, 2, 4, 2), align_corners=True)",
    "grid_sampler_3d": f"F.grid_sample({_VOLUME}, x[:, :3].view(1, 1, 1, 4, 3), align_corners=True)",
    "group_norm": f"F.group_norm({_LINE}, 2)",
    "hardtanh_backward": "torch.ops.aten.hardtanh_backward(x, x, 0, 1)",
    "histc": "x.histc(2)",
    "im2col": f"F.unfold({_IMAGE}, 2)",
    "index": f"x[{_at(2)}]",
    "index_add": f"x.index_add(0, {_at(4)}, x)",
    "index_copy": f"x.index_copy(0, {_at(1)}, x[1:2])",
    "index_fill": f"x.index_fill(0, {_at(1)}, 1)",
    "index_put": f"x.index_put([{_at(1)}], x[1])",
    "index_select": f"x.index_select(0, {_at(2)})",
    "inverse": "torch.inverse(x[:1, :1])",
    "kl_div": "F.kl_div(x, x, reduction='sum')",
    "layer_norm": "F.layer_norm(x, [4])",
    "linspace": f"torch.linspace(0, 3, 4, {_LIKE})",
    "log_sigmoid": "F.logsigmoid(x)",
    "log_softmax_backward": "torch.ops.aten._log_softmax_backward_data(x, x, 1, x.dtype)",
    "masked_fill": f"x.masked_fill({_MASK}, 1)",
    "masked_scatter": f"x.masked_scatter({_MASK}, x)",
    "masked_select": f"x.masked_select({_MASK})",
    "max_dim": "x.max(1)",
    "max_pool2d": f"F.max_pool2d({_IMAGE}, 2, return_indices=True)",
    "max_pool3d": f"F.max_pool3d({_VOLUME}, 2)",
    "max_unpool2d": f"F.max_unpool2d({_IMAGE}[..., :1, :1], {_at(1, 1, 1, 1)}, 2)",
    "max_unpool3d": f"F.max_unpool3d({_VOLUME}[..., :1, :1, :1], {_at(1, 1, 1, 1, 1)}, 2)",
    "min_dim": "x.min(1)",
    "multilabel_margin_loss": f"F.multilabel_margin_loss(x, {_at(4, 4)})",
    "multinomial": "torch.multinomial(x[:, :1], 1)",
    "mv": "torch.mv(x, x[0])",
    "nll_loss": f"F.nll_loss(x, {_at(4)})",
    "nll_loss2d": f"F.nll_loss({_IMAGE}, {_at(1, 4, 4)})",
    "normal": "x.normal_(1, 0)",
    "prelu": "F.prelu(x, x[0])",
    "put": f"x.put_({_at(1)}, x[1, :1].clone())",
    "qr": "torch.linalg.qr(x)",
    "randperm": f"torch.randperm(1, {_LIKE})",
    "renorm": "x.renorm(2, 0, 1)",
    "repeat": "x.repeat(2, 1)",
    "rrelu": "F.rrelu(x)",
    "scatter": f"x.scatter(0, {_at(1, 4)}, x)",
    "scatter_add": f"x.scatter_add(0, {_at(1, 4)}, x)",
    "searchsorted": "torch.searchsorted(x[0], x)",
    "softmax_backward": "torch.ops.aten._softmax_backward_data(x, x, 1, x.dtype)",
    "stack": "torch.stack([x, x])",
    "take": f"x.take({_at(2)})",
    "tanh_backward": "torch.ops.aten.tanh_backward(x, x)",
    "threshold": "F.threshold(x, 0, 1)",
    "threshold_backward": "torch.ops.aten.threshold_backward(x, x, 0)",
    "triangular_solve": "torch.triangular_solve(x, x)",
    "uniform": "x.uniform_(1, 1)",
    "unique_dim": "x.unique(dim=0)",
    "upsample_bicubic2d": _resized(_IMAGE, "bicubic"),
    "upsample_bilinear2d": _resized(_IMAGE, "bilinear"),
    "upsample_linear1d": _resized(_LINE, "linear"),
    "upsample_trilinear3d": _resized(_VOLUME, "trilinear"),
    "where": f"torch.where({_MASK}, x, x)",
    "zero": "x.zero_()",
}


def call_for(label: str) -> str:
    return _CALLS.get(label) or f"{'torch' if hasattr(torch, label) else 'F'}.{label}(x)"


def make_call(label: str, x: torch.Tensor) -> Any:
    return eval(call_for(label), {"torch": torch, "F": torch.nn.functional, "x": x})
