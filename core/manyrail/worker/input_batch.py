"""Turns a step plan into the inputs of a forward pass.

They are packed in one array, since at a step's sizes the number of numpy and torch calls sets the
cost, and not the bytes. For the same reason they are gathered in Python lists.
"""

from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
from msgspec import Struct
from torch import Tensor

from manyrail.sdk.cache import AttentionBatch
from manyrail.sdk.images import ImageSpan
from manyrail.sdk.recurrent import NO_STATE, StateBatch
from manyrail.sdk.step import Chunk, StepPlan
from manyrail.utils.numbers import ceil_div
from manyrail.worker.block_tables import HostBlockTables, TableUpdate
from manyrail.worker.last_tokens import token_placeholder
from manyrail.worker.mrope import mrope_positions
from manyrail.worker.shapes import StepShapes, bucket_for

Array = TypeVar("Array", np.ndarray, Tensor)

_ALIGNMENT = 16  # elements; kernels may assume that each input starts on an aligned address
_NO_SLOT = -1


class ForwardInputs(Struct, Generic[Array]):
    """The model's inputs. All but the block tables are views into `packed`."""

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
    num_placeholders: int = 0
    table_updates: dict[int, TableUpdate] = {}
    """By cache group. Their words end the host's `packed`, after the layout's."""


class _Contents(NamedTuple):
    """Which of the optional inputs a model takes."""

    num_groups: int
    has_lora: bool
    has_states: bool


class _UnpaddedInputs(Struct):
    token_ids: list[int]
    num_placeholders: int
    positions: list[int]
    query_starts: list[int]
    sequence_lengths: list[int]
    slot_mappings: list[list[int]]
    lora_slots: list[int] = []
    state_sources: list[int] = []
    state_targets: list[int] = []


class InputLayout:
    """Where each input lies in the packed array, on the host and on the device alike."""

    def __init__(
        self, num_tokens: int, num_seqs: int, table_width: int, contents: _Contents
    ) -> None:
        num_groups, has_lora, has_states = contents
        self.num_tokens = num_tokens
        self._has_states = has_states
        self._table_shape = (num_seqs, table_width)
        self._starts: list[int] = []
        self._padding: list[int] = []  # the packed array of a step without tokens
        self._token_ids = self._reserve(num_tokens)
        self._positions = self._reserve(num_tokens)
        self._lora_slots = self._reserve(num_tokens if has_lora else 0, _NO_SLOT)
        self._query_starts = self._reserve(num_seqs + 1)
        self._sequence_lengths = self._reserve(num_seqs)
        self._state_sources = self._reserve(num_seqs if has_states else 0, NO_STATE)
        self._state_targets = self._reserve(num_tokens if has_states else 0, NO_STATE)
        self._slot_mappings = [self._reserve(num_tokens, _NO_SLOT) for _ in range(num_groups)]
        self.size = len(self._padding)

    def pack(self, inputs: _UnpaddedInputs) -> list[int]:
        """The padded inputs, end to end."""
        words = self._padding.copy()
        # Padding sequences start and end after the last token.
        words[self._query_starts] = [len(inputs.token_ids)] * (self._table_shape[0] + 1)
        fields = (
            inputs.token_ids,
            inputs.positions,
            inputs.lora_slots,
            inputs.query_starts,
            inputs.sequence_lengths,
            inputs.state_sources,
            inputs.state_targets,
            *inputs.slot_mappings,
        )
        for start, values in zip(self._starts, fields, strict=True):
            if values:
                words[start : start + len(values)] = values
        return words

    def views_of(self, packed: Array, block_tables: Sequence[Array]) -> ForwardInputs[Array]:
        """`block_tables` has all of each group's tables, with this step's first."""
        array: Any = packed
        query_starts = array[self._query_starts]
        lengths = array[self._sequence_lengths]
        attention = []
        for tables, slots in zip(block_tables, self._slot_mappings, strict=True):
            used_tables = self._used_part(tables)
            attention.append(AttentionBatch(query_starts, lengths, used_tables, array[slots]))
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

    def _used_part(self, tables: Any) -> Any:
        """A view, if the step takes the tables' whole width, as a bucket does."""
        num_seqs, width = self._table_shape
        if width == tables.shape[1]:
            return tables[:num_seqs]
        used = tables[:num_seqs, :width]
        return used.copy() if isinstance(used, np.ndarray) else used.contiguous()

    def _reserve(self, size: int, fill: int = 0) -> slice:
        start = len(self._padding)
        self._starts.append(start)
        self._padding += [fill] * (ceil_div(size, _ALIGNMENT) * _ALIGNMENT)
        return slice(start, start + size)


_cached_layout = lru_cache(InputLayout)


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
        self._block_tables = [HostBlockTables(shapes, group) for group in range(num_groups)]

    def build(self, plan: StepPlan) -> ForwardInputs[np.ndarray]:
        """Every result must reach the device, in order, as it holds only the tables' changes."""
        chunks = plan.chunks
        rows = [chunk.row for chunk in chunks]
        table_updates = {}
        for group, tables in enumerate(self._block_tables):
            if update := tables.advance(chunks, rows):
                table_updates[group] = update

        unpadded = self._gather_tokens(chunks, rows)
        if self._uses_mrope:
            unpadded.positions = self._mrope_positions(plan)
        if self._contents.has_lora:
            unpadded.lora_slots = self._lora_slots(plan)
        if self._contents.has_states:
            unpadded.state_sources, unpadded.state_targets = _state_blocks(chunks)

        layout = self._layout_for(len(unpadded.token_ids), unpadded.sequence_lengths)
        words = layout.pack(unpadded)
        for update in table_updates.values():
            words += update.words
        packed = np.fromiter(words, self._shapes.index_dtype, len(words))
        inputs = layout.views_of(packed, [each.tables for each in self._block_tables])
        inputs.num_placeholders = unpadded.num_placeholders
        inputs.table_updates = table_updates
        return inputs

    def _gather_tokens(self, chunks: list[Chunk], rows: list[int]) -> _UnpaddedInputs:
        token_ids: list[int] = []
        num_placeholders = 0
        for chunk in chunks:
            if chunk.token_ids:
                token_ids += chunk.token_ids
            else:  # a decode whose token is still on the device
                token_ids.append(token_placeholder(chunk.row))
                num_placeholders += 1

        if len(token_ids) == len(chunks):  # only decodes
            positions = [chunk.start for chunk in chunks]
            return _UnpaddedInputs(
                token_ids=token_ids,
                num_placeholders=num_placeholders,
                positions=positions,
                query_starts=list(range(len(chunks) + 1)),
                sequence_lengths=[position + 1 for position in positions],
                slot_mappings=[
                    each.slots_of_decodes(rows, positions) for each in self._block_tables
                ],
            )
        ends = [chunk.end for chunk in chunks]
        positions = []
        for chunk, end in zip(chunks, ends, strict=True):
            positions += range(chunk.start, end)
        return _UnpaddedInputs(
            token_ids=token_ids,
            num_placeholders=num_placeholders,
            positions=positions,
            query_starts=list(accumulate([chunk.num_tokens for chunk in chunks], initial=0)),
            sequence_lengths=ends,
            slot_mappings=[each.slots_of_chunks(chunks) for each in self._block_tables],
        )

    def _mrope_positions(self, plan: StepPlan) -> list[int]:
        for sequence in plan.new_sequences:
            self._mrope_spans_of_row[sequence.row] = sequence.image_spans
        positions: list[int] = []
        for chunk in plan.chunks:
            if spans := self._mrope_spans_of_row.get(chunk.row):
                positions += mrope_positions(spans, chunk.start, chunk.end)
            else:
                positions += range(chunk.start, chunk.end)
        return positions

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
