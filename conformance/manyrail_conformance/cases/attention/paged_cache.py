"""Runs a kernel as an engine would, and keeps a host copy of what it should cache."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from manyrail import sdk
from manyrail.utils.numbers import ceil_div
from manyrail_conformance.cases.attention.config import STALE_VALUE_SCALE, CacheConfig, LayerInputs
from manyrail_conformance.cases.attention.int8_cache import encode_stale_kv, expect_valid_int8
from manyrail_conformance.cases.attention.sequences import Chunk, TokenSequence
from manyrail_conformance.harness.assertions import expect
from manyrail_conformance.harness.context import CaseContext, torch_dtype
from manyrail_conformance.harness.guarded_input import GuardedInput
from manyrail_conformance.oracle.quantized import decode_kv, encode_kv

_NUM_SPARE_BLOCKS = 3
_STALE_SELECTIONS = (2**30, -7, 0)  # for the rows of padding tokens

Lengths = Sequence[tuple[int, int]]
"""For each sequence of a step: the number of tokens that are cached already, and of new ones."""


class HostBlocks:
    """Blocks on the host, laid out as `export_blocks` returns them.

    8-bit dtypes are held as int8, since torch 2.9 cannot index float8.
    """

    def __init__(self, blocks: Tensor) -> None:
        self.shape = blocks.shape
        self._dtype = blocks.dtype
        self._data = blocks.view(torch.int8) if blocks.itemsize == 1 else blocks

    def __getitem__(self, index: Any) -> Tensor:
        return self._data[index].view(self._dtype)

    def __setitem__(self, index: Any, values: Tensor) -> None:
        self._data[index] = values.view(self._data.dtype)


class _StepInputs(NamedTuple):
    """All layers' arguments in a step, on the device."""

    fused: Tensor
    """`[tokens, layers, features]`"""
    selection: Tensor | None
    key_ends: sdk.KeyEnds | None
    """A step that has them is never captured."""


class _Graph(NamedTuple):
    """A captured step, and the static buffers that it reads."""

    batch: sdk.AttentionBatch[Tensor]
    inputs: _StepInputs
    replay: Callable[[], Tensor]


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
        self._spec = config.spec()
        self._query_shapes = [x.shape[2:] for x in sequences[0].queries]
        self._written_shapes = [x.shape[2:] for x in sequences[0].written]
        self._padding_value = torch.nan if poisoned else STALE_VALUE_SCALE
        self.padded = ctx.capabilities.static_shapes
        """Whether steps are padded to a token bucket."""
        self.capture: sdk.Capture | None = None
        """If set, each size of step is captured once, and then replayed."""
        self._graphs: dict[int, _Graph] = {}

        block_counts = [ceil_div(len(sequence), config.block_size) for sequence in sequences]
        num_blocks = num_skipped_blocks + sum(block_counts) + _NUM_SPARE_BLOCKS
        self.block_ids = list(range(num_blocks))
        # Block 0 is the null block: an engine pads its block tables with it.
        shuffled = ctx.rng.permutation(self.block_ids[1 + num_skipped_blocks :])
        *block_tables, _spare = np.split(shuffled, np.cumsum(block_counts))
        self.block_tables = dict(zip(sequences, block_tables, strict=True))
        self._padded_table_width = max(block_counts) + 1

        stale = config.stale_blocks(ctx, num_blocks)
        if poisoned:
            stale *= torch.nan
        self.expected = HostBlocks(encode_stale_kv(ctx, stale, self._spec.cache_dtype))
        """What the kernel's cache should hold."""
        self.kernel: sdk.PagedCache = config.build(ctx)
        self.kernel.allocate(num_blocks)

    def share_prefix(self, source: TokenSequence, other: TokenSequence, num_blocks: int) -> None:
        """Makes `other` begin with the tokens of `source`, in the same blocks."""
        end = num_blocks * self._config.block_size
        for target, prefix in zip(other.written, source.written, strict=True):
            target[:, :end] = prefix[:, :end]
        self.block_tables[other][:num_blocks] = self.block_tables[source][:num_blocks]

    def load(self, history: Sequence[Chunk] = ()) -> None:
        """Fills the kernel's cache, as if the chunks of `history` had been computed earlier."""
        for chunk in history:
            rows = self._config.cache_rows(chunk)
            self.expected[self._index(chunk)] = encode_kv(rows, self._spec.cache_dtype)
        self.kernel.import_blocks(self.block_ids, self.expected[:].clone())

    def run(self, chunks: Sequence[Chunk]) -> list[Tensor]:
        """Each chunk's output, as `[layers, tokens, ...]`."""
        outputs = [self._run_step(step) for step in self._split_into_steps(chunks)]
        return list(torch.cat(outputs, dim=1).split([chunk.num_tokens for chunk in chunks], dim=1))

    def run_and_check(self, chunks: Sequence[Chunk]) -> None:
        self.check(chunks, self.run(chunks))

    def check(self, chunks: Sequence[Chunk], outputs: Sequence[Tensor]) -> None:
        """Fails the case unless these are the right outputs for chunks that have been run."""
        cached = [
            decode_kv(self.expected[self._index(chunk._replace(start=0))]) for chunk in chunks
        ]
        self._config.check(self._ctx, chunks, cached, outputs)

    def check_contents(self, label: str, block_ids: Sequence[int] | None = None) -> None:
        """Fails the case unless the kernel's cache holds exactly what it should."""
        block_ids = self.block_ids if block_ids is None else list(block_ids)
        actual = self._export(block_ids).float()
        expected = self.expected[block_ids].float()
        self._ctx.expect_equal(f"{label}, by [block, *block_shape]", actual, expected)

    def _export(self, block_ids: list[int]) -> Tensor:
        blocks = self.kernel.export_blocks(block_ids)
        expect(
            blocks.device.type == "cpu" and blocks.dtype == self._spec.cache_dtype,
            f"exported blocks are {blocks.dtype} on {blocks.device}, not a host copy of the cache",
        )
        shape = (len(block_ids), *self.expected.shape[1:])
        expect(blocks.shape == shape, f"exported blocks are {tuple(blocks.shape)}, not {shape}")
        return blocks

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

    def _slot_mapping(self, chunk: Chunk) -> np.ndarray:
        block_size = self._config.block_size
        indices, offsets = np.divmod(np.arange(chunk.start, chunk.end), block_size)
        slots: np.ndarray = self.block_tables[chunk.sequence][indices] * block_size + offsets
        return slots

    def _index(self, chunk: Chunk) -> tuple[Any, ...]:
        """Picks a chunk's slots out of exported blocks, as `[entries, layers, ...]`."""
        span = self._config.tokens_per_entry
        slots = self._slot_mapping(chunk)[chunk.span_ends(span)]
        blocks, offsets = np.divmod(slots, self._config.block_size)
        whole_axes = [slice(None)] * self._config.slot_axis
        return (torch.from_numpy(blocks), *whole_axes, torch.from_numpy(offsets // span))

    def _written_rows(self, chunk: Chunk) -> Tensor:
        """What a step should have cached. int8 has several right answers, so it is read back."""
        rows = self._config.cache_rows(chunk)
        if self._spec.cache_dtype != torch.int8:
            return encode_kv(rows, self._spec.cache_dtype)
        blocks, *within_block = self._index(chunk)
        unique_blocks, inverse = blocks.unique(return_inverse=True)
        encoded = self._export(unique_blocks.tolist())[inverse, *within_block]
        expect_valid_int8(rows, encoded)
        return encoded

    def _build_batch(self, chunks: Sequence[Chunk]) -> sdk.AttentionBatch[np.ndarray]:
        """A step's attention metadata."""
        block_size = self._config.block_size
        query_lengths = [chunk.num_tokens for chunk in chunks]
        num_tokens = sum(query_lengths)
        if self.padded:  # the bucket alone decides every shape
            num_padded_tokens = self._ctx.bucket_for(num_tokens)
            num_rows = min(num_padded_tokens, len(self.block_tables) + 2)
            table_width = self._padded_table_width
        else:
            num_padded_tokens = num_tokens
            num_rows = len(chunks)
            table_width = ceil_div(max(chunk.end for chunk in chunks), block_size)

        block_tables = np.zeros((num_rows, table_width), int)
        for row, chunk in enumerate(chunks):
            # An engine has freed the blocks that lie wholly before the window.
            oldest_key = max(0, chunk.start + 1 - (self._spec.sliding_window or chunk.end))
            in_use = slice(oldest_key // block_size, ceil_div(chunk.end, block_size))
            block_tables[row, in_use] = self.block_tables[chunk.sequence][in_use]

        padding_rows = np.zeros(num_rows - len(chunks), int)
        padding_slots = np.full(num_padded_tokens - num_tokens, -1)
        slots = [self._slot_mapping(chunk) for chunk in chunks]
        sequence_lengths = [chunk.end for chunk in chunks]
        index_dtype = self._ctx.capabilities.index_dtype
        return sdk.AttentionBatch(
            query_starts=np.cumsum([0, *query_lengths, *padding_rows]).astype(index_dtype),
            sequence_lengths=np.array([*sequence_lengths, *padding_rows], index_dtype),
            block_tables=block_tables.astype(index_dtype),
            slots=np.concatenate([*slots, padding_slots]).astype(index_dtype),
        )

    def _run_step(self, chunks: Sequence[Chunk]) -> Tensor:
        ctx = self._ctx
        config = self._config
        host_batch = self._build_batch(chunks)
        num_tokens = int(host_batch.query_starts[-1])
        num_padded_tokens = len(host_batch.slots)

        rows = torch.cat([chunk.fused() for chunk in chunks])
        host_fused = torch.full((num_padded_tokens, *rows.shape[1:]), self._padding_value)
        host_fused[:num_tokens] = rows
        fused = GuardedInput(ctx, host_fused.to(torch_dtype(config.dtype)))
        selection = self._upload_selection(chunks, num_padded_tokens)
        key_ends = self._upload_key_ends(chunks, num_padded_tokens)
        inputs = _StepInputs(fused.view, selection.view if selection else None, key_ends)
        device_batch = sdk.AttentionBatch(*ctx.platform.upload(list(host_batch)))

        output = self._execute(host_batch, device_batch, inputs)
        output_shape = (config.num_layers, num_padded_tokens, *config.output_shape())
        output = ctx.to_host("the layers' output", output, config.output_dtype(ctx), output_shape)
        fused.expect_unchanged()
        if selection:
            selection.expect_unchanged()
        for chunk in chunks:
            self.expected[self._index(chunk)] = self._written_rows(chunk)
        return output[:, :num_tokens]

    def _upload_selection(
        self, chunks: Sequence[Chunk], num_padded_tokens: int
    ) -> GuardedInput | None:
        """What sparse attention is to read, or None if the op takes no selection."""
        selections = [self._config.selection(chunk) for chunk in chunks]
        parts = [selection for selection in selections if selection is not None]
        if not parts:
            return None
        rows = torch.cat(parts, dim=1)
        num_layers, num_tokens, *row_shape = rows.shape
        padding_shape = (num_layers, num_padded_tokens - num_tokens, *row_shape)
        padding = torch.from_numpy(self._ctx.rng.choice(_STALE_SELECTIONS, padding_shape))
        padded = torch.cat([rows, padding], dim=1).to(self._ctx.index_dtype)
        return GuardedInput(self._ctx, padded, strided=False)

    def _upload_key_ends(
        self, chunks: Sequence[Chunk], num_padded_tokens: int
    ) -> sdk.KeyEnds | None:
        """None if every sequence is causal."""
        if all(chunk.sequence.key_ends is None for chunk in chunks):
            return None
        key_ends = np.concatenate([chunk.key_ends for chunk in chunks])
        padded = np.pad(key_ends, (0, num_padded_tokens - len(key_ends)))
        host = padded.astype(self._ctx.capabilities.index_dtype)
        return sdk.KeyEnds(host, *self._ctx.platform.upload([host]))

    def _execute(
        self,
        host_batch: sdk.AttentionBatch[np.ndarray],
        device_batch: sdk.AttentionBatch[Tensor],
        inputs: _StepInputs,
    ) -> Tensor:
        """Runs a step eagerly, or replays the graph of its size, capturing it first if need be."""
        graph = self._graphs.get(len(inputs.fused))
        if graph is not None:
            buffers = (*graph.batch, *graph.inputs)
            for buffer, tensor in zip(buffers, (*device_batch, *inputs), strict=True):
                if isinstance(buffer, Tensor) and isinstance(tensor, Tensor):
                    buffer.copy_(tensor)
            self.kernel.plan(host_batch, graph.batch)
            return graph.replay()

        self.kernel.plan(host_batch, device_batch)
        if self.capture is None:
            self._ctx.benchmark(lambda: self._forward(inputs))
            return self._forward(inputs)
        replay = self.capture(lambda: self._forward(inputs))
        self._graphs[len(inputs.fused)] = _Graph(device_batch, inputs, replay)
        return replay()

    def _forward(self, inputs: _StepInputs) -> Tensor:
        layers = [self._layer_inputs(inputs, layer) for layer in range(self._config.num_layers)]
        return torch.stack(self._config.forward(self.kernel, layers))

    def _layer_inputs(self, inputs: _StepInputs, layer: int) -> LayerInputs:
        """Views into the fused rows, which leave gaps between one token and the next."""
        shapes = [*self._query_shapes, *self._written_shapes]
        parts = inputs.fused[:, layer].split_with_sizes([shape.numel() for shape in shapes], dim=1)
        views = [part.view(len(part), *shape) for part, shape in zip(parts, shapes, strict=True)]
        num_queries = len(self._query_shapes)
        selection = None if inputs.selection is None else inputs.selection[layer]
        return LayerInputs(views[:num_queries], views[num_queries:], selection, inputs.key_ends)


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
