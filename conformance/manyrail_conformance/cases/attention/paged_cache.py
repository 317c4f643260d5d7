"""A kernel with a cache for a few random sequences, all of whose outputs are checked."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from manyrail.utils.numbers import ceil_div
from manyrail_conformance.cases.attention.cache_contents import CacheContents
from manyrail_conformance.cases.attention.config import STALE_VALUE_SCALE, CacheConfig
from manyrail_conformance.cases.attention.int8_cache import encode_stale_kv
from manyrail_conformance.cases.attention.sequences import Chunk, TokenSequence
from manyrail_conformance.cases.attention.step_runner import Row, StepArguments, StepRunner
from manyrail_conformance.harness.context import CaseContext, torch_dtype

_NUM_SPARE_BLOCKS = 3

Lengths = Sequence[tuple[int, int]]
"""For each sequence of a step: the number of tokens that are cached already, and of new ones."""


class CacheUnderTest:
    """A kernel with a cache for some sequences, whose blocks are scattered.

    Every slot starts out with stale data: large random values, or NaN if `poisoned`.
    """

    def __init__(
        self,
        ctx: CaseContext,
        config: CacheConfig,
        sequences: Sequence[TokenSequence],
        poisoned: bool = False,
        num_skipped_blocks: int = 0,
    ) -> None:
        self._ctx = ctx
        self._config = config

        block_counts = [ceil_div(len(sequence), config.block_size) for sequence in sequences]
        num_blocks = num_skipped_blocks + sum(block_counts) + _NUM_SPARE_BLOCKS
        self.block_ids = list(range(num_blocks))
        # Block 0 is the null block: an engine pads its block tables with it.
        shuffled = ctx.rng.permutation(self.block_ids[1 + num_skipped_blocks :])
        *block_tables, _spare = np.split(shuffled, np.cumsum(block_counts))
        self.block_tables = dict(zip(sequences, block_tables, strict=True))

        padded_shape = (len(sequences) + 2, max(block_counts) + 1)
        padding_value = torch.nan if poisoned else STALE_VALUE_SCALE
        self.runner = StepRunner(ctx, config, sequences[0], padded_shape, padding_value)
        self.kernel = self.runner.kernel
        self.runner.allocate(num_blocks)

        stale = config.stale_blocks(ctx, num_blocks)
        if poisoned:
            stale *= torch.nan
        blocks = encode_stale_kv(ctx, stale, torch_dtype(config.cache_dtype))
        self.expected = CacheContents(ctx, config, self.runner, blocks, np.arange(num_blocks))

    def share_prefix(self, source: TokenSequence, other: TokenSequence, num_blocks: int) -> None:
        """Makes `other` begin with the tokens of `source`, in the same blocks."""
        end = num_blocks * self._config.block_size
        for target, prefix in zip(other.written, source.written, strict=True):
            target[:, :end] = prefix[:, :end]
        self.block_tables[other][:num_blocks] = self.block_tables[source][:num_blocks]

    def load(self, history: Sequence[Chunk] = ()) -> None:
        """Fills the kernel's cache, as if the chunks of `history` had been computed earlier."""
        for chunk in history:
            self.expected.write(self._entry_slots(chunk), self._config.cache_rows(chunk))
        self.expected.upload()

    def run(self, chunks: Sequence[Chunk]) -> list[Tensor]:
        """Each chunk's output, as `[layers, tokens, ...]`."""
        outputs = [self._run_step(step) for step in self._split_into_steps(chunks)]
        return list(torch.cat(outputs, dim=1).split([chunk.num_tokens for chunk in chunks], dim=1))

    def run_and_check(self, chunks: Sequence[Chunk]) -> None:
        self.check(chunks, self.run(chunks))

    def check(self, chunks: Sequence[Chunk], outputs: Sequence[Tensor]) -> None:
        """Fails the case unless these are the right outputs for chunks that have been run."""
        cached = [self.expected.read(self._entry_slots(x._replace(start=0))) for x in chunks]
        self._config.check(self._ctx, chunks, cached, outputs)

    def _split_into_steps(self, chunks: Sequence[Chunk]) -> Iterator[list[Chunk]]:
        """One step, unless the chunks have more tokens than the platform's largest."""
        step: list[Chunk] = []
        token_budget = self._ctx.max_step_tokens
        for chunk in chunks:
            rest = chunk
            while rest.num_tokens:
                head = rest.head(token_budget)
                rest = rest._replace(start=head.end)
                token_budget -= head.num_tokens
                if head.num_tokens:
                    step.append(head)
                if rest.num_tokens:
                    yield step
                    step = []
                    token_budget = self._ctx.max_step_tokens
        if step:
            yield step

    def _row(self, chunk: Chunk) -> Row:
        return Row(self.block_tables[chunk.sequence], chunk.start, chunk.end)

    def _entry_slots(self, chunk: Chunk) -> np.ndarray:
        """The slots of the chunk's tokens that write an entry."""
        slots = self._row(chunk).slots(self._config.block_size)
        return slots[chunk.span_ends(self._config.tokens_per_entry)]

    def _run_step(self, chunks: Sequence[Chunk]) -> Tensor:
        config = self._config
        selections = [x for x in map(config.selection, chunks) if x is not None]
        is_causal = all(chunk.sequence.key_ends is None for chunk in chunks)
        arguments = StepArguments(
            [self._row(chunk) for chunk in chunks],
            torch.cat([chunk.fused() for chunk in chunks]),
            torch.cat(selections, dim=1) if selections else None,
            None if is_causal else np.concatenate([chunk.key_ends for chunk in chunks]),
        )
        step = self.runner.prepare(arguments)
        output = self.runner.run(step)
        self.runner.benchmark(step)
        for chunk in chunks:
            self.expected.record_step(self._entry_slots(chunk), config.cache_rows(chunk))
        return output


def make_step(
    ctx: CaseContext, config: CacheConfig, lengths: Lengths | None = None, poisoned: bool = False
) -> tuple[CacheUnderTest, list[Chunk]]:
    """A cache that holds some sequences' history, and the chunks that come next.

    By default the step mixes prefills, later chunks and decodes.
    """
    size = config.block_size
    mixed = [(size + 5, 1), (0, 37), (2 * size - 1, 1), (size - 3, 21), (0, 1), (150, 3)]
    chunks = []
    for num_cached, num_new in lengths or mixed:
        sequence = config.make_sequence(ctx, num_cached + num_new)
        chunks.append(Chunk(sequence, num_cached, len(sequence)))
    cache = CacheUnderTest(ctx, config, [chunk.sequence for chunk in chunks], poisoned)
    cache.load([chunk.history() for chunk in chunks])
    return cache, chunks
