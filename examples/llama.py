"""A small Llama written the Ascend way: it trains in bfloat16 beside a plain-PyTorch twin, and then generates."""

import argparse
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import torch_npu

TEXT = b"A mock says yes to everything. A simulator says yes when the chip would, and no when it would not. "


@dataclass(frozen=True)
class Config:
    layers: int = 2
    hidden: int = 128
    heads: int = 4
    kv_heads: int = 2
    inner: int = 256
    vocabulary: int = 128
    context: int = 128

    @property
    def head_size(self) -> int:
        return self.hidden // self.heads


class AscendOps:
    """The fused operators. Heads are laid out as (batch, head, position, size), and True in a mask means discard."""

    @staticmethod
    def norm(x: Tensor, weight: Tensor) -> Tensor:
        return torch_npu.npu_rms_norm(x, weight, epsilon=1e-6)[0]

    @staticmethod
    def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        return torch_npu.npu_rotary_mul(x, cos, sin)

    @staticmethod
    def gate(x: Tensor) -> Tensor:
        return torch_npu.npu_swiglu(x, dim=-1)

    @staticmethod
    def attend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor) -> Tensor:
        scale = q.shape[-1] ** -0.5
        return torch_npu.npu_fusion_attention(q, k, v, q.shape[1], "BNSD", atten_mask=mask, scale=scale)[0]

    @staticmethod
    def attend_to_cache(q: Tensor, k: Tensor, v: Tensor, mask: Tensor) -> Tensor:
        return torch_npu.npu_fused_infer_attention_score(
            q,
            k,
            v,
            atten_mask=mask.expand(len(q), 1, -1, -1),
            num_heads=q.shape[1],
            num_key_value_heads=k.shape[1],
            input_layout="BNSD",
            scale=q.shape[-1] ** -0.5,
        )[0]


class PlainOps:
    """The same mathematics for any device."""

    @staticmethod
    def norm(x: Tensor, weight: Tensor) -> Tensor:
        wide = x.float()
        return weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)

    @staticmethod
    def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        first, second = x.chunk(2, dim=-1)
        return x * cos + torch.cat([-second, first], dim=-1) * sin

    @staticmethod
    def gate(x: Tensor) -> Tensor:
        first, second = x.chunk(2, dim=-1)
        return F.silu(first) * second

    @staticmethod
    def attend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor) -> Tensor:
        return F.scaled_dot_product_attention(q, k, v, attn_mask=~mask, enable_gqa=True)

    attend_to_cache = attend


Ops = type[AscendOps] | type[PlainOps]
LayerCache = tuple[Tensor, Tensor]


class Block(nn.Module):
    def __init__(self, config: Config, ops: Ops) -> None:
        super().__init__()
        self.config, self.ops = config, ops
        self.attention_norm = nn.Parameter(torch.ones(config.hidden))
        self.mlp_norm = nn.Parameter(torch.ones(config.hidden))
        self.qkv = nn.Linear(config.hidden, (config.heads + 2 * config.kv_heads) * config.head_size, bias=False)
        self.out = nn.Linear(config.hidden, config.hidden, bias=False)
        self.gate_up = nn.Linear(config.hidden, 2 * config.inner, bias=False)
        self.down = nn.Linear(config.inner, config.hidden, bias=False)

    def forward(
        self, x: Tensor, positions: Tensor, cos: Tensor, sin: Tensor, mask: Tensor, cache: LayerCache | None
    ) -> Tensor:
        config, ops = self.config, self.ops
        heads = self.qkv(ops.norm(x, self.attention_norm)).unflatten(-1, (-1, config.head_size)).transpose(1, 2)
        q, k, v = heads.split([config.heads, config.kv_heads, config.kv_heads], dim=1)
        q, k = ops.rotate(q, cos, sin), ops.rotate(k, cos, sin)
        if cache is None:
            mixed = ops.attend(q, k, v, mask)
        else:
            keys, values = cache[0].index_copy_(2, positions, k), cache[1].index_copy_(2, positions, v)
            mixed = ops.attend_to_cache(q, keys, values, mask)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.down(ops.gate(self.gate_up(ops.norm(x, self.mlp_norm))))


class Llama(nn.Module):
    def __init__(self, config: Config, ops: Ops = AscendOps) -> None:
        super().__init__()
        self.config, self.ops = config, ops
        self.embedding = nn.Embedding(config.vocabulary, config.hidden)
        self.blocks = nn.ModuleList(Block(config, ops) for _ in range(config.layers))
        self.final_norm = nn.Parameter(torch.ones(config.hidden))
        self.head = nn.Linear(config.hidden, config.vocabulary, bias=False)
        frequencies = 10000 ** -(torch.arange(0, config.head_size, 2) / config.head_size)
        angles = torch.outer(torch.arange(config.context), frequencies).repeat(1, 2)
        self.register_buffer("cos", angles.cos(), persistent=False)
        self.register_buffer("sin", angles.sin(), persistent=False)

    def forward(self, tokens: Tensor, positions: Tensor | None = None, cache: list[LayerCache] | None = None) -> Tensor:
        if positions is None:
            positions = torch.arange(tokens.shape[1], device=tokens.device)
        seen = torch.arange(self.config.context, device=tokens.device) if cache else positions
        mask = seen > positions[:, None]
        x = self.embedding(tokens)
        cos, sin = (table[positions].to(x.dtype)[None, None] for table in (self.cos, self.sin))
        for layer, block in enumerate(self.blocks):
            x = block(x, positions, cos, sin, mask, cache[layer] if cache else None)
        return self.head(self.ops.norm(x, self.final_norm))

    def new_cache(self, batch: int = 1) -> list[LayerCache]:
        shape = (batch, self.config.kv_heads, self.config.context, self.config.head_size)
        return [(self.head.weight.new_zeros(shape), self.head.weight.new_zeros(shape)) for _ in self.blocks]


def loss_on(model: nn.Module, tokens: Tensor) -> Tensor:
    return F.cross_entropy(model(tokens[:, :-1]).flatten(0, 1).float(), tokens[:, 1:].flatten())


def batch(step: int, size: int = 8, length: int = 48) -> Tensor:
    """Windows of the text, the same for every caller."""
    starts = torch.randint(len(TEXT), (size, 1), generator=torch.Generator().manual_seed(step))
    return torch.tensor(list(TEXT))[(starts + torch.arange(length + 1)) % len(TEXT)]


def train(model: Llama, steps: int) -> list[float]:
    """The weights stay in their own dtype; the optimizer updates a float32 copy of them."""
    masters = [parameter.detach().float().clone() for parameter in model.parameters()]
    optimizer = torch.optim.AdamW(masters, lr=2e-3)
    losses = []
    for step in range(steps):
        loss = loss_on(model, batch(step).to(model.cos.device, non_blocking=True))
        for master, grad in zip(masters, torch.autograd.grad(loss, list(model.parameters()))):
            master.grad = grad.float()
        optimizer.step()
        for parameter, master in zip(model.parameters(), masters):
            parameter.data.copy_(master)
        losses.append(loss.detach())
    return torch.stack(losses).tolist()


DecodeStep = Callable[[Tensor, Tensor], Tensor]


def as_graph(step: DecodeStep) -> DecodeStep:
    """Capture the step once. Each call copies its arguments to where the graph reads them, and replays it."""
    token, position = (torch.zeros(shape, dtype=torch.int64, device="npu") for shape in ((1, 1), (1,)))
    graph = torch.npu.NPUGraph()
    with torch.npu.graph(graph):
        following = step(token, position)

    def replay(new_token: Tensor, new_position: Tensor) -> Tensor:
        token.copy_(new_token)
        position.copy_(new_position)
        graph.replay()
        return following

    return replay


@torch.no_grad()
def generate(
    model: Llama, prompt: bytes, count: int, wrap: Callable[[DecodeStep], DecodeStep] = lambda step: step
) -> bytes:
    """Greedy decoding. The step has fixed shapes and never waits for the host, so `wrap` may capture or compile it."""
    device, cache = model.cos.device, model.new_cache()
    step = wrap(lambda token, position: model(token, position, cache).argmax(-1))
    tokens = list(torch.tensor(list(prompt), device=device).view(-1, 1, 1))
    for index, position in enumerate(torch.arange(len(prompt) + count - 1, device=device).view(-1, 1)):
        following = step(tokens[index], position)
        if index + 1 == len(tokens):
            tokens.append(following.clone())
    return bytes(torch.cat(tokens).flatten().tolist())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=80)
    steps = parser.parse_args().steps

    torch.manual_seed(0)
    twin, model = Llama(Config(), PlainOps), Llama(Config())
    model.load_state_dict(twin.state_dict())
    model.to("npu", torch.bfloat16)
    print(f"Training on {torch.npu.get_device_name()} in bfloat16, and a plain twin on the CPU in float32")
    losses, expected = train(model, steps), train(twin, steps)
    for step in sorted({*range(0, steps, 10), steps - 1}):
        print(f"  step {step:3}   npu loss {losses[step]:.3f}   twin {expected[step]:.3f}")
    torch.testing.assert_close(losses, expected, rtol=0.02, atol=0.02)

    print(f"Generated: {generate(model, TEXT[:10], 36).decode()!r}")
    print(f"As a graph: {generate(model, TEXT[:10], 36, as_graph).decode()!r}")
    print(f"Peak device memory: {torch.npu.max_memory_allocated() / 2**20:.1f} MiB")

    torch.npu.config.allow_internal_format = True
    weight = model.head.weight.detach()[:100, :100].clone()
    tiled = torch_npu.npu_format_cast(weight, torch_npu.Format.FRACTAL_NZ)
    sizes = [f"{torch_npu.get_npu_format(t)} holds {torch_npu.get_storage_size(t)}" for t in (weight, tiled)]
    print(f"A 100 x 100 weight in {sizes[0]} elements; padded to tiles, {sizes[1]}")


if __name__ == "__main__":
    main()
