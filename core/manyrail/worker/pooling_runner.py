"""The model runners of pooling models, whose steps end in vectors instead of sampled tokens."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from itertools import accumulate, chain, pairwise

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from manyrail import sdk
from manyrail.checkpoints.pooling_config import PoolingMode
from manyrail.sdk.model import EncoderInputs, EncoderModel
from manyrail.sdk.step import Chunk, ChunkMasks, ChunkResult, PoolingSpec, StepPlan, StepResult
from manyrail.worker.graph_runner import GraphRunner
from manyrail.worker.inference_mode import inference_mode
from manyrail.worker.input_batch import InputBuilder
from manyrail.worker.model_loader import LoadedModel
from manyrail.worker.shapes import StepShapes

NOT_FINITE = "the model's output is not finite"

PoolingOutput = tuple[list[Chunk], Tensor]


class PoolingRunner(ABC):
    """Has `ModelRunner`'s two calls. The second only downloads."""

    def __init__(self, platform: sdk.Platform, model: LoadedModel, shapes: StepShapes) -> None:
        self._platform = platform
        self._model = model
        self._shapes = shapes

    @inference_mode
    def forward(self, plan: StepPlan) -> PoolingOutput | None:
        pooled = self._pool(plan)
        if pooled is None:
            return None
        assert self._model.pooling_head is not None
        return plan.chunks, self._model.pooling_head.forward(pooled).float()

    @inference_mode
    def sample(
        self, step: PoolingOutput, grammar_masks: ChunkMasks | None = None
    ) -> Callable[[], StepResult]:
        chunks, vectors = step
        wait = self._platform.download([vectors])
        return lambda: StepResult(list(map(_chunk_result, chunks, wait()[0])))

    @abstractmethod
    def _pool(self, plan: StepPlan) -> Tensor | None:
        """A row for each chunk, and any padding. None before the last pipeline stage."""


class LastTokenRunner(PoolingRunner):
    """Pools a decoder's last token, so prompts are chunked and cached as in generation."""

    def __init__(self, platform: sdk.Platform, model: LoadedModel, shapes: StepShapes) -> None:
        super().__init__(platform, model, shapes)
        has_states = model.states is not None
        self._input_builder = InputBuilder(shapes, len(model.caches), has_states=has_states)
        self._graph_runner = GraphRunner(model, shapes, platform.device)

    def _pool(self, plan: StepPlan) -> Tensor | None:
        model = self._model
        inputs = self._input_builder.build(plan)
        num_seqs = len(plan.chunks)
        last_tokens = (inputs.query_starts[1 : num_seqs + 1] - 1).tolist()
        last_tokens = self._shapes.pad_indices(last_tokens, self._shapes.padded(num_seqs))
        packed, indices = self._platform.upload([inputs.packed, last_tokens])
        if model.pipeline and not model.pipeline.shard.is_last_stage:
            model.pipeline.send(self._graph_runner.run(inputs, packed))
            return None
        if inputs.layout.num_tokens in self._platform.capabilities.token_buckets:
            return model.last_token_hidden_states(self._graph_runner.run(inputs, packed), indices)
        return self._graph_runner.run_selected(inputs, packed, indices)


class EncoderRunner(PoolingRunner):
    """Runs an encoder over whole prompts, packed end to end."""

    def __init__(
        self,
        platform: sdk.Platform,
        model: LoadedModel,
        shapes: StepShapes,
        modes: tuple[PoolingMode, ...],
    ) -> None:
        super().__init__(platform, model, shapes)
        assert isinstance(model.network, EncoderModel)
        self._encoder = model.network
        self._modes = modes

    def _pool(self, plan: StepPlan) -> Tensor:
        specs = [sequence.pooling or PoolingSpec() for sequence in plan.new_sequences]
        starts = list(accumulate((chunk.num_tokens for chunk in plan.chunks), initial=0))
        hidden_states = self._encoder.encode(self._upload_inputs(plan.chunks, specs, starts))

        rows = []
        for spec, (start, end) in zip(specs, pairwise(starts), strict=True):
            first = min(start + spec.num_unpooled_tokens, end - 1)
            rows += [_pool_tokens(hidden_states[first:end], mode) for mode in self._modes]
        pooled = torch.stack(rows).view(len(specs), -1)
        return functional.pad(pooled, (0, 0, 0, self._shapes.padded(len(specs)) - len(specs)))

    def _upload_inputs(
        self, chunks: list[Chunk], specs: list[PoolingSpec], starts: list[int]
    ) -> EncoderInputs:
        token_types: list[int] = []
        for chunk, spec in zip(chunks, specs, strict=True):
            num_second = spec.num_second_segment_tokens if self._encoder.num_token_types > 1 else 0
            token_types += [0] * (chunk.num_tokens - num_second) + [1] * num_second
        token_ids = list(chain.from_iterable(chunk.token_ids for chunk in chunks))
        positions = list(chain.from_iterable(range(chunk.num_tokens) for chunk in chunks))

        shapes = self._shapes
        num_tokens = shapes.padded(len(token_ids))
        arrays = [
            shapes.pad_indices(each, num_tokens) for each in (token_ids, positions, token_types)
        ]
        host_starts = shapes.pad_indices(starts, shapes.padded(len(chunks)) + 1, fill=starts[-1])
        device_starts, *by_token = self._platform.upload([host_starts, *arrays])
        return EncoderInputs(sdk.PackedSequences(host_starts, device_starts), *by_token)


def _pool_tokens(hidden_states: Tensor, mode: PoolingMode) -> Tensor:
    """Pools one sequence's `[tokens, hidden_size]`."""
    if mode == "cls":
        return hidden_states[0]
    if mode == "last":
        return hidden_states[-1]
    if mode == "max":
        return hidden_states.amax(0)
    # `sum` picks its order by the memory's alignment and the threads. A scan has only one.
    total = hidden_states.cumsum(0, dtype=torch.float32)[-1]
    divisor = len(hidden_states) if mode == "mean" else len(hidden_states) ** 0.5
    return (total / divisor).to(hidden_states.dtype)


def _chunk_result(chunk: Chunk, vector: np.ndarray) -> ChunkResult:
    if not np.isfinite(vector).all():
        return ChunkResult(error=NOT_FINITE)
    return ChunkResult(pooled=vector.tobytes() if chunk.should_sample else b"")
