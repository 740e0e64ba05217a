"""Reward a small Qwen3 for one word, and see that it learns to say it."""

import sys

import torch
from datasets import Dataset
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast, Qwen3Config, Qwen3ForCausalLM
from trl import GRPOConfig, GRPOTrainer

WORDS = ["<end>", "red", "green", "blue", "black", "white", "grey", "pink"]


def share_of_red(completions, **_):
    return [text.split().count("red") / 8 for text in completions]


words = Tokenizer(models.WordLevel({word: number for number, word in enumerate(WORDS)}, unk_token="<end>"))
words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
torch.manual_seed(0)
heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
model = Qwen3ForCausalLM(Qwen3Config(vocab_size=8, hidden_size=64, intermediate_size=128, num_hidden_layers=2, **heads))
settings = GRPOConfig(
    sys.argv[1],
    max_steps=8,
    learning_rate=3e-3,
    per_device_train_batch_size=16,
    max_completion_length=8,
    bf16=True,
    logging_steps=1,
    report_to="none",
)
trainer = GRPOTrainer(
    model,
    share_of_red,
    settings,
    train_dataset=Dataset.from_dict({"prompt": ["green blue", "black"] * 8}),
    processing_class=PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<end>", pad_token="<end>"),
)
trainer.train()
first, *_, last = (entry["reward"] for entry in trainer.state.log_history if "reward" in entry)
assert model.device.type == "npu" and last > 2 * first, (model.device, first, last)
print(f"The reward rises from {first:.2f} to {last:.2f}")
