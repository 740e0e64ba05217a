"""Start `vllm serve` on loopback, chat through the OpenAI client, and compare with transformers."""

import json
import socket
import subprocess
import sys
import time

import openai
import reference


def wait_until_ready(client: openai.OpenAI, server: subprocess.Popen) -> None:
    while server.poll() is None:
        try:
            client.models.list()
            return
        except openai.APIConnectionError:
            time.sleep(2)
    raise SystemExit(f"vllm serve ended with the status {server.returncode}")


def main() -> None:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        host, port = probe.getsockname()
    options = ["--host", host, "--port", str(port), "--dtype", "float16"]
    options += ["--max-num-seqs", "4", "--max-num-batched-tokens", "256", *sys.argv[1:]]  # for a quick start
    command = ["vllm", "serve", reference.SMOL, "--additional-config", json.dumps(reference.LEAVE_THE_HOST_ALONE)]
    client = openai.OpenAI(base_url=f"http://{host}:{port}/v1", api_key="unused", max_retries=0)
    with subprocess.Popen(command + options) as server:
        try:
            wait_until_ready(client, server)
            replies = [
                client.chat.completions.create(
                    model=reference.SMOL,
                    messages=[{"role": "user", "content": question}],
                    temperature=0,
                    max_tokens=16,
                    logprobs=True,
                    extra_body={"return_token_ids": True},
                ).choices[0]
                for question in reference.QUESTIONS
            ]
        finally:
            server.terminate()
    print(*(reply.message.content for reply in replies), sep="\n")
    scores = [token.logprob for reply in replies for token in reply.logprobs.content]
    answers = [reply.token_ids for reply in replies]
    reference.compare(reference.SMOL, reference.chat_prompts(), answers, scores, exact=True)


if __name__ == "__main__":
    main()
