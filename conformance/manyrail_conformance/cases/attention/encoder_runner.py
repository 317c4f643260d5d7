"""Runs an encoder's attention on packed sequences, and compares its output with the oracle's."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from manyrail import sdk
from manyrail_conformance.cases.attention.sequences import queries_focused_on
from manyrail_conformance.cases.large_caches import FarRows, Replay, sample_indices
from manyrail_conformance.harness.context import CaseContext, torch_dtype
from manyrail_conformance.harness.guarded_input import GuardedInput
from manyrail_conformance.oracle.encoder_attention import encoder_attention

Layout = Literal["fused", "dense", "rotated", "far"]
"""Views of one projection, three contiguous tensors, only the values left as a view, or views of
`FarRows`.
"""

_MAX_CHECKED_QUERIES = 300
_MAX_CHECKED_SCORES = 1_300_000  # of one head and sequence
_MAX_CHECKED_SEQUENCES = 70


@dataclass(frozen=True, kw_only=True)
class EncoderConfig:
    """The kernel that a case builds."""

    dtype: str
    num_heads: int = 2
    num_kv_heads: int = 2
    head_size: int = 64
    scale_factor: float = 1.0
    """Multiplies the usual scale, `head_size ** -0.5`."""
    max_distance: int | None = None
    bias_reach: int | None = None
    allow_bfloat16: bool = False

    def spec(self) -> sdk.EncoderAttentionSpec:
        return sdk.EncoderAttentionSpec(
            num_heads=self.num_heads,
            num_kv_heads=self.num_kv_heads,
            head_size=self.head_size,
            scale=self.scale_factor * self.head_size**-0.5,
            max_distance=self.max_distance,
        )


class EncoderRunner:
    """A kernel under test. A sequence is its fused projection, `[length, all heads, head_size]`."""

    def __init__(self, ctx: CaseContext, config: EncoderConfig) -> None:
        self._ctx = ctx
        self._config = config
        self._spec = config.spec()
        self._dtype = torch_dtype(config.dtype)
        ctx.at_scale(
            num_heads=config.num_heads,
            num_kv_heads=config.num_kv_heads,
            heads_per_kv_head=config.num_heads // config.num_kv_heads,
            head_size=config.head_size,
        )
        self._bias = None
        if config.bias_reach is not None:
            shape = (config.num_heads, 2 * config.bias_reach + 1)
            self._bias = ctx.randn(*shape, dtype=torch.float32, scale=2.0)
        self._kernel = ctx.build_kernel(
            self._dtype,
            sdk.EncoderAttention,
            self._spec,
            None if self._bias is None else self._bias.clone(),
            allow_bfloat16=config.allow_bfloat16,
        )

    def make_sequences(self, lengths: Sequence[int]) -> list[Tensor]:
        """A sequence is never split, so none is longer than the platform's largest step."""
        return [self._make_sequence(min(length, self._ctx.max_step_tokens)) for length in lengths]

    def split(self, fused: Tensor) -> Sequence[Tensor]:
        """Views of the queries, the keys and the values."""
        spec = self._spec
        return fused.split_with_sizes([spec.num_heads, spec.num_kv_heads, spec.num_kv_heads], dim=1)

    def run(
        self, sequences: Sequence[Tensor], layout: Layout = "fused", num_padding_tokens: int = 0
    ) -> list[Tensor]:
        """Each sequence's output, as `[length, num_heads, head_size]`. Padding holds NaN."""
        return [
            output
            for step in self._split_into_steps(sequences)
            for output in self._run_step(step, layout, num_padding_tokens)
        ]

    def check(self, sequences: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
        """Fails the case unless these are the right outputs. Large batches are sampled."""
        if len(sequences) > _MAX_CHECKED_SEQUENCES:
            indices = sample_indices(self._ctx, len(sequences), num_random=12)
            sequences = [sequences[index] for index in indices]
            outputs = [outputs[index] for index in indices]
        actual = []
        exact = []
        baseline = []
        for sequence, output in zip(sequences, outputs, strict=True):
            if len(sequence):
                positions = self._checked_positions(len(sequence))
                actual.append(output[positions])
                exact.append(self._formula(sequence.double(), positions))
                baseline.append(self._formula(sequence, positions))
        label = f"[token, head, feature] of lengths {[len(sequence) for sequence in sequences]}"
        self._ctx.expect_close(label, torch.cat(actual), torch.cat(exact), torch.cat(baseline))

    def replay(self, sequences: Sequence[Tensor]) -> Replay:
        lengths = [len(sequence) for sequence in sequences]
        return Replay(
            lambda: torch.cat(self.run(sequences)),
            lambda output: self.check(sequences, output.split_with_sizes(lengths)),
        )

    def _make_sequence(self, length: int) -> Tensor:
        """Each query favours a key at an end of the sequence, or on or just past its reach."""
        spec = self._spec
        key, value = self._ctx.randn(
            2, length, spec.num_kv_heads, spec.head_size, dtype=self._dtype
        )
        position = np.arange(length)[:, None]
        reach = length if spec.max_distance is None else spec.max_distance
        candidates = [position + offset for offset in (-reach - 1, -reach, reach, reach + 1)]
        candidates.append(position // 2)
        strength = math.log(length + 1) / (spec.scale * spec.head_size)
        (query,) = queries_focused_on(self._ctx, key[None], spec.num_heads, strength, candidates)
        return torch.cat([query, key, value], dim=1)

    def _checked_positions(self, length: int) -> Tensor:
        if length <= _MAX_CHECKED_QUERIES:
            return torch.arange(length)
        num_random = min(_MAX_CHECKED_QUERIES, _MAX_CHECKED_SCORES // length)
        return torch.from_numpy(sample_indices(self._ctx, length, num_random))

    def _formula(self, sequence: Tensor, positions: Tensor) -> Tensor:
        query, key, value = self.split(sequence)
        return encoder_attention(
            query,
            key,
            value,
            self._spec.scale,
            self._spec.max_distance,
            self._bias,
            self._config.allow_bfloat16,
            positions,
        )

    def _split_into_steps(self, sequences: Sequence[Tensor]) -> Iterator[list[Tensor]]:
        """One step, unless the sequences have more tokens than the platform's largest."""
        step: list[Tensor] = []
        num_tokens = 0
        for sequence in sequences:
            num_tokens += len(sequence)
            if num_tokens > self._ctx.max_step_tokens:
                yield step
                step = []
                num_tokens = len(sequence)
            step.append(sequence)
        yield step

    def _run_step(
        self, sequences: Sequence[Tensor], layout: Layout, num_padding_tokens: int
    ) -> Sequence[Tensor]:
        ctx = self._ctx
        spec = self._spec
        lengths = [len(sequence) for sequence in sequences]
        num_tokens = sum(lengths)
        longest = max(lengths)
        ctx.at_scale(
            context=longest, num_queries=longest, num_seqs=len(lengths), num_tokens=num_tokens
        )
        num_rows = ctx.valid_num_tokens(num_tokens + num_padding_tokens)
        padding = torch.full((num_rows - num_tokens, *sequences[0].shape[1:]), torch.nan)
        inputs, (query, key, value) = self._upload(
            torch.cat([*sequences, padding.to(self._dtype)]), layout
        )
        starts = np.cumsum([0, *lengths]).astype(ctx.capabilities.index_dtype)
        device_starts = GuardedInput(ctx, torch.from_numpy(starts), strided=False)
        packed = sdk.PackedSequences(starts, device_starts.view)

        shape = (num_rows, spec.num_heads * spec.head_size)
        result = self._kernel(query, key, value, packed)
        output = ctx.to_host("the output", result, self._dtype, shape)
        for x in (*inputs, device_starts):
            x.expect_unchanged()
        ctx.benchmark(lambda: self._kernel(query, key, value, packed))
        return output.view(num_rows, spec.num_heads, -1)[:num_tokens].split_with_sizes(lengths)

    def _upload(self, fused: Tensor, layout: Layout) -> tuple[list[GuardedInput], Sequence[Tensor]]:
        """The buffers on the device, and the queries, keys and values in them."""
        if layout in ("fused", "far"):
            buffer = (FarRows if layout == "far" else GuardedInput)(self._ctx, fused)
            return [buffer], self.split(buffer.view)
        query, key, value = (x.contiguous() for x in self.split(fused))
        buffers = [
            GuardedInput(self._ctx, query, strided=False),
            GuardedInput(self._ctx, key, strided=False),
            GuardedInput(self._ctx, value, strided=layout == "rotated"),
        ]
        return buffers, [buffer.view for buffer in buffers]
