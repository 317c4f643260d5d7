"""Measures how scheduling time, `generate` time and memory grow with the load."""

import json
import logging
import multiprocessing
import resource
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from random import Random

from benchmarks.rounds import interleaved_medians
from manyrail import LLM, SamplingParams
from manyrail.frontend.params import PromptDict
from manyrail.scheduling.kv_cache.group import CacheGroup
from manyrail.scheduling.kv_cache.manager import KVCacheManager
from manyrail.scheduling.policies import POLICIES
from manyrail.scheduling.scheduler import TokenBudgetScheduler
from manyrail.sdk.block_pool import LruBlockPool
from manyrail.sdk.scheduling import Request
from manyrail.sdk.step import ChunkResult, StepResult

VOCAB_SIZE = 256
BLOCK_SIZE = 16
NUM_ROUNDS = 3


def random_tokens(length: int, seed: int) -> list[int]:
    return list(Random(seed).randbytes(length))


def prompt(length: int, seed: int) -> PromptDict:
    return {"prompt_token_ids": random_tokens(length, seed)}


def random_model(folder: Path, num_heads: int, head_size: int, **settings: object) -> LLM:
    config = {
        "model_type": "llama",
        "vocab_size": VOCAB_SIZE,
        "hidden_size": 32,
        "intermediate_size": 32,
        "num_hidden_layers": 2,
        "num_attention_heads": num_heads,
        "num_key_value_heads": num_heads,
        "head_dim": head_size,
        "max_position_embeddings": 8192,
    }
    (folder / "config.json").write_text(json.dumps(config))
    logging.disable(logging.INFO)
    return LLM(
        folder,
        load_format="dummy",
        skip_tokenizer_init=True,
        platform="cpu",
        platform_options={"cpu.threads": 1},
        **settings,
    )


def step_seconds(num_running: int, num_waiting: int, num_steps: int = 128) -> float:
    """The scheduler's mean CPU time per step, while finished requests are replaced."""
    groups = [
        CacheGroup(LruBlockPool(8 * num_running), BLOCK_SIZE, window) for window in (None, 32)
    ]
    scheduler = TokenBudgetScheduler(KVCacheManager(groups), POLICIES["fcfs"], num_running, 2048)
    arrivals = (
        Request(request_id=i, prompt_token_ids=random_tokens(40, i), max_tokens=32 + i % 32)
        for i in range(2**31)
    )
    times = []
    for _ in range(2 * num_steps):
        stats = scheduler.stats()
        num_missing = num_running + num_waiting - stats.num_running - stats.num_waiting
        for _ in range(num_missing):
            scheduler.add(next(arrivals))
        times.append(_timed_step(scheduler))
    return statistics.fmean(times[num_steps:])  # the first half is the warm-up


def _timed_step(scheduler: TokenBudgetScheduler) -> float:
    start = time.process_time()
    plan = scheduler.schedule()
    assert plan is not None
    scheduler.update(StepResult([ChunkResult([0] * chunk.should_sample) for chunk in plan.chunks]))
    return time.process_time() - start


def generate_seconds(folder: Path, num_prompts: int) -> float:
    """The CPU time of one `generate` call on a tiny model, where engine overhead dominates."""
    prompts = [prompt(20, seed) for seed in range(num_prompts)]
    params = SamplingParams(max_tokens=4, temperature=0, ignore_eos=True)
    with random_model(folder, num_heads=1, head_size=16, num_kv_blocks=1024) as llm:
        start = time.process_time()
        llm.generate(prompts, params, use_tqdm=False)
        return time.process_time() - start


def peak_memory_growth_mib(folder: Path, lengths: list[int], token_budget: int) -> list[float]:
    """How much each prompt raises peak resident memory, in MiB.

    The peak never falls, so this needs a new process, and the lengths must ascend.
    """
    settings = {"max_num_batched_tokens": token_budget, "enable_prefix_caching": False}
    peaks = []
    with random_model(folder, num_heads=4, head_size=64, num_kv_blocks=512, **settings) as llm:
        for length in [BLOCK_SIZE, *lengths]:  # the first run loads the libraries
            llm.generate(prompt(length, 0), SamplingParams(max_tokens=1), use_tqdm=False)
            peaks.append(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10)
    return [peak - peaks[0] for peak in peaks[1:]]


def report_scheduling() -> None:
    print("running  us per step: none waiting, 10,000 waiting, and the latter per running request")
    for num_running in (4, 16, 64, 256):
        measurements = {
            "empty queue": partial(step_seconds, num_running, 0),
            "long queue": partial(step_seconds, num_running, 10_000),
        }
        seconds = interleaved_medians(measurements, NUM_ROUNDS)
        empty_us = seconds["empty queue"] * 1e6
        long_us = seconds["long queue"] * 1e6
        print(f"{num_running:7} {empty_us:8.0f} {long_us:8.0f} {long_us / num_running:8.1f}")


def report_generate(folder: Path) -> None:
    measurements = {
        "few": partial(generate_seconds, folder, 2_000),
        "many": partial(generate_seconds, folder, 20_000),
    }
    seconds = interleaved_medians(measurements, NUM_ROUNDS)
    print(
        f"generate: 2,000 prompts in {seconds['few']:.2f} s, 20,000 in {seconds['many']:.2f} s: "
        f"{seconds['many'] / seconds['few']:.1f}x"
    )


def report_memory(folder: Path) -> None:
    lengths = [1000, 2000, 4000, 8000]
    print(f"MiB for prompts of {lengths} tokens")
    for token_budget in (512, 8192):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            sizes = process.submit(peak_memory_growth_mib, folder, lengths, token_budget).result()
        print(f"{token_budget:5} tokens a step:", *(f"{size:6.1f}" for size in sizes))


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        report_memory(Path(name))  # first: a child process starts from its parent's peak
        report_scheduling()
        report_generate(Path(name))


if __name__ == "__main__":
    main()
