"""SmolLM2's tokens a second under vLLM on npusim, beside transformers on the plain CPU: eager, and after warm-up.

Run it with `npusim run`, in the environment that projects/vllm/run.sh makes.
"""

import argparse
import os
import statistics
import time
from collections.abc import Callable

os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"  # so that this process's clock counts the engine's work

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer
from vllm import LLM, SamplingParams

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def seconds(work: Callable[[], object]) -> float:
    """With one thread it is CPU time, which a busy machine changes little."""
    clock = time.process_time if torch.get_num_threads() == 1 else time.perf_counter
    start = clock()
    work()
    return clock() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dtype", default="bfloat16", choices=("bfloat16", "float16"))
    parser.add_argument("--tokens", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    count = arguments.tokens

    prompt = AutoTokenizer.from_pretrained(MODEL)("The capital of France is", return_tensors="pt")
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=arguments.dtype)
    # The limits shorten the start-up, which is not timed.
    limits = {"max_num_seqs": 4, "max_num_batched_tokens": 256, "additional_config": {"enable_cpu_binding": False}}
    llm = LLM(MODEL, dtype=arguments.dtype, enforce_eager=True, **limits)
    greedy = SamplingParams(temperature=0, max_tokens=count, ignore_eos=True)

    def on_cpu() -> None:
        model.generate(**prompt, do_sample=False, min_new_tokens=count, max_new_tokens=count)

    def on_npu() -> None:
        llm.generate({"prompt_token_ids": prompt.input_ids[0].tolist()}, greedy, use_tqdm=False)

    _warm_up, *rounds = [(seconds(on_cpu), seconds(on_npu)) for _ in range(1 + arguments.rounds)]
    plain, simulated = (count / statistics.median(times) for times in zip(*rounds))
    ratio = statistics.median(cpu / npu for cpu, npu in rounds)
    print(f"{arguments.dtype}, {torch.get_num_threads()} threads, {count} tokens, median of {len(rounds)} rounds")
    print(f"tokens a second: transformers on the CPU {plain:.1f}, vLLM on npusim {simulated:.1f}, ratio {ratio:.2f}")


if __name__ == "__main__":
    main()
