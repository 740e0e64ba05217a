"""Generate greedily with vLLM, and compare with transformers."""

import argparse

import reference
import torch
from vllm import LLM, SamplingParams


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=reference.SMOL, help="SmolLM2, or a folder from tiny_models.py")
    parser.add_argument("--float-model", help="what to compare a quantised model with")
    parser.add_argument("--dtype", default="float16")
    parser.add_argument("--cards", type=int, default=1)
    parser.add_argument("--expert-parallel", action="store_true")
    parser.add_argument("--eager", action="store_true")
    parser.add_argument("--full-batch", action="store_true", help="keep vLLM's limits on a batch; the start is slow")
    arguments = parser.parse_args()

    options = {} if arguments.full_batch else {"max_num_seqs": 4, "max_num_batched_tokens": 256}
    if arguments.model == reference.SMOL:
        prompts = reference.chat_prompts()
    else:  # the longest prompt spans two cache blocks
        random = torch.Generator().manual_seed(0)
        prompts = [torch.randint(512, (length,), generator=random).tolist() for length in (5, 33, 140)]
        options["skip_tokenizer_init"] = True
    llm = LLM(
        arguments.model,
        dtype=arguments.dtype,
        tensor_parallel_size=arguments.cards,
        enable_expert_parallel=arguments.expert_parallel,
        enforce_eager=arguments.eager,
        additional_config=reference.LEAVE_THE_HOST_ALONE,
        **options,
    )
    greedy = SamplingParams(temperature=0, max_tokens=16, logprobs=0)
    outputs = [result.outputs[0] for result in llm.generate([{"prompt_token_ids": ids} for ids in prompts], greedy)]
    answers = [list(output.token_ids) for output in outputs]
    scores = [step[token].logprob for output in outputs for token, step in zip(output.token_ids, output.logprobs)]
    exact = arguments.dtype == "float16" and arguments.model == reference.SMOL
    reference.compare(arguments.float_model or arguments.model, prompts, answers, scores, exact=exact)


if __name__ == "__main__":
    main()
