"""The one model runner, for every platform."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Generic, NamedTuple

import numpy as np
from msgspec import Struct
from torch import Tensor

from manyrail import sdk
from manyrail.sdk.step import Chunk, ChunkMasks, StepPlan, StepResult
from manyrail.worker.graph_runner import GraphRunner
from manyrail.worker.inference_mode import inference_mode
from manyrail.worker.input_batch import Array, ForwardInputs, InputBuilder
from manyrail.worker.input_embedder import InputEmbedder
from manyrail.worker.last_tokens import LastSampledTokens
from manyrail.worker.logits_processors import LogitsProcessorRunner
from manyrail.worker.model_loader import LoadedModel
from manyrail.worker.mtp import MtpDrafter
from manyrail.worker.prompt_logprobs import compute_prompt_logprobs, prompt_logprob_indices
from manyrail.worker.results import parse_step_result
from manyrail.worker.sampling_batch import SamplingBatchBuilder
from manyrail.worker.sampling_penalties import PenaltyStates, PenaltyStep
from manyrail.worker.sampling_state import SamplePosition, SamplingState, list_sample_positions
from manyrail.worker.shapes import StepShapes
from manyrail.worker.uploads import upload_together


class _Uploads(NamedTuple, Generic[Array]):
    """All that a step sends to the device. A field is empty if the step does not need it."""

    model_inputs: list[Array]
    sampling: list[Array]
    penalties: list[Array]
    logits_indices: list[Array]
    """The tokens whose hidden states are sampled from."""
    sampled_rows: list[Array]
    """Where `LastSampledTokens` stores each sampled token, if that has changed."""
    prompt_logprob_indices: list[Array]
    mtp: list[Array]


class ForwardOutput(Struct):
    """A step between its forward pass and its sampling."""

    chunks: list[Chunk]
    sample_positions: list[SamplePosition]
    sampling_builder: SamplingBatchBuilder
    logits: Tensor
    sampling_batch: sdk.SamplingBatch
    penalties: PenaltyStep | None
    penalty_inputs: list[Tensor]
    sampled_rows: list[Tensor]
    prompt_logprobs: list[Tensor]
    mtp_inputs: list[Tensor]
    """Empty without an MTP head."""


class ModelRunner:
    """Runs a step plan on one device: `forward`, and then `sample`.

    A step uploads its inputs at once, and any grammar masks after the forward pass. Images are
    uploaded on their own. It downloads once, and waits for the device only then.

    Every chunk's last token is sampled from, even in mid-prompt, where the token is discarded. It
    costs one row of logits, and finds a NaN before the chunk's blocks enter the prefix cache.
    """

    def __init__(
        self,
        platform: sdk.Platform,
        model: LoadedModel,
        shapes: StepShapes,
        processors: Mapping[str, Callable[..., sdk.LogitsProcessor]] | None = None,
    ) -> None:
        self._platform = platform
        self._model = model
        self._shapes = shapes
        self._input_builder = InputBuilder(
            shapes,
            num_groups=len(model.caches),
            has_lora=model.loras is not None,
            has_states=model.states is not None,
            uses_mrope=bool(model.tower and model.tower.uses_mrope),
        )
        self._input_embedder = None
        if model.tower:
            self._input_embedder = InputEmbedder(platform, model.tower, model.dtype)
        self._graph_runner = GraphRunner(model, shapes, platform.device)
        self._logits_processors = LogitsProcessorRunner(processors or {})
        self._sampling_states: dict[int, SamplingState] = {}  # by row
        self._sampling_builder = SamplingBatchBuilder([], 0)
        self._rows_with_history: set[int] = set()
        self._sampled_rows: list[int] = []  # that of each sample position in the last step
        self._device_sampled_rows: list[Tensor] = []  # the same, once they are uploaded
        self._last_tokens: LastSampledTokens | None = None
        # A pipeline samples on one device and embeds on another: its tokens pass through the host.
        if platform.capabilities.steps_in_flight > 1 and model.pipeline is None:
            self._last_tokens = LastSampledTokens(platform, shapes)
        self._penalty_states = PenaltyStates(platform, model, shapes, self._last_tokens)
        self.mtp: MtpDrafter | None = None
        if model.mtp_head:
            self.mtp = MtpDrafter(
                platform,
                model,
                shapes,
                self._input_builder,
                self._graph_runner,
                self._sampling_states,
                self._penalty_states,
            )

    @inference_mode
    def forward(self, plan: StepPlan) -> ForwardOutput | None:
        """Computes a step's logits. Pipeline stages before the last return None."""
        model = self._model
        if model.loras:
            model.loras.load_for(plan.new_sequences)

        # Prepare the inputs.
        inputs = self._input_builder.build(plan)
        if self._input_embedder:
            self._input_embedder.prepare(plan, inputs)
        if model.pipeline and not model.pipeline.shard.is_last_stage:
            (packed,) = self._platform.upload([inputs.packed])
            model.pipeline.send(self._graph_runner.run(inputs, packed))
            return None
        sample_positions = list_sample_positions(plan.chunks)
        sampling_builder = self._update_sampling_states(plan, sample_positions)
        padded_size = sampling_builder.padded_size
        penalties = self._penalty_states.prepare(plan, sample_positions, padded_size)

        # Upload them.
        arrays = self._gather_uploads(plan, inputs, sample_positions, sampling_builder, penalties)
        uploads = _Uploads(*upload_together(self._platform, arrays))
        (packed,) = uploads.model_inputs
        self._device_sampled_rows = uploads.sampled_rows or self._device_sampled_rows
        self._fill_placeholders(inputs, packed, len(plan.chunks))

        # Run the model, pick the tokens to sample from, and project them to logits.
        mtp_inputs = []
        prompt_logprobs = []
        if self._can_skip_unsampled_tokens(inputs, uploads):
            hidden = self._graph_runner.run_selected(inputs, packed, uploads.logits_indices[0])
        else:
            hidden = self._graph_runner.run(inputs, packed)
            if self.mtp:
                mtp_inputs = [hidden, *uploads.mtp]
            if indices := uploads.prompt_logprob_indices:
                num_top = sampling_builder.num_prompt_logprobs
                prompt_logprobs = compute_prompt_logprobs(model, hidden, indices, num_top)
            if uploads.logits_indices:
                hidden = model.last_token_hidden_states(hidden, uploads.logits_indices[0])
        if self._input_embedder:
            self._input_embedder.finish()
        return ForwardOutput(
            chunks=plan.chunks,
            sample_positions=sample_positions,
            sampling_builder=sampling_builder,
            logits=model.compute_logits(hidden),
            sampling_batch=sampling_builder.build(uploads.sampling),
            penalties=penalties,
            penalty_inputs=uploads.penalties,
            sampled_rows=self._device_sampled_rows,
            prompt_logprobs=prompt_logprobs,
            mtp_inputs=mtp_inputs,
        )

    @inference_mode
    def sample(
        self, step: ForwardOutput, grammar_masks: ChunkMasks | None = None
    ) -> Callable[[], StepResult]:
        """Samples and starts the download. Calling the returned function waits for the step."""
        model = self._model
        sampling_builder = step.sampling_builder
        sample_positions = step.sample_positions

        batch = step.sampling_batch
        if grammar_masks:
            masks = self._platform.upload(
                sampling_builder.masks_with_grammars(sample_positions, grammar_masks)
            )
            batch = replace(batch, masks=sdk.TokenMasks(*masks))

        logits = step.logits
        errors: dict[int, str] = {}  # by sample position
        if sampling_builder.has_processors:
            logits, errors = self._logits_processors.apply(
                logits, sample_positions, sampling_builder.states
            )
        if model.loras:
            errors |= model.loras.load_errors_for_rows(
                [sample_pos.chunk.row for sample_pos in sample_positions]
            )
        if step.penalties:
            if sampling_builder.num_logprobs is not None:  # which are those of the raw logits
                logits = logits.clone()
            logits = self._penalty_states.apply(step.penalties, step.penalty_inputs, logits)

        token_ids = model.sampler(logits, batch)
        if self._last_tokens:
            self._last_tokens.store(step.sampled_rows[0], token_ids)

        outputs = [token_ids]
        if sampling_builder.num_logprobs is not None:  # of the raw logits, before any processor
            outputs += model.logprobs(
                step.logits, token_ids.clamp(min=0), sampling_builder.num_logprobs
            )
        wait = self._platform.download(outputs + step.prompt_logprobs)
        if self.mtp:  # last, so that the download need not wait for it
            self.mtp.follow_step(token_ids, *step.mtp_inputs)
        chunks = step.chunks  # `step` would keep the logits alive while the result is in flight
        return lambda: parse_step_result(chunks, sampling_builder, wait(), errors)

    def _fill_placeholders(
        self, inputs: ForwardInputs[np.ndarray], packed: Tensor, num_chunks: int
    ) -> None:
        if not (self._last_tokens and inputs.num_placeholders):
            return
        token_ids = inputs.layout.token_ids_of(packed)
        if inputs.num_placeholders == num_chunks:
            self._last_tokens.fill(token_ids, self._device_sampled_rows[0])
        else:
            self._last_tokens.fill_placeholders(token_ids)

    def _can_skip_unsampled_tokens(
        self, inputs: ForwardInputs[np.ndarray], uploads: _Uploads[Tensor]
    ) -> bool:
        """Whether the step has hidden states that nothing reads, and is too large for a graph.

        That goes by the platform's buckets, and not by what this rank captures: ranks must agree.
        """
        if not uploads.logits_indices or uploads.prompt_logprob_indices or self.mtp:
            return False
        return inputs.layout.num_tokens not in self._platform.capabilities.token_buckets

    def _update_sampling_states(
        self, plan: StepPlan, sample_positions: list[SamplePosition]
    ) -> SamplingBatchBuilder:
        """Returns the builder for this step's rows: the last step's, if they are the same."""
        for sequence in plan.new_sequences:
            state = SamplingState(sequence, self._model.vocab_size)
            self._sampling_states[sequence.row] = state
            self._rows_with_history.discard(sequence.row)
            if state.needs_history:
                self._rows_with_history.add(sequence.row)
        if self._rows_with_history:
            for chunk in plan.chunks:
                self._sampling_states[chunk.row].update(chunk)

        rows = [sample_pos.chunk.row for sample_pos in sample_positions]
        if plan.new_sequences or rows != self._sampled_rows:
            states = [self._sampling_states[row] for row in rows]
            self._sampling_builder = SamplingBatchBuilder(states, self._shapes.padded(len(states)))
            self._sampled_rows = rows
            self._device_sampled_rows = []
        return self._sampling_builder

    def _gather_uploads(
        self,
        plan: StepPlan,
        inputs: ForwardInputs[np.ndarray],
        sample_positions: list[SamplePosition],
        sampling_builder: SamplingBatchBuilder,
        penalties: PenaltyStep | None,
    ) -> _Uploads[np.ndarray]:
        uploads = _Uploads(
            model_inputs=[inputs.packed],
            sampling=sampling_builder.host_arrays(sample_positions),
            penalties=penalties.arrays if penalties else [],
            logits_indices=[],
            sampled_rows=[],
            prompt_logprob_indices=[],
            mtp=self.mtp.prepare_step(plan, inputs.layout.num_tokens) if self.mtp else [],
        )
        query_starts = inputs.query_starts
        # In an unpadded decode step every token is sampled from, so none has to be picked out.
        if len(sample_positions) != len(inputs.token_ids):
            indices = [
                query_starts.item(sample_pos.chunk_index) + sample_pos.offset
                for sample_pos in sample_positions
            ]
            uploads.logits_indices.append(
                self._shapes.pad_indices(indices, sampling_builder.padded_size)
            )
        if self._last_tokens and not self._device_sampled_rows:
            uploads.sampled_rows.append(
                self._last_tokens.padded_rows(self._sampled_rows, sampling_builder.padded_size)
            )
        if sampling_builder.has_prompt_logprobs:
            arrays = prompt_logprob_indices(plan.chunks, query_starts, self._shapes)
            uploads.prompt_logprob_indices.extend(arrays)
        return uploads
