"""Compares the transformers backend's throughput with that of transformers' batched `generate`."""

import argparse
import random
import time
from functools import partial
from statistics import median
from typing import Any, NamedTuple

import torch
import transformers

from benchmarks.rounds import describe_ratio, run_interleaved
from benchmarks.workloads import CROWD
from manyrail import LLM, SamplingParams

_TOKEN_IDS = range(1000, 30000)
_PAD_TOKEN_ID = 0


class Request(NamedTuple):
    """A prompt, and how many tokens to generate for it."""

    prompt: list[int]
    max_tokens: int


def _equal_lengths() -> list[Request]:
    """The best case for `generate`, which then pads nothing."""
    return [Request(prompt, CROWD.output_tokens) for prompt in CROWD.prompts()]


def _mixed_lengths() -> list[Request]:
    """The same mean lengths, each drawn uniformly up to twice that."""
    requests = []
    for _ in range(CROWD.requests):
        prompt = random.choices(_TOKEN_IDS, k=random.randrange(1, 2 * CROWD.prompt_tokens))
        requests.append(Request(prompt, random.randrange(1, 2 * CROWD.output_tokens)))
    return requests


def _time_backend(llm: LLM, requests: list[Request]) -> float:
    llm.reset_prefix_cache()
    prompts: list[Any] = [{"prompt_token_ids": request.prompt} for request in requests]
    params = [
        SamplingParams(temperature=0, max_tokens=request.max_tokens, ignore_eos=True)
        for request in requests
    ]
    start = time.perf_counter()
    llm.generate(prompts, params, use_tqdm=False)
    return time.perf_counter() - start


@torch.inference_mode()
def _time_generate(model: Any, requests: list[Request]) -> float:
    """One left-padded batch, which runs until its longest output is done."""
    width = max(len(request.prompt) for request in requests)
    input_ids = torch.tensor(
        [[_PAD_TOKEN_ID] * (width - len(request.prompt)) + request.prompt for request in requests]
    )
    start = time.perf_counter()
    model.generate(
        input_ids,
        attention_mask=(input_ids != _PAD_TOKEN_ID).long(),
        max_new_tokens=max(request.max_tokens for request in requests),
        do_sample=False,
        pad_token_id=_PAD_TOKEN_ID,
    )
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="EleutherAI/pythia-70m")
    parser.add_argument("--dtype", default="float32", help="for both")
    parser.add_argument("--turns", type=int, default=5, help="the number of rounds")
    args = parser.parse_args()
    random.seed(0)

    model: Any = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=args.dtype)
    model.generation_config.eos_token_id = None
    with LLM(args.model, model_impl="transformers", dtype=args.dtype, platform="cpu") as llm:
        print(f"{args.model} in {args.dtype}, on {torch.get_num_threads()} threads")
        workloads = {"equal lengths": _equal_lengths(), "mixed lengths": _mixed_lengths()}
        for name, requests in workloads.items():
            warm_up = [request._replace(max_tokens=2) for request in requests[:2]]
            _time_backend(llm, warm_up)
            _time_generate(model, warm_up)
            seconds = run_interleaved(
                {
                    "backend": partial(_time_backend, llm, requests),
                    "generate": partial(_time_generate, model, requests),
                },
                args.turns,
            )
            _report(name, sum(request.max_tokens for request in requests), seconds)


def _report(name: str, num_tokens: int, seconds: dict[str, list[float]]) -> None:
    ratio = describe_ratio(seconds["generate"], seconds["backend"])
    speeds = ", ".join(f"{who} {num_tokens / median(each):.0f}" for who, each in seconds.items())
    print(f"{name}: {ratio}; output tokens/s: {speeds}", flush=True)


if __name__ == "__main__":
    main()
