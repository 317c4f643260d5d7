"""The workloads that pass over each row once, and so are bound by memory."""

from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import numpy as np
import torch

from manyrail import sdk
from manyrail_conformance.perf.workload import WEIGHT_DTYPE, Call, Cost, Setup, Step, Workload


def rms_norm_weights(size: int) -> sdk.NormWeights:
    return sdk.NormWeights("rms", 1e-6, torch.ones(size, dtype=WEIGHT_DTYPE))


@dataclass(frozen=True)
class Embedding(Workload):
    """Reads one row of its table for each token."""

    contract = sdk.Embedding
    num_rows: int
    hidden_size: int

    @property
    def weight_bytes(self) -> int:
        return self.num_rows * self.hidden_size * WEIGHT_DTYPE.itemsize

    def cost(self, setup: Setup, step: Step) -> Cost:
        row_bytes = self.hidden_size * (WEIGHT_DTYPE.itemsize + setup.dtype.itemsize)
        return Cost(step.num_tokens * (setup.ctx.index_dtype.itemsize + row_bytes))

    def arguments(self, setup: Setup) -> tuple[Any, ...]:
        return (setup.random(self.num_rows, self.hidden_size, dtype=WEIGHT_DTYPE),)

    def bind(self, setup: Setup, kernel: Any, step: Step) -> Call:
        ids = np.resize(setup.ctx.rng.permutation(self.num_rows), step.num_tokens)
        return partial(kernel, setup.indices(ids))


@dataclass(frozen=True)
class AddNorm(Workload):
    """Reads a sublayer's output and the residual, and writes their sum and its norm."""

    contract = sdk.AddNorm
    hidden_size: int

    @property
    def weight_bytes(self) -> int:
        return self.hidden_size * WEIGHT_DTYPE.itemsize

    def cost(self, setup: Setup, step: Step) -> Cost:
        row_bytes = self.hidden_size * setup.dtype.itemsize
        return Cost(self.weight_bytes + 4 * step.num_tokens * row_bytes)

    def arguments(self, setup: Setup) -> tuple[Any, ...]:
        return (rms_norm_weights(self.hidden_size),)

    def bind(self, setup: Setup, kernel: Any, step: Step) -> Call:
        x = setup.activations(step.num_tokens, self.hidden_size)
        residual = setup.activations(step.num_tokens, self.hidden_size)
        return lambda: kernel(x, residual)[0]


@dataclass(frozen=True)
class Route(Workload):
    """Chooses each token's experts."""

    contract = sdk.Route
    num_experts: int
    top_k: int

    @property
    def sizes(self) -> dict[str, int]:
        return {"num_experts": self.num_experts, "experts_per_token": self.top_k}

    def cost(self, setup: Setup, step: Step) -> Cost:
        choice_bytes = self.top_k * (setup.ctx.index_dtype.itemsize + torch.float32.itemsize)
        return Cost(step.num_tokens * (self.num_experts * setup.dtype.itemsize + choice_bytes))

    def arguments(self, setup: Setup) -> tuple[Any, ...]:
        return self.top_k, True

    def bind(self, setup: Setup, kernel: Any, step: Step) -> Call:
        logits = setup.activations(step.num_tokens, self.num_experts)
        return lambda: kernel(logits)[1]


@dataclass(frozen=True)
class Sampler(Workload):
    """Draws a token for each sequence, at a temperature of 0.7 and a top-p of 0.9."""

    contract = sdk.Sampler
    in_graph: ClassVar[bool] = False
    vocab_size: int

    @property
    def sizes(self) -> dict[str, int]:
        return {"vocab_size": self.vocab_size}

    def cost(self, setup: Setup, step: Step) -> Cost:
        logit_bytes = self.vocab_size * torch.float32.itemsize
        return Cost(step.num_seqs * (logit_bytes + setup.ctx.index_dtype.itemsize))

    def arguments(self, setup: Setup) -> tuple[Any, ...]:
        return ()

    def bind(self, setup: Setup, kernel: Any, step: Step) -> Call:
        num_rows = step.num_seqs
        # At this scale a few tokens hold most of the probability, as with a real model.
        logits = setup.random(num_rows, self.vocab_size, dtype=torch.float32, scale=4)
        batch = sdk.SamplingBatch(
            temperature=setup.upload(np.full(num_rows, 0.7, np.float32)),
            min_p=setup.upload(np.zeros(num_rows, np.float32)),
            top_k=setup.upload(np.zeros(num_rows, np.int32)),
            top_p=setup.upload(np.full(num_rows, 0.9, np.float32)),
            streams=setup.upload(setup.ctx.rng.integers(2**15, size=(num_rows, 4), dtype=np.int32)),
            all_greedy=False,
            any_filter=True,
        )
        return partial(kernel, logits.to(setup.ctx.platform.device), batch)
