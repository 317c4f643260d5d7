"""An engine's process. It answers each line, `time SCENARIO` or `count SCENARIO`, with a number.

This module also runs against earlier commits.
"""

import gc
import json
import logging
import sys
import tempfile
import time
from pathlib import Path
from random import Random
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.host_time.null_platform import MAX_NUM_SEQS, VOCAB_SIZE, NullPlatform
from benchmarks.host_time.scenarios import SCENARIOS, Scenario
from manyrail import LLM
from manyrail.sdk.scheduling import Request
from manyrail.sdk.step import SamplingSpec

_PROMPT_LENGTH = 1000
_NUM_KV_BLOCKS = 32_768
_NUM_WARM_UP_STEPS = 4
_NUM_COUNTED_STEPS = 4
# Llama-3-8B's layers, heads and vocabulary. Its widths would only give the device more to do.
_CONFIG = {
    "model_type": "llama",
    "dtype": "bfloat16",
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": VOCAB_SIZE,
    "max_position_embeddings": 131072,
    "hidden_size": 32,
    "intermediate_size": 32,
    "head_dim": 4,
    "tie_word_embeddings": True,
}


class TorchCallCounter(TorchDispatchMode):
    """Counts the calls that give a device work: all but views and allocations."""

    num_calls = 0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **kwargs or {})
        is_view = op.is_view and (result is args[0] or op.overloadpacket is not torch.ops.aten.to)
        if not is_view and "empty" not in op.name():
            self.num_calls += 1
        return result


class DecodingEngine:
    """An engine whose sequences have all finished their prompts, and never end."""

    def __init__(self, scenario: Scenario, folder: Path) -> None:
        self.scenario = scenario
        (folder / "config.json").write_text(json.dumps(_CONFIG))
        self.llm = LLM(
            folder,
            platform="null",
            load_format="dummy",
            skip_tokenizer_init=True,
            max_model_len=scenario.max_model_len,
            max_num_seqs=MAX_NUM_SEQS,
            max_num_batched_tokens=2 * _PROMPT_LENGTH * scenario.num_seqs,  # all start together
            num_kv_blocks=_NUM_KV_BLOCKS,
            **scenario.settings,
        )
        gc.collect()
        gc.freeze()  # as a server's engine does
        self.core: Any = self.llm._core
        add_request = getattr(
            self.core, "add_request" if hasattr(self.core, "add_request") else "add"
        )
        for index in range(scenario.num_seqs):
            add_request(_request(index, scenario))
        self._decode(_NUM_WARM_UP_STEPS)

    def step_ms(self) -> float:
        """The mean CPU time of a step, over one round."""
        num_steps = self.scenario.steps_per_round
        start = time.process_time()
        self._decode(num_steps)
        return (time.process_time() - start) / num_steps * 1e3

    def launches_per_step(self) -> float:
        """Triton's launches and torch's calls, outside any graph."""
        NullPlatform.num_launches = 0
        with TorchCallCounter() as counter:  # type: ignore[no-untyped-call]
            self._decode(_NUM_COUNTED_STEPS)
        num_launches: int = NullPlatform.num_launches + counter.num_calls
        return num_launches / _NUM_COUNTED_STEPS

    def _decode(self, num_steps: int) -> None:
        for _ in range(num_steps):
            updates = self.core.step() or self.core.step()  # a call may only launch its step
            if len(updates) != self.scenario.num_seqs or updates[0].finish_reason:
                raise RuntimeError(f"not every sequence decoded: {updates[:1]}")


def _request(index: int, scenario: Scenario) -> Request:
    # The lengths differ, so that the sequences take their new blocks in different steps.
    prompt = Random(index).choices(range(VOCAB_SIZE), k=_PROMPT_LENGTH + index % 64)
    return Request(
        request_id=index,
        prompt_token_ids=prompt,
        max_tokens=scenario.max_model_len - len(prompt),
        sampling=SamplingSpec(temperature=1.0, seed=index, **scenario.sampling),
    )


def main() -> None:
    logging.disable(logging.INFO)
    torch.set_num_threads(1)
    engine = None
    with tempfile.TemporaryDirectory() as folder:
        for line in sys.stdin:
            command, name = line.split()
            scenario = SCENARIOS[name]
            if engine and engine.scenario is not scenario:
                gc.unfreeze()
                engine.llm.close()
                engine = None
            engine = engine or DecodingEngine(scenario, Path(folder))
            measure = engine.step_ms if command == "time" else engine.launches_per_step
            print(measure(), flush=True)


if __name__ == "__main__":
    main()
