"""Runs ways to train and to generate on each rank, and writes the peaks of each. Arguments choose among them."""

import gc
import json
import os
import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import torch_npu

WORDS, WIDTH, HEADS, LENGTH = 96, 64, 4, 48


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.gain = nn.LayerNorm(WIDTH), nn.Parameter(torch.ones(WIDTH))
        self.q, self.k, self.v, self.out = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(4))
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)
        self.cache = None

    def forward(self, x):
        normed = self.norm(x)
        q, k, v = (
            part(normed).unflatten(-1, (-1, WIDTH // HEADS)).transpose(1, 2) for part in (self.q, self.k, self.v)
        )
        if self.cache is not None:
            k, v = self.cache = [torch.cat(pair, 2) for pair in zip(self.cache, (k, v))] or [k, v]
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=q.shape[2] > 1)
        x = x + F.dropout(self.out(mixed.transpose(1, 2).flatten(2)), 0.1, self.training)
        return x + self.down(F.gelu(self.up(torch_npu.npu_rms_norm(x, self.gain)[0])))


def build():
    return nn.Sequential(nn.Embedding(WORDS, WIDTH), Block(), Block(), nn.Linear(WIDTH, WORDS))


def loss_of(logits, tokens):
    return F.cross_entropy(logits.flatten(0, 1).float(), tokens.flatten())


def batch():
    return torch.randint(WORDS, (4, LENGTH)).npu()


def train(model, backward=None, **options):
    optimiser = torch.optim.AdamW(model.parameters(), **options)
    for _ in range(2):
        tokens = batch()
        backward(tokens) if backward else loss_of(model(tokens), tokens).backward()
        if not options:
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimiser.step()
        optimiser.zero_grad()
    weight = max(model.parameters(), key=torch.numel)
    getattr(weight, "_local_tensor", weight).sum().item()  # the report lists this, unless there were values


def plain():
    train(build().to("npu", torch.bfloat16))


def recomputation():
    model = build().npu()

    def backward(tokens):
        with torch.autocast("npu", torch.bfloat16):
            x = checkpoint(model[1], model[0](tokens), use_reentrant=False)
            loss = loss_of(model[3](checkpoint(model[2], x, use_reentrant=True)), tokens)
        loss.backward()

    train(model, backward)


@torch.no_grad()
def generation():
    model, tokens = build().half().npu().eval(), batch()
    model[1].cache, model[2].cache = [], []
    for _ in range(6):
        tokens = torch.multinomial(model(tokens)[:, -1].float().softmax(-1), 1)
    assert 0 <= tokens.min() <= tokens.max() < WORDS


def data_parallel():
    train(nn.parallel.DistributedDataParallel(build().npu()))


def fsdp2():
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    model = build()
    for module in (model[1], model[2], model):
        fully_shard(module, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
    train(model)


def tensor_parallel():
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    model, mesh = build().npu(), dist.init_device_mesh("npu", (dist.get_world_size(),))
    for block in model[1:3]:
        plan = {name: ColwiseParallel() for name in ("q", "k", "v", "up")}
        parallelize_module(block, mesh, plan | {name: RowwiseParallel() for name in ("out", "down")})
    train(model, foreach=False)


def pipeline():
    from torch.distributed.pipelining import PipelineStage, Schedule1F1B

    rank = dist.get_rank()
    part = build()[2 * rank : 2 * rank + 2].npu()
    schedule = Schedule1F1B(PipelineStage(part, rank, 2, torch.device("npu", rank)), 4, loss_fn=loss_of)
    train(part, lambda tokens: schedule.step(target=tokens) if rank else schedule.step(tokens))


def zero3():
    import deepspeed

    zero = {"stage": 3, "reduce_bucket_size": 20000, "stage3_param_persistence_threshold": 100}
    config = {"train_micro_batch_size_per_gpu": 4, "bf16": {"enabled": True}, "zero_optimization": zero}
    model = build()
    optimiser = torch.optim.AdamW(model.parameters())
    engine = deepspeed.initialize(model=model, optimizer=optimiser, config=config | {"gradient_clipping": 1.0})[0]
    for _ in range(3):
        tokens = batch()
        engine.backward(loss_of(engine(tokens), tokens))
        engine.step()


def peaks_of(scenario):
    gc.collect()
    torch.npu.empty_cache()
    torch.npu.reset_peak_memory_stats()
    scenario()
    return torch.npu.max_memory_allocated(), torch.npu.max_memory_reserved()


gc.disable()  # when cycles are collected depends on how many objects the run makes
if rank := os.environ.get("RANK"):
    torch.npu.set_device(int(rank))
    dist.init_process_group("hccl")
peaks = {name: peaks_of(globals()[name]) for name in sys.argv[1:]}
with open(f"peaks{rank or 0}.json", "w") as file:
    json.dump(peaks, file)
if rank:
    dist.destroy_process_group()
