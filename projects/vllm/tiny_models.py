"""Write tiny models with random weights into a folder: qwen3, qwen3-moe, deepseek-v3 and w8a8."""

import json
import shutil
import sys
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file

SHARED = {
    "vocab_size": 512,
    "hidden_size": 256,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "max_position_embeddings": 512,
    "initializer_range": 0.06,
    "bos_token_id": None,
    "eos_token_id": None,
}
QWEN = {**SHARED, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 128}
CONFIGS = {
    "qwen3": transformers.Qwen3Config(**QWEN),
    "qwen3-moe": transformers.Qwen3MoeConfig(
        **QWEN, num_experts=8, num_experts_per_tok=2, moe_intermediate_size=128, norm_topk_prob=True
    ),
    # The sizes of the latent attention are the real model's, for the chip takes no others.
    "deepseek-v3": transformers.DeepseekV3Config(
        **SHARED,
        num_attention_heads=4,
        num_key_value_heads=4,
        q_lora_rank=128,
        first_k_dense_replace=1,
        n_routed_experts=8,
        num_experts_per_tok=2,
        n_group=2,
        topk_group=1,
        moe_intermediate_size=128,
        topk_method="noaux_tc",
        scoring_func="sigmoid",
    ),
}


def input_ranges(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    """The largest input of each linear layer, over some random text."""
    ranges = {}
    for name, layer in model.named_modules():
        if isinstance(layer, torch.nn.Linear):
            layer.register_forward_pre_hook(lambda _, inputs, name=name: ranges.update({name: inputs[0].abs().max()}))
    model(torch.randint(512, (4, 64)))
    return ranges


def quantise(source: Path, target: Path, ranges: dict[str, torch.Tensor]) -> None:
    """ModelSlim's form for bfloat16: fixed scales for the attention's inputs, and one a token for the experts'."""
    tensors, kinds = {}, {}
    for name, weight in load_file(source / "model.safetensors").items():
        layer, _, part = name.rpartition(".")
        parts, kind = {part: weight}, "FLOAT"
        if layer.endswith("_proj"):
            scale = (weight.abs().amax(1, keepdim=True) / 127).bfloat16()
            codes = (weight / scale).round().clamp(-127, 127).to(torch.int8)
            parts, kind = {"weight": codes, "weight_scale": scale, "weight_offset": scale * 0}, "W8A8_DYNAMIC"
            if "self_attn" in layer:
                step, kind = (ranges[layer] / 127).bfloat16().view(1), "W8A8"
                parts["input_scale"], parts["input_offset"] = step, torch.zeros(1, dtype=torch.int8)
                parts["deq_scale"] = scale.flatten().float() * step.float()
                parts["quant_bias"] = torch.zeros(len(codes), dtype=torch.int32)
        tensors |= {f"{layer}.{part}": tensor for part, tensor in parts.items()}
        kinds |= {f"{layer}.{part}": kind for part in parts}
    shutil.copytree(source, target, dirs_exist_ok=True)
    save_file(tensors, target / "model.safetensors")
    (target / "quant_model_description.json").write_text(json.dumps(kinds))


@torch.no_grad()
def main(folder: Path) -> None:
    for name, config in CONFIGS.items():
        torch.manual_seed(0)
        model = transformers.AutoModelForCausalLM.from_config(config)
        for key, tensor in model.state_dict().items():  # so that leaving out a norm's weight or a bias shows
            tensor.copy_(
                (tensor + 0.1 * torch.randn_like(tensor) if "norm" in key or "bias" in key else tensor).bfloat16()
            )
        model.save_pretrained(folder / name)
        if name == "qwen3-moe":
            quantise(folder / name, folder / "w8a8", input_ranges(model))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
