"""For each row of the kernel table, a call that a user might write to reach that kernel with a 4 x 4 tensor."""

import torch
import torch.nn.functional as F

aten = torch.ops.aten


def image(x):
    return x.view(1, 1, 4, 4)


def volume(x):
    return x.view(1, 1, 2, 2, 4)


def line(x):
    return x.view(1, 2, 8)


def indices(x, *shape):
    return torch.zeros(shape, dtype=torch.int64, device=x.device)


def mask(x):
    return torch.eye(4, dtype=torch.bool).to(x.device)


def like(x):
    return {"dtype": x.dtype, "device": x.device}


def resized(shape, mode):
    return lambda x: F.interpolate(shape(x), scale_factor=2, mode=mode)


def padded(shape, mode):
    return lambda x: F.pad(shape(x), [1, 1] * (shape(x).dim() - 2), mode=mode)


_OF_TWO = """
    add atan2 bitwise_and bitwise_or bitwise_xor cdist complex div eq equal floor_divide fmod gcd ge gt isclose le
    logaddexp logaddexp2 logical_and logical_or logical_xor lt matmul maximum minimum mm mul ne polar pow remainder rsub
    sub xlogy
"""
_WITH_A_NUMBER = "cummax cummin kthvalue log_softmax logsumexp repeat_interleave roll softmax topk"
_LOSSES = "binary_cross_entropy binary_cross_entropy_with_logits l1_loss mse_loss smooth_l1_loss soft_margin_loss"

CALLS = {
    **{name: lambda x, name=name: getattr(torch, name)(x, x) for name in _OF_TWO.split()},
    **{name: lambda x, name=name: getattr(F, name)(x, x) for name in _LOSSES.split()},
    **{
        name: lambda x, name=name: getattr(torch, name)(x, x, x)
        for name in ("addcdiv", "addcmul", "addmm", "lerp", "clamp")
    },
    **{name: lambda x, name=name: getattr(torch, name)(x, 1) for name in _WITH_A_NUMBER.split()},
    **{f"reflection_pad{n}d": padded(shape, "reflect") for n, shape in enumerate((line, image, volume), 1)},
    **{f"replication_pad{n}d": padded(shape, "replicate") for n, shape in enumerate((line, image, volume), 1)},
    **{f"upsample_nearest{n}d": resized(shape, "nearest") for n, shape in enumerate((line, image, volume), 1)},
    "adaptive_avg_pool2d": lambda x: F.adaptive_avg_pool2d(image(x), 2),
    "adaptive_avg_pool2d_backward": lambda x: aten._adaptive_avg_pool2d_backward(image(x), image(x)),
    "adaptive_avg_pool3d": lambda x: F.adaptive_avg_pool3d(volume(x), 2),
    "adaptive_avg_pool3d_backward": lambda x: aten._adaptive_avg_pool3d_backward(volume(x), volume(x)),
    "adaptive_max_pool2d": lambda x: F.adaptive_max_pool2d(image(x), 2),
    "addbmm": lambda x: torch.addbmm(x, x[None], x[None]),
    "addmv": lambda x: torch.addmv(x[0], x, x[0]),
    "addr": lambda x: torch.addr(x, x[0], x[0]),
    "affine_grid": lambda x: torch.affine_grid_generator(x[None, :2, :3], [1, 1, 2, 2], True),
    "arange": lambda x: torch.arange(4, **like(x)),
    "avg_pool2d": lambda x: F.avg_pool2d(image(x), 2),
    "avg_pool2d_backward": lambda x: aten.avg_pool2d_backward(image(x), image(x), [1], [1], [0], False, True, None),
    "avg_pool3d": lambda x: F.avg_pool3d(volume(x), 2),
    "avg_pool3d_backward": lambda x: aten.avg_pool3d_backward(volume(x), volume(x), [1], [1], [0], False, True, None),
    "baddbmm": lambda x: torch.baddbmm(x, x[None], x[None]),
    "batch_norm": lambda x: F.batch_norm(x, None, None, training=True),
    "batch_norm_backward": lambda x: aten.native_batch_norm_backward(
        x, x, None, None, None, x[0], x[0], True, 1e-5, [True, False, False]
    )[0],
    "batch_norm_stats": lambda x: torch.batch_norm_stats(x.npu(), 1e-5),
    "bincount": lambda x: torch.bincount(x[0]),
    "bmm": lambda x: torch.bmm(x[None], x[None]),
    "cat": lambda x: torch.cat([x, x]),
    "channel_shuffle": lambda x: F.channel_shuffle(x.view(1, 4, 2, 2), 2),
    "cholesky": lambda x: torch.linalg.cholesky(x[:1, :1]),
    "clamp_max": lambda x: x.clamp_max(x[0]),
    "clamp_min": lambda x: x.clamp_min(x[0]),
    "col2im": lambda x: F.fold(x[None], 4, 2, stride=2),
    "constant_pad_nd": lambda x: F.pad(x, (1, 1)),
    "convolution": lambda x: F.conv2d(image(x), image(x)),
    "cross": lambda x: torch.linalg.cross(x[:, :3], x[:, 1:]),
    "ctc_loss": lambda x: torch._ctc_loss(x[:, None], indices(x, 1, 1) + 1, [4], [1])[0],
    "dot": lambda x: torch.dot(x[0], x[1]),
    "elu_backward": lambda x: aten.elu_backward(x, 1, 1, 1, False, x),
    "embedding": lambda x: F.embedding(indices(x, 2), x),
    "embedding_backward": lambda x: aten.embedding_dense_backward(x, indices(x, 4), 2, -1, False),
    "embedding_bag": lambda x: F.embedding_bag(indices(x, 2, 2), x),
    "embedding_renorm": lambda x: torch.embedding_renorm_(x, indices(x, 2), 1.0, 2.0),
    "eye": lambda x: torch.eye(3, **like(x)),
    "fill": lambda x: x.fill_(1),
    "fill_diagonal": lambda x: x.fill_diagonal_(1),
    "flip": lambda x: x.flip(0),
    "gather": lambda x: x.gather(0, indices(x, 2, 4)),
    "gelu_backward": lambda x: aten.gelu_backward(x, x),
    "glu_backward": lambda x: aten.glu_backward(x[:, :2], x, 1),
    "grid_sampler_2d": lambda x: F.grid_sample(image(x), x.view(1, 2, 4, 2), align_corners=True),
    "grid_sampler_3d": lambda x: F.grid_sample(volume(x), x[:, :3].view(1, 1, 1, 4, 3), align_corners=True),
    "group_norm": lambda x: F.group_norm(line(x), 2),
    "hardtanh_backward": lambda x: aten.hardtanh_backward(x, x, 0, 1),
    "histc": lambda x: x.histc(2),
    "im2col": lambda x: F.unfold(image(x), 2),
    "index": lambda x: x[indices(x, 2)],
    "index_add": lambda x: x.index_add(0, indices(x, 4), x),
    "index_copy": lambda x: x.index_copy(0, indices(x, 1), x[1:2]),
    "index_fill": lambda x: x.index_fill(0, indices(x, 1), 1),
    "index_put": lambda x: x.index_put([indices(x, 1)], x[1]),
    "index_select": lambda x: x.index_select(0, indices(x, 2)),
    "inverse": lambda x: torch.inverse(x[:1, :1]),
    "kl_div": lambda x: F.kl_div(x, x, reduction="sum"),
    "layer_norm": lambda x: F.layer_norm(x, [4]),
    "linspace": lambda x: torch.linspace(0, 3, 4, **like(x)),
    "log_sigmoid": F.logsigmoid,
    "log_softmax_backward": lambda x: aten._log_softmax_backward_data(x, x, 1, x.dtype),
    "masked_fill": lambda x: x.masked_fill(mask(x), 1),
    "masked_scatter": lambda x: x.masked_scatter(mask(x), x),
    "masked_select": lambda x: x.masked_select(mask(x)),
    "max_dim": lambda x: x.max(1),
    "max_pool2d": lambda x: F.max_pool2d(image(x), 2, return_indices=True),
    "max_pool3d": lambda x: F.max_pool3d(volume(x), 2),
    "max_unpool2d": lambda x: F.max_unpool2d(image(x)[..., :1, :1], indices(x, 1, 1, 1, 1), 2),
    "max_unpool3d": lambda x: F.max_unpool3d(volume(x)[..., :1, :1, :1], indices(x, 1, 1, 1, 1, 1), 2),
    "min_dim": lambda x: x.min(1),
    "multilabel_margin_loss": lambda x: F.multilabel_margin_loss(x, indices(x, 4, 4)),
    "multinomial": lambda x: torch.multinomial(x[:, :1], 1),
    "mv": lambda x: torch.mv(x, x[0]),
    "nll_loss": lambda x: F.nll_loss(x, indices(x, 4)),
    "nll_loss2d": lambda x: F.nll_loss(image(x), indices(x, 1, 4, 4)),
    "normal": lambda x: x.normal_(1, 0),
    "prelu": lambda x: F.prelu(x, x[0]),
    "put": lambda x: x.put_(indices(x, 1), x[1, :1].clone()),
    "qr": torch.linalg.qr,
    "randperm": lambda x: torch.randperm(1, **like(x)),
    "renorm": lambda x: x.renorm(2, 0, 1),
    "repeat": lambda x: x.repeat(2, 1),
    "rrelu": F.rrelu,
    "scatter": lambda x: x.scatter(0, indices(x, 1, 4), x),
    "scatter_add": lambda x: x.scatter_add(0, indices(x, 1, 4), x),
    "searchsorted": lambda x: torch.searchsorted(x[0], x),
    "softmax_backward": lambda x: aten._softmax_backward_data(x, x, 1, x.dtype),
    "stack": lambda x: torch.stack([x, x]),
    "svd": torch.linalg.svdvals,
    "take": lambda x: x.take(indices(x, 2)),
    "tanh_backward": lambda x: aten.tanh_backward(x, x),
    "threshold": lambda x: F.threshold(x, 0, 1),
    "threshold_backward": lambda x: aten.threshold_backward(x, x, 0),
    "triangular_solve": lambda x: torch.triangular_solve(x, x),
    "uniform": lambda x: x.uniform_(1, 1),
    "unique_dim": lambda x: x.unique(dim=0),
    "upsample_bicubic2d": resized(image, "bicubic"),
    "upsample_bilinear2d": resized(image, "bilinear"),
    "upsample_linear1d": resized(line, "linear"),
    "upsample_trilinear3d": resized(volume, "trilinear"),
    "where": lambda x: torch.where(mask(x), x, x),
    "zero": lambda x: x.zero_(),
}


def call_for(label):
    return CALLS.get(label) or getattr(torch, label, None) or getattr(F, label)
