"""Three steps of ZeRO-3 with recomputation, on a small Qwen3 or, given `8B`, on one of that size."""

import sys

import deepspeed
import torch
from transformers import Qwen3Config, Qwen3ForCausalLM

FIELDS = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
*sizes, length = (151936, 4096, 12288, 36, 32, 4096) if sys.argv[1:] == ["8B"] else (512, 128, 256, 2, 8, 64)
config = {
    "train_micro_batch_size_per_gpu": 1,
    "bf16": {"enabled": True},
    "gradient_clipping": 1.0,
    "optimizer": {"type": "AdamW", "params": {"lr": 1e-5}},
    "zero_optimization": {"stage": 3, "overlap_comm": True, "reduce_bucket_size": 8 * sizes[1] ** 2},
}
config["zero_optimization"]["stage3_param_persistence_threshold"] = sizes[1]

deepspeed.init_distributed()
with deepspeed.zero.Init(config_dict_or_path=config):
    model = Qwen3ForCausalLM(Qwen3Config(**dict(zip(FIELDS, sizes)), num_key_value_heads=8, use_cache=False))
model.gradient_checkpointing_enable()
engine = deepspeed.initialize(model=model, config=config)[0]
for _ in range(3):
    tokens = torch.randint(sizes[0], (1, length)).to(engine.device)
    engine.backward(engine(tokens, labels=tokens).loss)
    engine.step()
