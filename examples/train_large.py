"""Train a full-size model from transformers, on one card or with FSDP2 on many. Nothing here knows of npusim.

npusim size --ranks 8 --steps 2 examples/train_large.py
"""

import argparse
import os

import torch
import torch.distributed as dist
from transformers import AutoConfig, AutoModelForCausalLM

import torch_npu  # noqa: F401

_FIELDS = "model_type", "num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads", "vocab_size"
MODELS = {
    "qwen3-8b": ("qwen3", 36, 4096, 12288, 32, 151936),
    "llama3-8b": ("llama", 32, 4096, 14336, 32, 128256),
    "llama3-70b": ("llama", 80, 8192, 28672, 64, 128256),
}


def build(name: str, dtype: torch.dtype) -> torch.nn.Module:
    config = AutoConfig.for_model(**dict(zip(_FIELDS, MODELS[name])), num_key_value_heads=8, use_cache=False)
    return AutoModelForCausalLM.from_config(config, dtype=dtype)


def shard(model: torch.nn.Module) -> None:
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    torch.npu.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("hccl")
    for module in (*model.model.layers, model):
        fully_shard(module, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", choices=MODELS, default="qwen3-8b")
    parser.add_argument("--tokens", type=int, default=4096, help="in each rank's batch")
    parser.add_argument("--recompute", action="store_true", help="recompute each layer's activations in backward")
    options = parser.parse_args()

    is_sharded = "LOCAL_RANK" in os.environ
    model = build(options.model, torch.float32 if is_sharded else torch.bfloat16)
    if options.recompute:
        model.gradient_checkpointing_enable()
    shard(model) if is_sharded else model.to("npu")
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
    for step in range(1000):
        tokens = torch.randint(model.config.vocab_size, (1, options.tokens)).to("npu")
        loss = model(tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if os.environ.get("RANK", "0") == "0":
            print(f"step {step}: loss {loss.item():.3f}")


if __name__ == "__main__":
    main()
