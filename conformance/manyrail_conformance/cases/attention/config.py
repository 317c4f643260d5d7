"""What the shared checks need to know about an op with a paged cache."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor

from manyrail import sdk
from manyrail_conformance.cases.attention.sequences import Chunk, TokenSequence, random_selection
from manyrail_conformance.harness.context import CaseContext, torch_dtype

STALE_VALUE_SCALE = 1000.0  # so that the least attention to a stale slot shows


class LayerInputs(NamedTuple):
    """One layer's arguments in a step, on the device."""

    queries: Sequence[Tensor]
    written: Sequence[Tensor]
    selection: Tensor | None
    key_ends: sdk.KeyEnds | None


class Sparsity(NamedTuple):
    """What a query of sparse attention selects."""

    shape: tuple[int, ...]
    """Of one token's selection. It ends in `top_k`."""
    span: int = 1
    """The entries in one choice."""


class Sample(NamedTuple):
    """One token of a large step, and the entries that it sees, among which many are equal."""

    label: str
    queries: Sequence[Tensor]
    """Each is `[layers, ...]`."""
    rows: Tensor
    """The distinct entries, as `[rows, layers, ...]`."""
    visible: Sequence[Tensor]
    """The row of each entry that it sees, in order: for each KV head, or once for all."""
    is_hay: Tensor
    """`[rows]`: those with the one key that every query scores far below all others."""

    def counts(self) -> Tensor:
        """How often it sees each row."""
        return torch.stack([rows.bincount(minlength=len(self.rows)) for rows in self.visible])


@dataclass(frozen=True, kw_only=True)
class CacheConfig(ABC):
    """The kernel that a case builds: how to make its inputs, call it and judge its output."""

    contract: ClassVar[type[sdk.PagedCache]]
    slot_axis: ClassVar[int] = 1
    """The axis of the spec's `block_shape` that counts a block's entries."""

    group: str
    """How the ids of its cases begin."""
    dtype: str
    cache_dtype: str
    block_size: int
    num_layers: int = 1
    num_heads: int = 4
    allow_bfloat16: bool = False
    tokens_per_entry: int = 1
    """If more than 1, only the last token of each such span is cached."""

    @abstractmethod
    def spec(self) -> sdk.CacheSpec: ...

    @abstractmethod
    def make_sequence(self, ctx: CaseContext, length: int) -> TokenSequence: ...

    @abstractmethod
    def read(self, kernel: Any, layer: int, inputs: LayerInputs) -> Tensor:
        """Calls the method that reads the cache."""

    @abstractmethod
    def output_shape(self) -> tuple[int, ...]:
        """The shape of what `read` returns for one token."""

    @abstractmethod
    def formula(self, chunk: Chunk, cached: Tensor, dtype: torch.dtype) -> Tensor:
        """The oracle's result, as `[layers, tokens, ...]`.

        `cached` is the sequence's `cache_rows` up to the chunk's end. They are rounded as the
        cache holds them, so that this rounding hides no error.
        """

    @abstractmethod
    def sample_formula(self, sample: Sample, dtype: torch.dtype) -> Tensor:
        """The oracle's result for one token, as `[layers, ...]`."""

    @abstractmethod
    def key_shape(self) -> tuple[int, int]:
        """The number of KV heads, and the features of a key."""

    def head_sizes(self) -> dict[str, int]:
        """By the axes of `sdk.Limits`."""
        num_kv_heads, head_size = self.key_shape()
        return {
            "num_heads": self.num_heads,
            "num_kv_heads": num_kv_heads,
            "heads_per_kv_head": self.num_heads // num_kv_heads,
            "head_size": head_size,
        }

    def keys(self, rows: Tensor) -> Tensor:
        """A view of the keys in `cache_rows`, as `[entries, layers, *key_shape]`."""
        return rows[:, :, None]

    def query_arguments(self, ctx: CaseContext, query: Tensor) -> tuple[Tensor, ...]:
        """A sequence's `queries`, given `[layers, length, heads, features of a key]`."""
        return (query,)

    def key_ends(self, ctx: CaseContext, length: int) -> np.ndarray | None:
        """A sequence's `key_ends`."""
        return None

    def sparsity(self) -> Sparsity | None:
        return None

    def choices(self) -> Sparsity | None:
        """What a query selects, be it as an indexer or to attend to."""
        return self.sparsity()

    def output_dtype(self, ctx: CaseContext) -> torch.dtype:
        return torch_dtype(self.dtype)

    def build(self, ctx: CaseContext) -> Any:
        """A kernel that is ready for `allocate`."""
        return ctx.build_kernel(
            torch_dtype(self.dtype), self.contract, self.spec(), allow_bfloat16=self.allow_bfloat16
        )

    def cache_rows(self, chunk: Chunk) -> Tensor:
        """What a chunk's slots are to hold, unrounded, as `[entries, layers, ...]`."""
        rows = torch.cat(chunk.written, dim=2).transpose(0, 1)
        return rows[chunk.span_ends(self.tokens_per_entry)]

    def stale_blocks(self, ctx: CaseContext, num_blocks: int) -> Tensor:
        """Garbage in float32, for the slots that no sequence has written."""
        shape = (num_blocks, *self.spec().block_shape)
        return ctx.randn(*shape, dtype=torch.float32, scale=STALE_VALUE_SCALE)

    def selection(self, chunk: Chunk) -> Tensor | None:
        """What sparse attention is to read, as `[layers, tokens, ..., top_k]`."""
        sparsity = self.sparsity()
        if sparsity is None:
            return None
        *heads, top_k = sparsity.shape
        is_pooled = self.tokens_per_entry > 1
        span = sparsity.span * self.tokens_per_entry
        selection = random_selection(chunk, math.prod(heads), top_k, span, only_complete=is_pooled)
        return selection.view(*selection.shape[:2], *sparsity.shape)

    def forward(self, kernel: Any, layers: Sequence[LayerInputs]) -> list[Tensor]:
        """Makes the calls of one step, and returns each layer's output."""
        outputs = []
        for layer, inputs in enumerate(layers):
            kernel.write(layer, *inputs.written)
            outputs.append(self.read(kernel, layer, inputs))
        return outputs

    def check(
        self,
        ctx: CaseContext,
        chunks: Sequence[Chunk],
        cached: Sequence[Tensor],
        outputs: Sequence[Tensor],
    ) -> None:
        """Fails the case unless each chunk's output is right."""

        # All chunks are compared at once: one decode is too few values to set a tolerance by.
        def formula(dtype: torch.dtype) -> Tensor:
            pairs = zip(chunks, cached, strict=True)
            return torch.cat([self.formula(chunk, rows, dtype) for chunk, rows in pairs], dim=1)

        exact = formula(torch.float64)
        actual = torch.cat(list(outputs), dim=1).view(exact.shape)
        ranges = " ".join(f"{chunk.start}:{chunk.end}" for chunk in chunks)
        self._compare(ctx, ranges, actual, exact, formula(torch_dtype(self.dtype)))

    def check_samples(self, ctx: CaseContext, samples: Sequence[Sample], outputs: Tensor) -> None:
        """Fails the case unless `outputs`, `[layers, samples, ...]`, are right."""

        def formula(dtype: torch.dtype) -> Tensor:
            return torch.stack([self.sample_formula(sample, dtype) for sample in samples], dim=1)

        exact = formula(torch.float64)
        labels = ", ".join(sample.label for sample in samples)
        baseline = formula(torch_dtype(self.dtype))
        self._compare(ctx, labels, outputs.view(exact.shape), exact, baseline)

    def _compare(
        self, ctx: CaseContext, ranges: str, actual: Tensor, exact: Tensor, baseline: Tensor
    ) -> None:
        ctx.expect_close(f"[layer, token, head, feature] of {ranges}", actual, exact, baseline)
