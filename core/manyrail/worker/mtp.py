"""Drafts tokens with the model's own multi-token-prediction (MTP) head."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from manyrail import sdk
from manyrail.sdk.step import Chunk, StepPlan
from manyrail.worker.graph_runner import GraphRunner
from manyrail.worker.input_batch import ForwardInputs, InputBuilder
from manyrail.worker.last_tokens import resolve_placeholders, token_placeholder
from manyrail.worker.model_loader import LoadedModel
from manyrail.worker.sampling_batch import SamplingBatchBuilder
from manyrail.worker.sampling_penalties import PenaltyStates, PenaltyStep
from manyrail.worker.sampling_state import SamplingState, list_sample_positions
from manyrail.worker.shapes import StepShapes
from manyrail.worker.uploads import upload_together


class _Round(NamedTuple):
    """One round of a `DraftPlan`, ready to be uploaded."""

    inputs: ForwardInputs[np.ndarray]
    sampling_builder: SamplingBatchBuilder
    penalties: PenaltyStep | None
    arrays: list[np.ndarray]
    """The packed inputs, and then the sampler's."""


def mtp_bytes(model: LoadedModel, shapes: StepShapes, num_tokens: int) -> int:
    """What drafting holds beyond the activations of one of the model's layers."""
    num_predictions = shapes.max_num_seqs * (shapes.max_mtp_drafts + 1) + 1
    num_inputs = 3 * num_tokens  # each token's hidden state, and the two halves that the head joins
    return (num_predictions + num_inputs) * model.hidden_size * model.dtype.itemsize


class MtpDrafter:
    """Keeps the head's cache level with the model's, and drafts from it on request.

    From token `i`'s hidden state and token `i + 1`, the head predicts the hidden state of token
    `i + 1`, and fills slot `i` of its cache. It follows every step, whether drafts are wanted or
    not, so any sequence can start to speculate at any time. The last slot of a shared block may
    thus come from another request's next token, which can only cost a draft.
    """

    def __init__(
        self,
        platform: sdk.Platform,
        model: LoadedModel,
        shapes: StepShapes,
        input_builder: InputBuilder,
        graph_runner: GraphRunner,
        sampling_states: Mapping[int, SamplingState],
        penalty_states: PenaltyStates,
    ) -> None:
        """The last four are the model runner's own."""
        self._platform = platform
        self._model = model
        self._shapes = shapes
        self._input_builder = input_builder
        self._graph_runner = graph_runner
        self._sampling_states = sampling_states
        self._penalty_states = penalty_states
        self._known_token_ids: dict[int, list[int]] = {}  # by row, as of the sequence's start
        self._first_sampled_position: dict[int, int] = {}  # by row, in its last chunk

        # The prediction for each token that a row's last chunk sampled: which of them was the last
        # to be accepted is not yet known. All other tokens' predictions go to one spare entry.
        self._entries_per_row = shapes.max_mtp_drafts + 1
        self._spare_entry = shapes.max_num_seqs * self._entries_per_row
        self._predictions = torch.empty(
            self._spare_entry + 1, model.hidden_size, dtype=model.dtype, device=platform.device
        )

    def prepare_step(self, plan: StepPlan, num_tokens: int) -> list[np.ndarray]:
        """The arrays to upload for `follow_step`, padded to the step's `num_tokens`."""
        for sequence in plan.new_sequences:
            self._known_token_ids[sequence.row] = sequence.token_ids

        next_ids: list[int] = []
        entries: list[int] = []
        num_sampled = 0
        for chunk in plan.chunks:
            sampled = range(num_sampled, num_sampled + chunk.num_drafts + 1)
            num_sampled = sampled.stop
            num_unsampled = chunk.num_tokens - len(sampled)
            next_ids += chunk.token_ids[1 : num_unsampled + 1]
            if chunk.should_sample:  # a draft is followed by the token sampled in the next's place
                next_ids += map(token_placeholder, sampled)
            else:
                next_ids.append(self._known_token_ids[chunk.row][chunk.end])

            first_entry = chunk.row * self._entries_per_row
            entries += [self._spare_entry] * num_unsampled
            entries += range(first_entry, first_entry + len(sampled))
            self._first_sampled_position[chunk.row] = chunk.end - chunk.num_drafts
        return [
            self._shapes.pad_indices(next_ids, num_tokens),
            self._shapes.pad_indices(entries, num_tokens, fill=self._spare_entry),
        ]

    def follow_step(
        self, sampled: Tensor, hidden: Tensor, next_ids: Tensor, entries: Tensor
    ) -> None:
        """Runs the head over all the tokens of a step that has just sampled."""
        next_ids = resolve_placeholders(next_ids, sampled.clamp(min=0))
        self._predictions.index_put_((entries,), self._graph_runner.run_mtp_head(next_ids, hidden))

    @torch.inference_mode()
    def draft(self, rounds: list[list[Chunk]]) -> list[list[int]]:
        """Returns each round's tokens, after one upload and one download.

        A round is a step in which predictions stand in for the model's hidden states. It samples
        with each request's own noise, but its penalties do not count the earlier drafts.
        """
        for chunk in rounds[0]:
            self._sampling_states[chunk.row].update(chunk)
        prepared = [self._prepare_round(chunks, is_first=chunks is rounds[0]) for chunks in rounds]
        entries = [self._entry_of_last_token(chunk) for chunk in rounds[0]]
        padded_entries = self._shapes.pad_indices(entries, self._shapes.padded(len(entries)))
        groups = [[padded_entries]]
        for each in prepared:
            groups += [each.arrays, each.penalties.arrays if each.penalties else []]
        (first_entries,), *uploads = upload_together(self._platform, groups)

        model = self._model
        hidden = self._predictions.index_select(0, first_entries)
        drafts = []
        for current, (packed, *sampling), penalty_inputs in zip(
            prepared, uploads[::2], uploads[1::2], strict=True
        ):
            hidden = hidden[: current.inputs.layout.num_tokens]
            logits = model.compute_logits(hidden)
            if current.penalties:
                logits = self._penalty_states.apply(current.penalties, penalty_inputs, logits)
            token_ids = model.sampler(logits, current.sampling_builder.build(sampling))
            drafts.append(token_ids)
            if current is prepared[-1]:
                self._graph_runner.update_block_tables(current.inputs, packed)
            else:
                self._graph_runner.plan(current.inputs, packed)
                hidden = self._graph_runner.run_mtp_head(token_ids.clamp(min=0), hidden)

        arrays = self._platform.download(drafts)()
        return [ids[: len(chunks)].tolist() for ids, chunks in zip(arrays, rounds, strict=True)]

    def _prepare_round(self, chunks: list[Chunk], is_first: bool) -> _Round:
        inputs = self._input_builder.build(StepPlan([], chunks))
        states = [self._sampling_states[chunk.row] for chunk in chunks]
        sampling_builder = SamplingBatchBuilder(states, inputs.layout.num_tokens)
        sample_positions = list_sample_positions(chunks)
        sampling = sampling_builder.host_arrays(sample_positions)
        counted = StepPlan([], chunks if is_first else [])  # a later round's inputs are drafts
        penalties = self._penalty_states.prepare(
            counted, sample_positions, inputs.layout.num_tokens
        )
        return _Round(inputs, sampling_builder, penalties, [inputs.packed, *sampling])

    def _entry_of_last_token(self, chunk: Chunk) -> int:
        num_accepted = chunk.start - self._first_sampled_position[chunk.row]
        # It is -1 if the engine dropped the step's token. Those drafts will just be rejected.
        return chunk.row * self._entries_per_row + max(num_accepted, 0)
