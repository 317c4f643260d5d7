"""Compares one stream's speed with and without speculative decoding.

`--only mtp-cost` instead gives what a step with an MTP head's drafts costs, on random weights.
"""

import argparse
import json
import tempfile
import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks.real_width import SHAPES
from benchmarks.rounds import run_interleaved
from manyrail import LLM, SamplingParams
from manyrail.scheduling.spec_decode.mtp import MtpProposer

_SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_LARGE_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
_CODE = '''def moving_average(values, width):
    """Returns the mean of each run of `width` values."""
    if width < 1 or width > len(values):
        raise ValueError("width must lie between 1 and the number of values")
    total = sum(values[:width])
    means = [total / width]
    for index in range(width, len(values)):
        total += values[index] - values[index - width]
        means.append(total / width)
    return means
'''
_PROMPTS = {
    "quoting": "Rename this function to rolling_mean, and repeat all of it.\n\n"
    f"```python\n{_CODE}```",
    "writing": "Write a short story about a lighthouse keeper who finds a message in a bottle.",
}


@dataclass(frozen=True)
class Scenario:
    """A target model, and how to speculate for it."""

    model: str
    speculative_config: dict[str, Any]


_SCENARIOS = {
    "ngram": Scenario(_SMALL_MODEL, {"method": "ngram", "num_speculative_tokens": 8}),
    "ngram-360M": Scenario(_LARGE_MODEL, {"method": "ngram", "num_speculative_tokens": 8}),
    "draft": Scenario(_LARGE_MODEL, {"model": _SMALL_MODEL, "num_speculative_tokens": 4}),
    "draft-int4": Scenario(
        _LARGE_MODEL, {"model": _SMALL_MODEL, "num_speculative_tokens": 4, "quantization": "int4"}
    ),
}

_MTP_COST = "mtp-cost"
_MTP_MODEL = SHAPES["qwen3.5-0.8b"] | {"dtype": "bfloat16"}


def _generate(llm: LLM, prompt: str, max_tokens: int) -> tuple[float, list[int]]:
    """Returns the seconds and the output tokens. The cache is cold, so prefill is included."""
    llm.reset_prefix_cache()
    params = SamplingParams(temperature=0, max_tokens=max_tokens)
    start = time.perf_counter()
    (result,) = llm.chat([{"role": "user", "content": prompt}], params, use_tqdm=False)
    return time.perf_counter() - start, result.outputs[0].token_ids


def _compare(baseline: LLM, speculative: LLM, prompt: str, max_tokens: int, num_rounds: int) -> str:
    """Describes the speed-up and the acceptance rate on one prompt."""
    core = speculative._require_core()
    before = core.stats()
    # These two runs are also the warm-up, which captures the graphs.
    _, token_ids = _generate(speculative, prompt, max_tokens)
    _, baseline_token_ids = _generate(baseline, prompt, max_tokens)
    if token_ids != baseline_token_ids:
        raise SystemExit("speculation changed the output")
    after = core.stats()
    num_drafted = after.num_draft_tokens - before.num_draft_tokens
    num_accepted = after.num_accepted_tokens - before.num_accepted_tokens

    speed_ups = []
    for round_index in range(num_rounds):
        order = (speculative, baseline) if round_index % 2 else (baseline, speculative)
        seconds = {llm: _generate(llm, prompt, max_tokens)[0] for llm in order}
        speed_ups.append(seconds[baseline] / seconds[speculative])
    return (
        f"{median(speed_ups):.2f}x ({min(speed_ups):.2f} to {max(speed_ups):.2f}); "
        f"{len(token_ids)} tokens, {num_accepted} of {num_drafted} drafts accepted"
    )


def _seconds_per_step(llm: LLM, max_tokens: int) -> float:
    core = llm._require_core()
    num_accepted_before = core.stats().num_accepted_tokens
    params = SamplingParams(temperature=0, max_tokens=max_tokens, ignore_eos=True)
    start = time.perf_counter()
    llm.generate({"prompt_token_ids": [0]}, params, use_tqdm=False)
    seconds = time.perf_counter() - start
    return seconds / (max_tokens - (core.stats().num_accepted_tokens - num_accepted_before))


def _print_mtp_costs(folder: Path, max_tokens: int, num_rounds: int) -> None:
    """Random weights tell nothing of acceptance. A step pays if it yields more than its cost."""
    (folder / "config.json").write_text(json.dumps(_MTP_MODEL))
    MtpProposer.min_acceptance_rate = 0  # so that every step has all its drafts
    new_llm = partial(
        LLM,
        str(folder),
        load_format="dummy",
        skip_tokenizer_init=True,
        max_num_seqs=1,
        max_model_len=1024,
        kv_cache_memory_bytes="512M",
    )
    with new_llm() as baseline:
        for num_drafts in (1, 2, 4):
            config = {"method": "mtp", "num_speculative_tokens": num_drafts}
            with new_llm(speculative_config=config) as speculative:
                measurements = {
                    "plain": partial(_seconds_per_step, baseline, max_tokens),
                    "mtp": partial(_seconds_per_step, speculative, max_tokens),
                }
                seconds = run_interleaved(measurements, 1 + num_rounds)
            pairs = list(zip(seconds["mtp"], seconds["plain"], strict=True))
            costs = [mtp / plain for mtp, plain in pairs[1:]]  # the first round is the warm-up
            print(
                f"{_MTP_COST}, random weights: drafting and verifying {num_drafts} takes "
                f"{median(costs):.2f} plain steps ({min(costs):.2f} to {max(costs):.2f})",
                flush=True,
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=[*_SCENARIOS, _MTP_COST], action="append")
    parser.add_argument("--turns", type=int, default=7, help="the number of rounds")
    parser.add_argument("--max-tokens", type=int, default=128)
    args = parser.parse_args()
    for name in args.only or _SCENARIOS:
        if name == _MTP_COST:
            with tempfile.TemporaryDirectory() as folder:
                _print_mtp_costs(Path(folder), args.max_tokens, args.turns)
            continue
        scenario = _SCENARIOS[name]
        with (
            LLM(scenario.model) as baseline,
            LLM(scenario.model, speculative_config=scenario.speculative_config) as speculative,
        ):
            for label, prompt in _PROMPTS.items():
                result = _compare(baseline, speculative, prompt, args.max_tokens, args.turns)
                print(f"{name}, {label}: {result}", flush=True)


if __name__ == "__main__":
    main()
