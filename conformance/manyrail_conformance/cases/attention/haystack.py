"""A kernel whose cache holds sequences of any length in a few blocks, for steps of any size.

A sequence's block table repeats a few blocks of hay, whose key every query scores far below all
others. Each sampled query favours two needles, which are planted where a kernel is likely to lose
them. One key too many or too few then changes its output entirely, even among a million.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from manyrail.utils.numbers import ceil_div
from manyrail_conformance.cases.attention import needles
from manyrail_conformance.cases.attention.cache_contents import CacheContents
from manyrail_conformance.cases.attention.config import CacheConfig, Sample
from manyrail_conformance.cases.attention.int8_cache import encode_stale_kv
from manyrail_conformance.cases.attention.paged_cache import Lengths
from manyrail_conformance.cases.attention.sequences import Chunk
from manyrail_conformance.cases.attention.step_runner import Row, Step, StepArguments, StepRunner
from manyrail_conformance.cases.large_caches import Replay, sample_indices
from manyrail_conformance.harness.assertions import expect
from manyrail_conformance.harness.context import CaseContext, torch_dtype
from manyrail_conformance.oracle.quantized import encode_kv

_NUM_HAY_BLOCKS = 4
_NUM_NEEDLES = 1024
_NUM_NEEDLE_BLOCKS = (16, 64)  # at least, and at most
_MAX_DISTINCT_VALUES = 2**19  # random ones, from which the blocks are filled
_NUM_RANDOM_SAMPLES = 8

_NEEDLE_SCORE = 10.0
# Hay's key has only its first feature, which is zero in a needle. Its score is their product.
_HAY_KEY = -20.0
_HAY_QUERY = 3.0

_USUAL_NUM_BLOCKS = 2**16 + 2**10
_USUAL_BYTES = 2**30
_USUAL_BYTES_IF_UNKNOWN = 2**25
_NUM_LOW_BLOCKS = 4


class Probe(NamedTuple):
    """A sampled token, and the entries that its heads favour."""

    token: int
    sequence: int
    visible: range
    foci: np.ndarray
    """`[2, heads]`. The first is visible, and the second may lie just outside the mask."""


class SampledStep(NamedTuple):
    """A step that has been run, and what is needed to check it again."""

    inputs: StepArguments
    step: Step
    output: Tensor
    tokens: list[int]
    samples: list[Sample]


class Haystack:
    """A kernel with a cache that is sized for `steps`, any `num_kept` of which fit it together.

    Its blocks are the hay, the needles, those that steps write to in turn, and decoys of NaN. Most
    have the cache's highest ids, and the decoys lie where a truncated id would land.
    """

    def __init__(
        self,
        ctx: CaseContext,
        config: CacheConfig,
        steps: Sequence[Lengths],
        layer_bytes: int | None = None,
        num_kept: int = 1,
    ) -> None:
        self._ctx = ctx
        self._config = config
        self._dtype = torch_dtype(config.dtype)
        example = config.make_sequence(ctx, config.tokens_per_entry)
        self._row_shape = config.cache_rows(Chunk(example, 0, len(example))).shape[1:]
        self._window = config.spec().sliding_window

        longest = max(cached + new for lengths in steps for cached, new in lengths)
        table_width = ceil_div(longest, config.block_size) + 1
        padded_shape = (max(map(len, steps)) + 2, table_width)
        self.runner = StepRunner(ctx, config, example, padded_shape, torch.nan)

        self._entries_per_block = config.spec().block_shape[config.slot_axis]
        num_needle_blocks = np.clip(_NUM_NEEDLES // self._entries_per_block, *_NUM_NEEDLE_BLOCKS)
        first_written = _NUM_HAY_BLOCKS + int(num_needle_blocks)
        num_written = num_kept * max(sum(map(self._num_written_blocks, x)) for x in steps)
        self.needle_blocks = range(_NUM_HAY_BLOCKS, first_written)
        self.written_blocks = range(first_written, first_written + num_written)
        self._num_taken = 0

        num_used = self.written_blocks.stop
        num_blocks = max(self._num_blocks(layer_bytes), num_used + _NUM_LOW_BLOCKS + 1)
        self.runner.allocate(num_blocks)
        block_ids = self._place_blocks(num_used, num_blocks)
        blocks = self._initial_blocks(num_used, num_decoys=len(block_ids) - num_used)
        self.contents = CacheContents(ctx, config, self.runner, blocks, block_ids)
        self.contents.upload(range(num_used))
        self.contents.upload(range(num_used, len(block_ids)))

    def run(self, lengths: Lengths, shared_tokens: int = 0) -> SampledStep:
        """Runs and checks a step of new sequences, whose first `shared_tokens` share blocks."""
        return self._run_rows([self._new_row(*sequence) for sequence in lengths], shared_tokens)

    def _run_rows(self, rows: Sequence[Row], shared_tokens: int = 0) -> SampledStep:
        ctx = self._ctx
        config = self._config
        positions = np.concatenate([np.arange(row.start, row.end) for row in rows])
        key_ends = self._key_ends(rows)
        ends = positions + 1 if key_ends is None else key_ends
        probes = self._choose_probes(rows, positions, ends)
        for probe in probes:
            self._plant_needles(rows[probe.sequence], probe.foci)
        share_prefix(rows, shared_tokens // config.block_size)
        selection = self._selection(rows, ends, probes)

        new_rows = self._random_rows(len(positions))
        is_entry = (positions + 1) % config.tokens_per_entry == 0
        slots = np.concatenate([row.slots(config.block_size) for row in rows])[is_entry]
        self.contents.write(slots, new_rows[is_entry])  # so that queries can favour them
        queries = config.query_arguments(ctx, self._queries(rows, probes, len(positions)))

        inputs = StepArguments(
            [row._replace(block_table=self.contents.block_ids[row.block_table]) for row in rows],
            torch.cat(
                [*(x.flatten(2).transpose(0, 1) for x in queries), new_rows.flatten(2)], dim=2
            ),
            None if selection is None else self._for_each_layer(selection),
            key_ends,
        )
        step = self.runner.prepare(inputs)
        output = self.runner.run(step)
        self.contents.record_step(slots, new_rows[is_entry])

        samples = [self._sample(rows[x.sequence], x, queries, selection) for x in probes]
        sampled = SampledStep(inputs, step, output, [probe.token for probe in probes], samples)
        self._check(sampled, output)
        return sampled

    def replay(self, sampled: SampledStep) -> Replay:
        """The step again. Its blocks must not have changed."""
        return Replay(
            lambda: self.runner.execute(sampled.step)[:, : sampled.step.num_tokens],
            lambda output: self._check(sampled, output),
        )

    def _check(self, sampled: SampledStep, output: Tensor) -> None:
        self._config.check_samples(self._ctx, sampled.samples, output[:, sampled.tokens])
        sums = output.flatten(2).float().sum((0, 2))
        expect(sums.isfinite().all(), f"token {sums.isfinite().int().argmin()} is not finite")

    # The cache

    def _num_blocks(self, layer_bytes: int | None) -> int:
        ctx = self._ctx
        config = self._config
        block_bytes = self.runner.kernel.bytes_per_block // config.num_layers
        if layer_bytes is None:
            total = _USUAL_BYTES if ctx.platform.memory() else _USUAL_BYTES_IF_UNKNOWN
            # Each layer's blocks may touch huge pages of their own, so many layers get far less.
            layer_bytes = min(_USUAL_NUM_BLOCKS * block_bytes, total // config.num_layers**2)
        max_blocks = torch.iinfo(ctx.index_dtype).max // config.block_size  # slots are indices
        num_blocks = min(ctx.fit("cache_bytes", layer_bytes) // block_bytes, max_blocks)
        return ctx.fit("num_blocks", num_blocks)

    def _place_blocks(self, num_used: int, num_blocks: int) -> np.ndarray:
        """The ids of the used blocks, and then of the decoys. Block 0, the null block, is one."""
        rng = self._ctx.rng
        first_high = num_blocks - num_used + _NUM_LOW_BLOCKS
        low = 1 + rng.choice(first_high - 1, _NUM_LOW_BLOCKS, replace=False)
        used = np.concatenate([low, np.arange(first_high, num_blocks)])
        truncated = np.append((num_blocks - 1) % 2 ** np.arange(7, 32), 0)
        return np.concatenate([rng.permutation(used), np.setdiff1d(truncated, used)])

    def _initial_blocks(self, num_used: int, num_decoys: int) -> Tensor:
        ctx = self._ctx
        config = self._config
        cache_dtype = torch_dtype(config.cache_dtype)
        entries_per_block = self._entries_per_block
        num_distinct = np.clip(_MAX_DISTINCT_VALUES // self._row_shape.numel(), 128, 2048)
        hay = self._hay_rows(_NUM_HAY_BLOCKS * entries_per_block)
        rows = encode_kv(torch.cat([hay, self._random_rows(num_distinct)]), cache_dtype)
        decoy = encode_stale_kv(ctx, torch.full((1, *self._row_shape), torch.nan), cache_dtype)

        index = np.full((num_used + num_decoys, entries_per_block), len(rows))
        index[:num_used] = ctx.rng.integers(len(hay), len(rows), (num_used, entries_per_block))
        index[:_NUM_HAY_BLOCKS] = np.arange(len(hay)).reshape(_NUM_HAY_BLOCKS, -1)
        as_bytes = torch.cat([rows.view(torch.uint8), decoy.view(torch.uint8)]).numpy()
        blocks = np.moveaxis(as_bytes[index], 1, 1 + config.slot_axis)
        return torch.from_numpy(np.ascontiguousarray(blocks)).view(cache_dtype)

    def _random_rows(self, count: int) -> Tensor:
        """Needles. Their keys have equal norms, so that a query can favour two equally."""
        rows = self._ctx.randn(count, *self._row_shape, dtype=torch.float32)
        keys = self._config.keys(rows)
        keys[..., 0] = 0
        keys *= keys.square().mean(-1, keepdim=True).rsqrt()
        return rows.to(self._dtype)

    def _hay_rows(self, count: int) -> Tensor:
        rows = self._random_rows(count)
        keys = self._config.keys(rows).zero_()
        keys[..., 0] = _HAY_KEY
        return rows

    # A step's sequences

    def _num_written_blocks(self, sequence: tuple[int, int]) -> int:
        num_cached, num_new = sequence
        block_size = self._config.block_size
        return ceil_div(num_cached + num_new, block_size) - num_cached // block_size

    def _new_row(self, num_cached: int, num_new: int) -> Row:
        """Hay, and then the next blocks in turn, which keep what earlier steps left in them."""
        hay = self._ctx.rng.integers(_NUM_HAY_BLOCKS, size=num_cached // self._config.block_size)
        turns = self._num_taken + np.arange(self._num_written_blocks((num_cached, num_new)))
        self._num_taken += len(turns)
        written = self.written_blocks.start + turns % len(self.written_blocks)
        return Row(np.concatenate([hay, written]), num_cached, num_cached + num_new)

    def _key_ends(self, rows: Sequence[Row]) -> np.ndarray | None:
        whole = [self._config.key_ends(self._ctx, row.end) for row in rows]
        parts = [x[row.start :] for x, row in zip(whole, rows, strict=True) if x is not None]
        return np.concatenate(parts) if parts else None

    def _slots(self, row: Row, entries: np.ndarray) -> np.ndarray:
        """Of the tokens that wrote these entries."""
        span = self._config.tokens_per_entry
        block_size = self._config.block_size
        positions = entries * span + (span - 1)
        blocks = positions // block_size
        slots: np.ndarray = (row.block_table[blocks] - blocks) * block_size + positions
        return slots

    # A step's queries

    def _choose_probes(
        self, rows: Sequence[Row], positions: np.ndarray, ends: np.ndarray
    ) -> list[Probe]:
        """Samples the step's tokens, its sequences, and the tokens of its longest chunk."""
        ctx = self._ctx
        starts = np.cumsum([0, *(row.end - row.start for row in rows)])
        lengths = np.diff(starts)
        candidates = [
            sample_indices(ctx, len(positions), _NUM_RANDOM_SAMPLES),
            starts[sample_indices(ctx, len(rows), 1)],
            starts[lengths.argmax()] + sample_indices(ctx, lengths.max(), 1),
            [positions.argmax()],
        ]
        probes = []
        for token in np.unique(np.concatenate(candidates)).tolist():
            sequence = int(starts.searchsorted(token, side="right")) - 1
            first = max(0, positions[token] + 1 - self._window) if self._window else 0
            visible = range(first, ends[token] // self._config.tokens_per_entry)
            probes.append(Probe(token, sequence, visible, self._foci(rows[sequence], visible)))
        return probes

    def _foci(self, row: Row, visible: range) -> np.ndarray:
        config = self._config
        rng = self._ctx.rng
        if not visible:
            return np.empty((0, config.num_heads), int)
        places = needles.places_to_look(rng, visible)
        last_stored = len(row.block_table) * config.block_size // config.tokens_per_entry - 1
        hidden = np.clip([visible.start - 1, visible.stop], 0, last_stored)
        others = np.concatenate([places, hidden.repeat(1 + len(places) // 6)])
        return np.stack([np.resize(rng.permutation(x), config.num_heads) for x in (places, others)])

    def _foci_among(self, row: Row, entries: np.ndarray) -> np.ndarray:
        foci: np.ndarray = entries[self._foci(row, range(len(entries))).clip(max=len(entries) - 1)]
        return foci

    def _columns(self, entries: np.ndarray) -> np.ndarray:
        """Where a block table has the blocks of these entries."""
        config = self._config
        columns: np.ndarray = ((entries + 1) * config.tokens_per_entry - 1) // config.block_size
        return columns

    def _plant_needles(self, row: Row, foci: np.ndarray) -> None:
        blocks = np.unique(self._columns(foci))
        blocks = blocks[row.block_table[blocks] < _NUM_HAY_BLOCKS]
        row.block_table[blocks] = np.resize(
            self._ctx.rng.permutation(self.needle_blocks), len(blocks)
        )

    def _queries(self, rows: Sequence[Row], probes: Sequence[Probe], num_tokens: int) -> Tensor:
        """`[layers, tokens, heads, features of a key]`"""
        config = self._config
        num_kv_heads, size = config.key_shape()
        shape = (config.num_layers, num_tokens, config.num_heads, size)
        queries = self._ctx.randn(*shape, dtype=torch.float32)
        heads = torch.arange(config.num_heads)
        kv_heads = heads // (config.num_heads // num_kv_heads)
        for probe in probes:
            slots = self._slots(rows[probe.sequence], probe.foci)
            distinct, index = np.unique(slots, return_inverse=True)
            keys = config.keys(self.contents.read(distinct))
            foci = keys[torch.from_numpy(index).view(slots.shape), :, kv_heads]
            # A key that is favoured twice gets twice the score, which outweighs all else.
            queries[:, probe.token] += foci.sum(0).transpose(0, 1) * (_NEEDLE_SCORE * size**-0.5)
        queries[..., 0] = _HAY_QUERY * size**0.5
        return queries.to(self._dtype)

    def _selection(
        self, rows: Sequence[Row], ends: np.ndarray, probes: Sequence[Probe]
    ) -> np.ndarray | None:
        """`[tokens, KV heads, top_k]`. A sampled token's has the first of each head's foci."""
        config = self._config
        sparsity = config.sparsity()
        if sparsity is None:
            return None
        num_choices = -(ends // config.tokens_per_entry // -sparsity.span)
        selection = needles.spread_selection(self._ctx.rng, num_choices, sparsity)
        for token, _, _, foci in probes:
            choices = foci[:1].reshape(selection.shape[1], -1) // sparsity.span
            needles.include(selection[token], choices, num_choices[token])
        return selection

    def _for_each_layer(self, selection: np.ndarray) -> Tensor:
        sparsity = self._config.sparsity()
        assert sparsity is not None
        by_token = torch.from_numpy(selection).view(len(selection), *sparsity.shape)
        return by_token.expand(self._config.num_layers, *by_token.shape)

    def _sample(
        self, row: Row, probe: Probe, queries: Sequence[Tensor], selection: np.ndarray | None
    ) -> Sample:
        config = self._config
        visible = probe.visible
        seen = [np.arange(visible.start, visible.stop)]
        if selection is not None and (sparsity := config.sparsity()):
            heads = selection[probe.token]
            seen = [needles.selected_entries(chosen, sparsity.span, visible) for chosen in heads]
        slots = [self._slots(row, entries) for entries in seen]
        is_seen = np.zeros(self.written_blocks.stop * config.block_size, bool)
        for head_slots in slots:
            is_seen[head_slots] = True
        (distinct,) = is_seen.nonzero()
        row_of_slot = np.empty(len(is_seen), int)
        row_of_slot[distinct] = np.arange(len(distinct))
        return Sample(
            f"token {probe.token} (sequence {probe.sequence}, {visible.start}:{visible.stop})",
            [x[:, probe.token].clone() for x in queries],
            self.contents.read(distinct),
            [torch.from_numpy(row_of_slot[head_slots]) for head_slots in slots],
            torch.from_numpy(distinct < _NUM_HAY_BLOCKS * config.block_size),
        )


class FlatHaystack(Haystack):
    """All keys count equally, and values are -1, 0 or 1, so float32 sums them exactly."""

    def _random_rows(self, count: int) -> Tensor:
        values = self._ctx.rng.integers(-1, 2, (count, *self._row_shape))
        return torch.from_numpy(values).to(self._dtype)

    def _hay_rows(self, count: int) -> Tensor:
        return self._random_rows(count)

    def _queries(self, rows: Sequence[Row], probes: Sequence[Probe], num_tokens: int) -> Tensor:
        return super()._queries(rows, [], num_tokens).zero_()


def share_prefix(rows: Sequence[Row], num_blocks: int) -> None:
    """Makes the rows begin with the same blocks, which keep a needle wherever any row had one."""
    if num_blocks:
        prefix = np.max([row.block_table[:num_blocks] for row in rows], axis=0)
        for row in rows:
            row.block_table[:num_blocks] = prefix
