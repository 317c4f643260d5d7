"""Turns the sequences' sampling states into the tensors of a `SamplingBatch`."""

import numpy as np
from torch import Tensor

from manyrail.sdk import LogitEdits, SamplingBatch, TokenMasks
from manyrail.sdk.step import ChunkMasks, SamplingSpec
from manyrail.worker.sampling_state import (
    RECORD,
    SamplePosition,
    SamplingState,
    TokenBiases,
    join_biases,
    pack_record,
)

_PADDING = pack_record(SamplingSpec())
_POSITION = 2  # its column in a random stream


class SamplingBatchBuilder:
    """Builds each step's `SamplingBatch`, for as long as the same sequences run.

    Temperatures, filters and fixed masks are thus uploaded once, and biases and bans when they
    change. Greedy rows have nothing else, so their steps upload nothing and share one batch.
    """

    def __init__(self, states: list[SamplingState], padded_size: int) -> None:
        """`states` has an entry for each sample position of the step."""
        self.states = states
        self.padded_size = padded_size
        self.specs = [state.spec for state in states]
        packed = [state.record for state in states] + [_PADDING] * (padded_size - len(states))
        records = np.frombuffer(b"".join(packed), RECORD)

        num_logprobs = int(records["num_logprobs"].max(initial=-1))
        num_prompt_logprobs = int(records["num_prompt_logprobs"].max(initial=-1))
        self.num_logprobs = num_logprobs if num_logprobs >= 0 else None
        self.has_prompt_logprobs = num_prompt_logprobs >= 0
        self.num_prompt_logprobs = max(num_prompt_logprobs, 0)
        self.has_processors = bool(records["has_processors"].any())

        self._all_greedy = not records["temperature"].any()
        self._any_filter = bool(records["has_filter"].any())
        self._streams = records["stream"]
        self._logits_rows_with_edits: list[int] = records["has_edits"].nonzero()[0].tolist()
        self._allowed_masks = {
            index: mask
            for index in records["has_mask"].nonzero()[0].tolist()
            if (mask := states[index].allowed_mask) is not None
        }

        self._host_constants = [
            *(records[name].copy() for name in ("temperature", "min_p", "top_k", "top_p")),
            *self._mask_arrays(self._allowed_masks),
        ]
        self._device_constants: list[Tensor] = []
        self._host_edits: dict[int, TokenBiases] = {}  # by row of the logits
        self._device_edits: LogitEdits | None = None
        self._batch: SamplingBatch | None = None

    def host_arrays(self, sample_positions: list[SamplePosition]) -> list[np.ndarray]:
        """The arrays that this step has to upload."""
        edits = self._edits_at(sample_positions) if self._logits_rows_with_edits else {}
        has_new_edits = edits != self._host_edits
        if self._batch and self._all_greedy and not has_new_edits:
            return []
        streams = self._streams.copy()
        streams[: len(sample_positions), _POSITION] = [each.position for each in sample_positions]
        arrays = [*self._host_constants, streams.view(np.int32)]
        if has_new_edits:
            self._host_edits = edits
            self._device_edits = None
            arrays += _edit_arrays(edits)
        return arrays

    def build(self, tensors: list[Tensor]) -> SamplingBatch:
        """Takes what `host_arrays` returned, once that is on the device."""
        if self._batch and not tensors:
            return self._batch
        num_constants = len(self._host_constants)
        self._device_constants += tensors[:num_constants]
        self._host_constants = []
        temperature, min_p, top_k, top_p, *masks = self._device_constants
        streams, *edits = tensors[num_constants:]
        if edits:
            self._device_edits = LogitEdits(*edits)
        self._batch = SamplingBatch(
            temperature,
            min_p,
            top_k,
            top_p,
            streams,
            self._all_greedy,
            self._any_filter,
            TokenMasks(*masks) if masks else None,
            self._device_edits,
        )
        return self._batch

    def masks_with_grammars(
        self, sample_positions: list[SamplePosition], grammar_masks: ChunkMasks
    ) -> list[np.ndarray]:
        """`TokenMasks` that allow only what both the grammars and `allowed_token_ids` allow."""
        masks = dict(self._allowed_masks)
        for index, sample_pos in enumerate(sample_positions):
            if sample_pos.chunk_index in grammar_masks:
                mask = grammar_masks[sample_pos.chunk_index][len(sample_pos.drafts)]
                masks[index] = mask & masks[index] if index in masks else mask
        return self._mask_arrays(masks)

    def _mask_arrays(self, masks: dict[int, np.ndarray]) -> list[np.ndarray]:
        """The fields of `TokenMasks`, or nothing."""
        if not masks:
            return []
        mask_of_logits_row = np.full(self.padded_size, -1, np.int32)
        mask_of_logits_row[list(masks)] = range(len(masks))
        return [mask_of_logits_row, np.stack(list(masks.values()))]

    def _edits_at(self, sample_positions: list[SamplePosition]) -> dict[int, TokenBiases]:
        edits_of_row = {}
        for index in self._logits_rows_with_edits:
            sample_pos = sample_positions[index]
            if not sample_pos.chunk.should_sample:
                continue
            if edits := self.states[index].logit_edits(sample_pos):
                edits_of_row[index] = edits
        return edits_of_row


def _edit_arrays(edits_of_row: dict[int, TokenBiases]) -> list[np.ndarray]:
    """The fields of `LogitEdits`, or nothing."""
    if not edits_of_row:
        return []
    rows, token_ids, bias = join_biases(edits_of_row)
    return [rows, token_ids, bias, np.ones_like(bias), np.zeros_like(bias)]
