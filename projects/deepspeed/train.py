"""Train a small Qwen3 under each ZeRO setting, and compare with plain PyTorch on the CPU and with a resumed run."""

import sys
from pathlib import Path

import deepspeed
import torch
import torch.distributed as dist
from transformers import Qwen3Config, Qwen3ForCausalLM

STEPS, SAVED_AT, RANKS = 6, 3, 2
ADAM = {"lr": 1e-3, "weight_decay": 0.01}
ON_HOST = {"device": "cpu", "pin_memory": True}
SHARDED = {"stage": 3, "stage3_param_persistence_threshold": 0}
SETTINGS = {
    "zero2": {"stage": 2},
    "zero2-offload": {"stage": 2, "offload_optimizer": ON_HOST},
    "zero3": SHARDED,
    "zero3-offload": {**SHARDED, "offload_optimizer": ON_HOST, "offload_param": ON_HOST},
}
TOKENS = torch.randint(64, (STEPS, RANKS, 2, 32), generator=torch.Generator().manual_seed(0))


def make_model(seed):
    torch.manual_seed(seed)
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
    config = Qwen3Config(vocab_size=256, hidden_size=64, intermediate_size=128, num_hidden_layers=2, **heads)
    return Qwen3ForCausalLM(config)


def plain_losses():
    model = make_model(0)
    optimiser = torch.optim.AdamW(model.parameters(), **ADAM)
    for batch in TOKENS.flatten(1, 2):
        optimiser.zero_grad()
        (loss := model(batch, labels=batch).loss).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimiser.step()
        yield loss.item()


def make_engine(zero, seed):
    config = {
        "train_micro_batch_size_per_gpu": 2,
        "bf16": {"enabled": True},
        "gradient_clipping": 1.0,
        "optimizer": {"type": "AdamW", "params": ADAM},
        "zero_optimization": {**zero, "reduce_bucket_size": 20_000},
    }
    return deepspeed.initialize(model=make_model(seed), config=config)[0]


def train(engine, batches):
    for batch in batches[:, dist.get_rank()].to(engine.device):
        engine.backward(loss := engine(batch, labels=batch).loss)
        engine.step()
        dist.all_reduce(total := loss.detach().float())
        yield total.item() / RANKS


def main(folder):
    deepspeed.init_distributed()
    assert dist.get_backend() == "hccl"
    expected = list(plain_losses())
    for name, zero in SETTINGS.items():
        engine = make_engine(zero, seed=0)
        losses = list(train(engine, TOKENS[:SAVED_AT]))
        engine.save_checkpoint(folder / name)
        losses += train(engine, TOKENS[SAVED_AT:])
        resumed = make_engine(zero, seed=1)
        resumed.load_checkpoint(folder / name)
        assert list(train(resumed, TOKENS[SAVED_AT:])) == losses[SAVED_AT:], f"{name} resumes with other losses"
        error = max(abs(found - plain) for found, plain in zip(losses, expected))
        assert error < 0.01, f"{name} gives {losses}, and the CPU {expected}"
        if dist.get_rank() == 0:
            print(f"{name}: from {losses[0]:.3f} to {losses[-1]:.3f}, within {error:.4f} of the CPU; resumes exactly")
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
