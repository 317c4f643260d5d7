"""Runs one step of a model again and again, with and without tracing."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from benchmarks.cores.probe import Call, Probe
from benchmarks.cores.trace import Phase, fastest, read_trace, seconds_per_event
from manyrail import LLM
from manyrail.sdk.step import Chunk, NewSequence, SamplingSpec, StepPlan
from manyrail.utils.numbers import ceil_div


@dataclass(frozen=True)
class Step:
    """A step of equal sequences, each of which has `context` tokens at its end."""

    num_sequences: int
    new_tokens: int
    context: int


class Kernel(NamedTuple):
    """One traced call of a kernel."""

    name: str
    read_bytes: int
    """Of weights or of the KV cache."""
    phases: list[Phase]


class Timing(NamedTuple):
    """The times of a step that was not traced."""

    kernel_seconds: float
    python_seconds: list[float]
    """Before each parallel region, and after the last."""


class StepRunner:
    """Gives an engine's worker the same plan each time, over a cache of random keys and values."""

    def __init__(self, llm: LLM) -> None:
        core: Any = llm._core
        self._worker = core.executor.worker
        # The checkpoint's last layer stands for many, so it must compute every token too.
        self._worker.runner._can_skip_unsampled_tokens = lambda _inputs, _uploads: False
        (self._cache,) = self._worker._model.caches
        runtime = self._worker.platform.kernels().shared
        self.probe = runtime.library = Probe(runtime.library)

    def prepare(self, step: Step) -> None:
        spec = self._cache.spec
        num_blocks = ceil_div(step.context, spec.block_size)
        contents = torch.randn(num_blocks, *spec.block_shape).to(spec.cache_dtype)
        rng = random.Random(0)
        sequences = []
        chunks = []
        for row in range(step.num_sequences):
            blocks = list(range(row * num_blocks, (row + 1) * num_blocks))
            with torch.inference_mode():
                self._cache.import_blocks(blocks, contents)
            token_ids = rng.choices(range(self._worker._model.vocab_size), k=step.context)
            start = step.context - step.new_tokens
            sequences.append(NewSequence(row, token_ids, step.context, SamplingSpec()))
            chunks.append(Chunk(row, start, token_ids[start:], [blocks], True, []))
        total_blocks = step.num_sequences * num_blocks
        self._layer_cache_bytes = total_blocks * self._cache.bytes_per_block // spec.num_layers

        self._plan = StepPlan(sequences, chunks)
        self._run(1)  # which may capture a graph
        self._plan = StepPlan([], chunks)

    def time(self, num_threads: int) -> Timing:
        self._run(num_threads)
        return Timing(self.probe.native_seconds, self.probe.python_seconds)

    def trace(self, num_threads: int) -> list[Kernel]:
        event_seconds = seconds_per_event(self.probe.library)
        self.probe.library.start_tracing()
        self._run(num_threads)
        phases = read_trace(self.probe.library.stop_tracing(), event_seconds)
        return [
            Kernel(call.name, self._read_bytes(call), own)
            for call, own in zip(self.probe.calls, phases, strict=True)
        ]

    def _run(self, num_threads: int) -> None:
        self.probe.reset()
        self.probe.num_threads = num_threads
        self._worker.forward(self._plan)
        self._worker.sample({})()
        self.probe.end_python_time()

    def _read_bytes(self, call: Call) -> int:
        return int(self._layer_cache_bytes) if call.name == "attend" else call.weight_bytes


def fastest_kernels(runs: Sequence[list[Kernel]]) -> list[Kernel]:
    """Merges several traces of a step, to remove interrupts and cold starts."""
    return [
        same[0]._replace(phases=fastest([kernel.phases for kernel in same]))
        for same in zip(*runs, strict=True)
    ]
