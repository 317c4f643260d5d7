"""Keeps each sequence's token counts on the device, so that penalties need no history."""

from typing import Generic, NamedTuple

import numpy as np
import torch
from torch import Tensor

from manyrail import sdk
from manyrail.sdk.step import NewSequence, StepPlan
from manyrail.worker.input_batch import Array
from manyrail.worker.last_tokens import LastSampledTokens
from manyrail.worker.model_loader import LoadedModel
from manyrail.worker.sampling_state import OutputTracker, SamplePosition, TokenBiases, join_biases
from manyrail.worker.shapes import StepShapes, pad

# What a token adds to `Penalties.counts`.
_IN_PROMPT = 1
_IN_OUTPUT = 2
_MIN_TABLE_LENGTH = 256


def token_count_bytes(model: LoadedModel, shapes: StepShapes) -> int:
    """What `PenaltyStates` allocates, once a sequence has a penalty."""
    return shapes.max_num_seqs * model.vocab_size * torch.int32.itemsize


class _PenalizedSequence(OutputTracker):
    """What the host keeps of a sequence with penalties, none of which grows with its length."""

    def __init__(self, sequence: NewSequence) -> None:
        super().__init__(sequence)
        spec = sequence.sampling
        self.num_prompt_tokens = sequence.num_prompt_tokens
        self.coefficients = (spec.frequency_penalty, spec.presence_penalty)
        self.biases = TokenBiases(spec.logit_bias) if spec.logit_bias else None
        self.max_tokens_covered = 0
        """Up to this length, drafts included, the table has an entry for any count."""


class _Fields(NamedTuple, Generic[Array]):
    """What a step uploads for its penalties. A field is empty if there is nothing to send."""

    counted: list[Array]
    """Where each new token's sequence starts in the flat counts, its id, and what it adds."""
    parameters: list[Array]
    table: list[Array]
    sequence_of_row: list[Array]
    drafts: list[Array]
    biases: list[Array]


class PenaltyStep(NamedTuple):
    """One step's work for `PenaltyStates.apply`."""

    new_rows: list[int]
    fields: _Fields[np.ndarray]

    @property
    def arrays(self) -> list[np.ndarray]:
        """Those to upload."""
        return [array for field in self.fields for array in field]


class PenaltyStates:
    """The state behind `sdk.Penalties`, by row. A step sends only what has changed.

    A token is counted when it comes back as an input, from the host or from `last_tokens`. One that
    is discarded, or a draft that is rejected, is thus never counted.
    """

    def __init__(
        self,
        platform: sdk.Platform,
        model: LoadedModel,
        shapes: StepShapes,
        last_tokens: LastSampledTokens | None,
    ) -> None:
        self._device = platform.device
        self._kernel = model.apply_penalties
        self._vocab_size = model.vocab_size
        self._last_tokens = last_tokens
        self._sequences: dict[int, _PenalizedSequence] = {}  # by row
        self._repetition = np.ones(shapes.max_num_seqs, np.float32)
        self._table_starts = np.zeros(shapes.max_num_seqs, np.int32)
        self._table = np.zeros(0, np.float32)
        self._table_spans: dict[tuple[float, float], range] = {}  # by coefficients

        # On the device. The lists are emptied when they go out of date.
        self._counts: Tensor | None = None
        self._device_parameters: list[Tensor] = []
        self._device_table: list[Tensor] = []

    def prepare(
        self, plan: StepPlan, sample_positions: list[SamplePosition], padded_size: int
    ) -> PenaltyStep | None:
        """Follows a plan, and readies those positions' penalties. None if there is no work."""
        started = [sequence for sequence in plan.new_sequences if self._start(sequence)]
        if not self._sequences:
            return None
        sequences = self._sequences
        sequence_of_row = [
            each.chunk.row if each.chunk.row in sequences else -1 for each in sample_positions
        ]
        # A finished sequence stays here until its row is reused, and must not slow the others.
        if not started and max(sequence_of_row) < 0:
            return None

        counted = [*map(_known_tokens, started), self._follow(plan)]
        rows, token_ids, amounts = np.concatenate(counted, axis=1)
        fields: _Fields[np.ndarray] = _Fields([], [], [], [], [], [])
        if len(rows):
            starts = rows.astype(np.int64) * self._vocab_size
            fields.counted.extend([starts, token_ids, amounts])
        if not self._device_parameters:  # copies, as a tensor may share its array's memory
            fields.parameters.extend([self._repetition.copy(), self._table_starts.copy()])
        if not self._device_table:
            fields.table.append(self._table)
        fields.sequence_of_row.append(pad(sequence_of_row, padded_size, np.int32, fill=-1))
        if max_drafts := max([chunk.num_drafts for chunk in plan.chunks], default=0):
            fields.drafts.append(_pad_drafts(sample_positions, padded_size, max_drafts))
        if biases := self._biases_of(sequence_of_row):
            fields.biases.extend(join_biases(biases))
        return PenaltyStep([sequence.row for sequence in started], fields)

    def apply(self, step: PenaltyStep, tensors: list[Tensor], logits: Tensor) -> Tensor:
        """Updates the counts, and penalizes the logits, which it may overwrite.

        `tensors` are the step's `arrays` on the device. Call it before the step stores its tokens.
        """
        remaining = iter(tensors)
        fields = _Fields(*([next(remaining) for _ in field] for field in step.fields))
        self._device_parameters = fields.parameters or self._device_parameters
        self._device_table = fields.table or self._device_table
        counts = self._update_counts(step.new_rows, fields.counted)
        if fields.biases:
            rows, token_ids, bias = fields.biases
            logits.index_put_((rows, token_ids), logits[rows, token_ids] + bias)
        (sequence_of_row,) = fields.sequence_of_row
        state = (counts, *self._device_parameters, *self._device_table)
        return self._kernel(logits, sdk.Penalties(sequence_of_row, *state, *fields.drafts))

    def _start(self, new: NewSequence) -> bool:
        """Gives a row to a new sequence. Returns whether that has penalties."""
        if not new.sampling.has_penalties:
            self._sequences.pop(new.row, None)
            return False
        if self._counts is None:  # not cleared, so that host memory is committed only as it is used
            shape = (len(self._repetition), self._vocab_size)
            self._counts = torch.empty(shape, dtype=torch.int32, device=self._device)
        sequence = _PenalizedSequence(new)
        self._sequences[new.row] = sequence
        self._repetition[new.row] = new.sampling.repetition_penalty
        self._point_at_table(new.row, sequence)
        return True

    def _follow(self, plan: StepPlan) -> np.ndarray:
        """The output tokens that a plan reveals, like `_known_tokens`. Makes the table fit them."""
        rows = []
        token_ids = []
        is_outgrown = False
        for chunk in plan.chunks:
            if sequence := self._sequences.get(chunk.row):
                for token_id in sequence.advance(chunk):
                    rows.append(chunk.row)
                    token_ids.append(token_id)
                if sequence.num_tokens + chunk.num_drafts > sequence.max_tokens_covered:
                    is_outgrown = True
        for new in plan.new_sequences:  # which need not have a chunk yet
            if sequence := self._sequences.get(new.row):
                is_outgrown |= sequence.num_tokens > sequence.max_tokens_covered
        if is_outgrown:
            self._rebuild_table()
        return np.array([rows, token_ids, [_IN_OUTPUT] * len(rows)], np.int32)

    def _rebuild_table(self) -> None:
        """Gives each pair of coefficients that is in use room for twice its longest output."""
        lengths: dict[tuple[float, float], int] = {}
        for sequence in self._sequences.values():
            max_count = sequence.num_tokens + len(sequence.drafts) - sequence.num_prompt_tokens
            length = lengths.get(sequence.coefficients, _MIN_TABLE_LENGTH)
            lengths[sequence.coefficients] = max(length, 2 * max_count)

        table = np.zeros(sum(lengths.values()), np.float32)
        spans = {}
        start = 0
        for (frequency, presence), length in lengths.items():
            table[start + 1 : start + length] = np.arange(1, length) * frequency + presence
            spans[frequency, presence] = range(start, start + length)
            start += length
        self._device_table = []
        self._table = table
        self._table_spans = spans
        for row, sequence in self._sequences.items():
            self._point_at_table(row, sequence)

    def _point_at_table(self, row: int, sequence: _PenalizedSequence) -> None:
        span = self._table_spans.get(sequence.coefficients, range(0))
        sequence.max_tokens_covered = sequence.num_prompt_tokens + len(span) - 1
        self._table_starts[row] = span.start
        self._device_parameters = []

    def _biases_of(self, sequence_of_row: list[int]) -> dict[int, TokenBiases]:
        return {
            index: biases
            for index, row in enumerate(sequence_of_row)
            if row >= 0 and (biases := self._sequences[row].biases)
        }

    def _update_counts(self, new_rows: list[int], counted: list[Tensor]) -> Tensor:
        assert self._counts is not None
        for row in new_rows:
            self._counts[row].zero_()
        if counted:
            starts, token_ids, amounts = counted
            if self._last_tokens:
                self._last_tokens.fill_placeholders(token_ids)
            self._counts.view(-1).index_add_(0, starts + token_ids, amounts)
        return self._counts


def _known_tokens(sequence: NewSequence) -> np.ndarray:
    """`[3, tokens]`: the row, the id and the amount of each token that a sequence starts with."""
    token_ids = np.array(sequence.token_ids, np.int32)
    prompt = np.sort(token_ids[: sequence.num_prompt_tokens])
    prompt = prompt[np.diff(prompt, prepend=-1) > 0]  # several times as fast as `np.unique`
    output = token_ids[sequence.num_prompt_tokens :]
    counted = np.empty((3, len(prompt) + len(output)), np.int32)
    counted[0] = sequence.row
    counted[1] = np.concatenate([prompt, output])
    counted[2] = np.repeat([_IN_PROMPT, _IN_OUTPUT], [len(prompt), len(output)])
    return counted


def _pad_drafts(sample_positions: list[SamplePosition], num_rows: int, width: int) -> np.ndarray:
    drafts = np.full((num_rows, width), -1, np.int32)
    for index, sample_pos in enumerate(sample_positions):
        if sample_pos.drafts:
            drafts[index, : len(sample_pos.drafts)] = sample_pos.drafts
    return drafts
