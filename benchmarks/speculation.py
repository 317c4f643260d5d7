"""One stream with speculation, beside the same model without it."""

import argparse
import time
from dataclasses import dataclass
from statistics import median
from typing import Any

from manyrail import LLM, SamplingParams

_SMALL, _LARGE = (f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M"))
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
_TASKS = {
    "quoting": "Rename this function to rolling_mean, and repeat all of it.\n\n"
    f"```python\n{_CODE}```",
    "writing": "Write a short story about a lighthouse keeper who finds a message in a bottle.",
}


@dataclass(frozen=True)
class Trial:
    model: str
    config: dict[str, Any]


_TRIALS = {
    "ngram": Trial(_SMALL, {"method": "ngram", "num_speculative_tokens": 8}),
    "ngram-360M": Trial(_LARGE, {"method": "ngram", "num_speculative_tokens": 8}),
    "draft": Trial(_LARGE, {"model": _SMALL, "num_speculative_tokens": 4}),
    "draft-int4": Trial(
        _LARGE, {"model": _SMALL, "num_speculative_tokens": 4, "quantization": "int4"}
    ),
}


def _answer(llm: LLM, task: str, max_tokens: int) -> tuple[float, list[int]]:
    """From a cold cache, so the time includes the prompt."""
    llm.reset_prefix_cache()
    params, start = SamplingParams(temperature=0, max_tokens=max_tokens), time.perf_counter()
    (result,) = llm.chat([{"role": "user", "content": task}], params, use_tqdm=False)
    return time.perf_counter() - start, result.outputs[0].token_ids


def _compare(plain: LLM, guessing: LLM, task: str, max_tokens: int, turns: int) -> str:
    core = guessing._open_core()
    before = core.stats()
    tokens = _answer(guessing, task, max_tokens)[1]  # these two also record their steps
    if _answer(plain, task, max_tokens)[1] != tokens:
        raise SystemExit("speculation changed the output")
    drafted = core.stats().num_draft_tokens - before.num_draft_tokens
    accepted = core.stats().num_accepted_tokens - before.num_accepted_tokens
    ratios = []
    for turn in range(turns):
        order = (guessing, plain) if turn % 2 else (plain, guessing)
        seconds = {llm: _answer(llm, task, max_tokens)[0] for llm in order}
        ratios.append(seconds[plain] / seconds[guessing])
    return (
        f"{median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f}); "
        f"{len(tokens)} tokens, {accepted} of {drafted} drafts accepted"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=_TRIALS, action="append")
    parser.add_argument("--turns", type=int, default=7)
    parser.add_argument("--max-tokens", type=int, default=128)
    args = parser.parse_args()
    for name in args.only or _TRIALS:
        trial = _TRIALS[name]
        with LLM(trial.model) as plain, LLM(trial.model, speculative_config=trial.config) as other:
            for label, task in _TASKS.items():
                result = _compare(plain, other, task, args.max_tokens, args.turns)
                print(f"{name}, {label}: {result}", flush=True)


if __name__ == "__main__":
    main()
