"""What a JSON schema costs, beside the same engine writing as many tokens without one."""

import argparse
import itertools
import time
from statistics import median
from typing import Any

from manyrail import LLM, SamplingParams, StructuredOutputsParams

_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_QUESTION = [{"role": "user", "content": "Describe an invented person and two friends, as JSON."}]
_TITLES = (f"person {number}" for number in itertools.count())


def _record(**properties: Any) -> dict[str, Any]:
    closed = {"required": list(properties), "additionalProperties": False}
    return {"type": "object", "properties": properties} | closed


def _new_schema() -> dict[str, Any]:
    """Under a new title each time, so that the time includes checking and compiling it."""
    name, age = {"type": "string", "maxLength": 40}, {"type": "integer", "minimum": 0}
    return {"title": next(_TITLES)} | _record(
        name=name,
        age=age,
        role={"enum": ["student", "teacher", "engineer"]},
        about={"type": "string", "minLength": 40},
        friends={"type": "array", "items": _record(name=name, age=age), "minItems": 2},
    )


def _answer(llm: LLM, params: list[SamplingParams]) -> tuple[float, list[int]]:
    """The seconds, and each answer's length. The prompt is cached, so it dilutes nothing."""
    start = time.perf_counter()
    results = llm.chat([_QUESTION] * len(params), params, use_tqdm=False)
    seconds, outputs = time.perf_counter() - start, [result.outputs[0] for result in results]
    if failed := [output.stop_reason for output in outputs if output.finish_reason == "error"]:
        raise SystemExit(failed[0])
    return seconds, [len(output.token_ids) for output in outputs]


def _guided(size: int, max_tokens: int) -> list[SamplingParams]:
    wanted = StructuredOutputsParams(json=_new_schema())
    return [
        SamplingParams(seed=seed, temperature=0.7, max_tokens=max_tokens, structured_outputs=wanted)
        for seed in range(size)
    ]


def _compare(llm: LLM, size: int, max_tokens: int, turns: int) -> str:
    _, lengths = _answer(llm, _guided(size, max_tokens))  # also loads llguidance, and warms up
    free = [
        SamplingParams(seed=seed, temperature=0.7, max_tokens=length, ignore_eos=True)
        for seed, length in enumerate(lengths)
    ]
    costs, plain = [], []
    for turn in range(turns):
        trials = [("guided", _guided(size, max_tokens)), ("free", free)]
        runs = {name: _answer(llm, params) for name, params in trials[:: 1 if turn % 2 else -1]}
        if runs["guided"][1] != runs["free"][1]:
            raise SystemExit("the two runs differ in length")
        costs.append(runs["guided"][0] / runs["free"][0] - 1)
        plain.append(runs["free"][0] / sum(lengths))
    return (
        f"{median(costs):+.1%} ({min(costs):+.1%} to {max(costs):+.1%}) "
        f"on {median(plain) * 1000:.2f} ms a token; {sum(lengths)} tokens"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", type=int, nargs="+", default=[1, 16])
    parser.add_argument("--turns", type=int, default=19)
    parser.add_argument("--max-tokens", type=int, default=96)
    args = parser.parse_args()
    with LLM(_MODEL) as llm:
        for size in args.sizes:
            print(f"{size} at once: {_compare(llm, size, args.max_tokens, args.turns)}", flush=True)


if __name__ == "__main__":
    main()
