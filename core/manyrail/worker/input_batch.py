"""Turns a step plan into the inputs of a forward pass.

They are packed in one array, since at a step's sizes the number of numpy and torch calls sets the
cost, and not the bytes. For the same reason they are gathered in Python lists.
"""

from functools import lru_cache
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
from msgspec import Struct
from torch import Tensor

from manyrail.sdk.cache import AttentionBatch
from manyrail.sdk.images import ImageSpan
from manyrail.sdk.recurrent import NO_STATE, StateBatch
from manyrail.sdk.step import Chunk, StepPlan
from manyrail.utils.numbers import ceil_div
from manyrail.worker.last_tokens import token_placeholder
from manyrail.worker.mrope import mrope_positions
from manyrail.worker.shapes import StepShapes, bucket_for

Array = TypeVar("Array", np.ndarray, Tensor)

_ALIGNMENT = 16  # elements; kernels may assume that each input starts on an aligned address
_NO_SLOT = -1


class ForwardInputs(Struct, Generic[Array]):
    """The model's inputs, as views into `packed`."""

    layout: "InputLayout"
    packed: Array
    token_ids: Array
    """A negative id is a placeholder: see `token_placeholder`."""
    positions: Array
    query_starts: Array
    lora_slots: Array
    """Each token's, or -1. Empty unless LoRA is enabled."""
    attention: list[AttentionBatch[Array]]
    """The attention metadata of each cache group."""
    states: StateBatch[Array] | None


class _Contents(NamedTuple):
    """Which of the optional inputs a model takes."""

    num_groups: int
    has_lora: bool
    has_states: bool


class _UnpaddedInputs(Struct):
    token_ids: list[int]
    positions: list[int]
    lora_slots: list[int]
    query_starts: list[int]
    sequence_lengths: list[int]
    state_sources: list[int]
    state_targets: list[int]
    slot_mappings: list[list[int]]


class InputLayout:
    """Where each input lies in the packed array, on the host and on the device alike."""

    def __init__(
        self, num_tokens: int, num_seqs: int, table_width: int, contents: _Contents
    ) -> None:
        num_groups, has_lora, has_states = contents
        self.num_tokens = num_tokens
        self._has_states = has_states
        self._table_shape = (num_seqs, table_width)
        self._size = 0
        self._padded_ends: list[int] = []
        self._token_ids = self._reserve(num_tokens)
        self._positions = self._reserve(num_tokens)
        self._lora_slots = self._reserve(num_tokens if has_lora else 0)
        self._query_starts = self._reserve(num_seqs + 1)
        self._sequence_lengths = self._reserve(num_seqs)
        self._state_sources = self._reserve(num_seqs if has_states else 0)
        self._state_targets = self._reserve(num_tokens if has_states else 0)
        self._slot_mappings = [self._reserve(num_tokens) for _ in range(num_groups)]
        self._block_tables = [self._reserve(num_seqs * table_width) for _ in range(num_groups)]

    def pack(self, inputs: _UnpaddedInputs, dtype: str) -> np.ndarray:
        """Pads the inputs into a new array. The block tables are left for the caller to fill."""
        # In the order of the layout, each with the value that pads it.
        fields = [
            (inputs.token_ids, 0),
            (inputs.positions, 0),
            (inputs.lora_slots, _NO_SLOT),
            (inputs.query_starts, len(inputs.token_ids)),
            (inputs.sequence_lengths, 0),
            (inputs.state_sources, NO_STATE),
            (inputs.state_targets, NO_STATE),
        ]
        for slots in inputs.slot_mappings:
            fields.append((slots, _NO_SLOT))

        words: list[int] = []
        for (values, fill), end in zip(fields, self._padded_ends, strict=False):
            words += values
            words += [fill] * (end - len(words))
        packed = np.zeros(self._size, dtype)
        packed[: len(words)] = words
        return packed

    def views_of(self, packed: Array) -> ForwardInputs[Array]:
        array: Any = packed
        query_starts = array[self._query_starts]
        lengths = array[self._sequence_lengths]
        attention = []
        for tables, slots in zip(self._block_tables, self._slot_mappings, strict=True):
            block_tables = array[tables].reshape(self._table_shape)
            attention.append(AttentionBatch(query_starts, lengths, block_tables, array[slots]))
        states = None
        if self._has_states:
            sources = array[self._state_sources]
            states = StateBatch(query_starts, sources, array[self._state_targets])
        return ForwardInputs(
            layout=self,
            packed=packed,
            token_ids=array[self._token_ids],
            positions=array[self._positions],
            query_starts=query_starts,
            lora_slots=array[self._lora_slots],
            attention=attention,
            states=states,
        )

    def token_ids_of(self, packed: Tensor) -> Tensor:
        return packed[self._token_ids]

    def _reserve(self, size: int) -> slice:
        span = slice(self._size, self._size + size)
        self._size = ceil_div(span.stop, _ALIGNMENT) * _ALIGNMENT
        self._padded_ends.append(self._size)
        return span


_cached_layout = lru_cache(InputLayout)


class _BlockTables:
    """One cache group's block table for each row, so that a plan need only say what is new."""

    def __init__(self, shapes: StepShapes, group: int) -> None:
        self._group = group
        self._block_size = shapes.block_size
        self._tables = np.zeros((shapes.max_num_seqs, shapes.max_blocks), shapes.index_dtype)

    def extend(self, chunks: list[Chunk]) -> list[int]:
        """Appends the chunks' new blocks, and returns the cache slot of each of their tokens."""
        size = self._block_size
        slots: list[int] = []
        for chunk in chunks:
            end = chunk.end
            if new_blocks := chunk.new_blocks[self._group]:
                num_blocks = ceil_div(end, size)
                self._tables[chunk.row, num_blocks - len(new_blocks) : num_blocks] = new_blocks
            position = chunk.start
            while position < end:
                index, offset = divmod(position, size)
                first_slot = self._tables.item(chunk.row, index) * size + offset
                count = min(size - offset, end - position)
                slots += range(first_slot, first_slot + count)
                position += count
        return slots

    def copy_to(self, block_tables: np.ndarray, chunks: list[Chunk]) -> None:
        for index, chunk in enumerate(chunks):
            num_blocks = ceil_div(chunk.end, self._block_size)
            block_tables[index, :num_blocks] = self._tables[chunk.row, :num_blocks]


class InputBuilder:
    """Keeps each row's block tables and LoRA slot, and builds every step's inputs on the host."""

    def __init__(
        self,
        shapes: StepShapes,
        num_groups: int,
        has_lora: bool = False,
        has_states: bool = False,
        uses_mrope: bool = False,
    ) -> None:
        self._shapes = shapes
        self._contents = _Contents(num_groups, has_lora, has_states)
        self._lora_slot_of_row: dict[int, int] = {}
        self._uses_mrope = uses_mrope
        self._mrope_spans_of_row: dict[int, tuple[ImageSpan, ...]] = {}
        self._block_tables = [_BlockTables(shapes, group) for group in range(num_groups)]

    def build(self, plan: StepPlan) -> ForwardInputs[np.ndarray]:
        if self._uses_mrope:
            self._mrope_spans_of_row |= {each.row: each.image_spans for each in plan.new_sequences}
        chunks = plan.chunks
        token_ids: list[int] = []
        positions: list[int] = []
        query_starts = [0]
        sequence_lengths = []
        for chunk in chunks:
            end = chunk.end
            if chunk.token_ids:
                token_ids += chunk.token_ids
            else:  # a decode whose token is still on the device
                token_ids.append(token_placeholder(chunk.row))
            spans = self._mrope_spans_of_row.get(chunk.row)
            positions += (
                mrope_positions(spans, chunk.start, end) if spans else range(chunk.start, end)
            )
            query_starts.append(len(token_ids))
            sequence_lengths.append(end)

        slot_mappings = [tables.extend(chunks) for tables in self._block_tables]
        lora_slots = self._lora_slots(plan) if self._contents.has_lora else []
        sources, targets = _state_blocks(chunks) if self._contents.has_states else ([], [])

        unpadded = _UnpaddedInputs(
            token_ids=token_ids,
            positions=positions,
            lora_slots=lora_slots,
            query_starts=query_starts,
            sequence_lengths=sequence_lengths,
            state_sources=sources,
            state_targets=targets,
            slot_mappings=slot_mappings,
        )
        layout = self._layout_for(len(token_ids), sequence_lengths)
        packed = layout.pack(unpadded, self._shapes.index_dtype)
        inputs = layout.views_of(packed)
        for tables, attention in zip(self._block_tables, inputs.attention, strict=True):
            tables.copy_to(attention.block_tables, chunks)
        return inputs

    def _lora_slots(self, plan: StepPlan) -> list[int]:
        for sequence in plan.new_sequences:
            self._lora_slot_of_row[sequence.row] = sequence.adapter_slot
        slots: list[int] = []
        for chunk in plan.chunks:
            slots += [self._lora_slot_of_row[chunk.row]] * chunk.num_tokens
        return slots

    def _layout_for(self, num_tokens: int, sequence_lengths: list[int]) -> InputLayout:
        shapes = self._shapes
        # A bucket fixes every shape, so that its step can be captured.
        if bucket := bucket_for(num_tokens, shapes.buckets):
            num_seqs = min(bucket, shapes.max_num_seqs)
            return _cached_layout(bucket, num_seqs, shapes.max_blocks, self._contents)
        num_seqs = len(sequence_lengths)
        table_width = ceil_div(max(sequence_lengths), shapes.block_size)
        return InputLayout(num_tokens, num_seqs, table_width, self._contents)


def _state_blocks(chunks: list[Chunk]) -> tuple[list[int], list[int]]:
    """Each sequence's source, and each token's target."""
    sources = []
    targets: list[int] = []
    for chunk in chunks:
        assert chunk.states is not None
        sources.append(chunk.states.source)
        own_targets = [NO_STATE] * chunk.num_tokens
        for position, block in chunk.states.targets.items():
            own_targets[position - 1 - chunk.start] = block
        targets += own_targets
    return sources, targets
