"""Turns the sequences' sampling states into the tensors of a `SamplingBatch`."""

import numpy as np
from torch import Tensor

from manyrail.sdk import LogitEdits, SamplingBatch, TokenMasks
from manyrail.sdk.step import ChunkMasks
from manyrail.worker.sampling_state import SamplePosition, SamplingState
from manyrail.worker.shapes import pad

_LOW_32_BITS = 0xFFFFFFFF


class SamplingBatchBuilder:
    """Builds each step's `SamplingBatch`, for as long as the same sequences run.

    Temperatures, filters and fixed masks are thus uploaded once, and not for every token. Greedy
    rows without edits have nothing else, so their steps upload nothing and share one batch.
    """

    def __init__(self, states: list[SamplingState], padded_size: int) -> None:
        """`states` has an entry for each sample position of the step."""
        self.states = states
        self.padded_size = padded_size
        specs = [state.spec for state in states]
        self.specs = specs

        wanted = [spec.num_logprobs for spec in specs if spec.num_logprobs is not None]
        self.num_logprobs = max(wanted, default=None)
        self.has_prompt_logprobs = any(spec.num_prompt_logprobs is not None for spec in specs)
        self.num_prompt_logprobs = max((spec.num_prompt_logprobs or 0 for spec in specs), default=0)
        self.has_processors = any(spec.processors for spec in specs)

        random = [spec for spec in specs if spec.temperature > 0]
        self._all_greedy = not random
        self._any_filter = any(spec.min_p or spec.top_k or spec.top_p < 1 for spec in random)
        self._logits_rows_with_edits = [
            index for index, state in enumerate(states) if state.has_bias_bans_or_penalties
        ]
        self._allowed_masks = {
            index: state.allowed_mask
            for index, state in enumerate(states)
            if state.allowed_mask is not None
        }

        self._host_constants = [
            pad([spec.temperature for spec in specs], padded_size, np.float32),
            pad([spec.min_p for spec in specs], padded_size, np.float32),
            pad([spec.top_k for spec in specs], padded_size, np.int32),
            pad([spec.top_p for spec in specs], padded_size, np.float32, fill=1),
            *self._mask_arrays(self._allowed_masks),
        ]
        self._device_constants: list[Tensor] = []
        self._batch: SamplingBatch | None = None

    def host_arrays(self, sample_positions: list[SamplePosition]) -> list[np.ndarray]:
        """The arrays that this step has to upload."""
        if self._batch and self._all_greedy and not self._logits_rows_with_edits:
            return []
        # Each row's Philox key and counter, which the sdk calls its random-number stream.
        philox_inputs = [
            (spec.seed & _LOW_32_BITS, spec.seed >> 32, sample_pos.position, spec.sample_index)
            for spec, sample_pos in zip(self.specs, sample_positions, strict=True)
        ]
        padded = pad(philox_inputs, self.padded_size, np.uint32, fill=(0, 0, 0, 0))
        arrays = [*self._host_constants, padded.view(np.int32)]
        if self._logits_rows_with_edits:
            arrays += self._edit_arrays(sample_positions)
        return arrays

    def build(self, tensors: list[Tensor]) -> SamplingBatch:
        """Takes what `host_arrays` returned, once that is on the device."""
        if self._batch and not tensors:
            return self._batch
        num_constants = len(self._host_constants)
        self._device_constants += tensors[:num_constants]
        self._host_constants = []
        temperature, min_p, top_k, top_p, *masks = self._device_constants
        philox_inputs, *edits = tensors[num_constants:]
        self._batch = SamplingBatch(
            temperature,
            min_p,
            top_k,
            top_p,
            philox_inputs,
            self._all_greedy,
            self._any_filter,
            TokenMasks(*masks) if masks else None,
            LogitEdits(*edits) if edits else None,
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

    def _edit_arrays(self, sample_positions: list[SamplePosition]) -> list[np.ndarray]:
        """The fields of `LogitEdits`, or nothing."""
        parts = []
        for index in self._logits_rows_with_edits:
            if not sample_positions[index].chunk.should_sample:
                continue
            if edits := self.states[index].logit_edits(sample_positions[index]):
                rows = np.full(len(edits.token_ids), index, np.int32)
                parts.append([rows, *edits])
        return [np.concatenate(field) for field in zip(*parts, strict=True)]
