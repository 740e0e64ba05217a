"""What transformers computes on the CPU in float32, to judge vLLM's output by."""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS = ("What is the capital of France?", "Write a Python function that adds two numbers.", "Why is the sky blue?")
# On an Arm host, vllm-ascend would otherwise pin the machine's cores and interrupts.
LEAVE_THE_HOST_ALONE = {"enable_cpu_binding": False}


def chat_prompts() -> list[list[int]]:
    tokenizer = AutoTokenizer.from_pretrained(SMOL)
    chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
    return tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=False)


@torch.inference_mode()
def log_probabilities(model: str, prompts: list[list[int]], answers: list[list[int]]) -> torch.Tensor:
    """A row for each token of the answers, given all that comes before it."""
    network = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    rows = [
        network(torch.tensor([prompt + answer])).logits[0, len(prompt) - 1 : -1]
        for prompt, answer in zip(prompts, answers)
    ]
    return torch.cat(rows).log_softmax(1)


def compare(
    model: str, prompts: list[list[int]], answers: list[list[int]], scores: list[float], *, exact: bool
) -> None:
    """Exit with an error unless the answers are transformers' own.

    Rounding settles near ties another way, and models with random weights have many. So unless `exact`, only the
    log-probabilities must agree.
    """
    expected = log_probabilities(model, prompts, answers)
    tokens = torch.tensor([token for answer in answers for token in answer])
    chosen, same = expected.gather(1, tokens[:, None])[:, 0], int((expected.argmax(1) == tokens).sum())
    error, gap = float((chosen - torch.tensor(scores)).abs().mean()), float((expected.amax(1) - chosen).max())
    print(
        f"RESULT: {same} of {len(tokens)} greedy tokens are transformers', and the others within {gap:.4f} of its best"
    )
    print(f"RESULT: log-probabilities differ by {error:.4f} on average")
    if not error < 0.1 or (exact and same < len(tokens)):
        raise SystemExit("vLLM and transformers disagree")
