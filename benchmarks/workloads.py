"""Each workload builds its work for a device, a dtype and a multiple of its size."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from timing import Work
from torch import nn

import torch_npu

sys.path.append(str(Path(__file__).parents[1] / "examples"))
from llama import Config, Llama, PlainOps, as_graph, loss_on

LLAMA = Config(layers=4, hidden=512, heads=8, kv_heads=8, inner=1376, vocabulary=4096, context=256)


@dataclass(frozen=True)
class Workload:
    name: str
    build: Callable[[str, torch.dtype, int], Work]
    dtype: torch.dtype
    target: float


def small_operators(device: str, dtype: torch.dtype, scale: int) -> Work:
    x = torch.ones(16 * scale, device=device, dtype=dtype)
    return lambda: (x + x).mul_(x).sum()


def small_add(device: str, dtype: torch.dtype, scale: int) -> Work:
    x = torch.ones(16 * scale, device=device, dtype=dtype)
    return lambda: x + x


def matmul(device: str, dtype: torch.dtype, scale: int) -> Work:
    a, b = (torch.randn(rows, 1024).to(device, dtype) for rows in (1024 * scale, 1024))
    return lambda: a @ b


def decode(device: str, dtype: torch.dtype, scale: int) -> Work:
    model = Llama(LLAMA, PlainOps).to(device, dtype).requires_grad_(False)
    cache, position = model.new_cache(scale), torch.tensor([LLAMA.context - 1], device=device)
    tokens = torch.randint(LLAMA.vocabulary, (scale, 1)).to(device)
    return lambda: model(tokens, position, cache).argmax(-1)


def eager_and_replayed(config: Config) -> tuple[Work, Work]:
    """One decoding step with the fused operators. The replay includes copying its arguments in."""
    model = Llama(config).to("npu", torch.bfloat16).requires_grad_(False)
    cache, position = model.new_cache(), torch.tensor([config.context - 1], device="npu")
    token = torch.randint(config.vocabulary, (1, 1)).npu()

    def step(token: torch.Tensor, position: torch.Tensor) -> torch.Tensor:
        return model(token, position, cache).argmax(-1)

    return partial(step, token, position), partial(as_graph(step), token, position)


def _training_step(model: nn.Module, loss: Callable[[], torch.Tensor]) -> Work:
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)

    def step() -> None:
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()

    return step


def train_llama(device: str, dtype: torch.dtype, scale: int) -> Work:
    model = Llama(LLAMA, PlainOps).to(device, dtype)
    tokens = torch.randint(LLAMA.vocabulary, (scale, LLAMA.context + 1)).to(device)
    return _training_step(model, lambda: loss_on(model, tokens))


def train_convolutions(device: str, dtype: torch.dtype, scale: int) -> Work:
    layers = [(nn.Conv2d(channels, 64, 3, padding=1), nn.BatchNorm2d(64), nn.ReLU()) for channels in (3, 64, 64)]
    model = nn.Sequential(*(layer for group in layers for layer in group)).to(device, dtype)
    images = torch.randn(8 * scale, 3, 32, 32).to(device, dtype)
    return _training_step(model, lambda: model(images).float().sum() / len(images))


def attention(device: str, dtype: torch.dtype, scale: int) -> Work:
    q, k, v = torch.randn(3, scale, 8, 2048, 64).to(device, dtype)
    if device == "cpu":
        return lambda: F.scaled_dot_product_attention(q, k, v, is_causal=True)
    mask = torch.ones(2048, 2048, dtype=torch.bool, device=device).triu(1)
    return lambda: torch_npu.npu_fusion_attention(q, k, v, 8, "BNSD", atten_mask=mask, scale=0.125, sparse_mode=2)


WORKLOADS = [
    Workload("16-element add, mul_, sum", small_operators, torch.float32, 1.25),
    Workload("16-element add", small_add, torch.float32, 1.6),
    Workload("1024 x 1024 matmul", matmul, torch.float32, 1.05),
    Workload("Llama decode", decode, torch.float32, 1.10),
    Workload("Llama training step", train_llama, torch.float32, 1.05),
    Workload("Llama training step", train_llama, torch.bfloat16, 1.3),
    Workload("Llama training step", train_llama, torch.float16, 1.3),
    Workload("conv + BatchNorm training", train_convolutions, torch.float16, 1.3),
    Workload("npu_fusion_attention", attention, torch.bfloat16, 1.5),
]

GRAPHS = {"2 layers, hidden size 128": Config(), "4 layers, hidden size 512": LLAMA}
