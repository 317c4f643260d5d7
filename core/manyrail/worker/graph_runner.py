"""Runs the model's forward pass: eagerly, or by replaying a captured graph."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from manyrail.sdk.recurrent import NO_STATE
from manyrail.worker.block_tables import DeviceBlockTables
from manyrail.worker.input_batch import ForwardInputs
from manyrail.worker.model_loader import LoadedModel
from manyrail.worker.shapes import StepShapes


class _Graph(NamedTuple):
    """A captured forward pass, and the static buffer that it reads besides its bucket's inputs."""

    stage_input: Tensor | None
    """The activations from the previous pipeline stage."""
    replay: Callable[[], Tensor]


class _MtpGraph(NamedTuple):
    """The same for the MTP head."""

    next_ids: Tensor
    hidden: Tensor
    replay: Callable[[], Tensor]


class GraphRunner:
    """Captures a graph for each token bucket on first use, if the model can be captured."""

    def __init__(self, model: LoadedModel, shapes: StepShapes, device: torch.device) -> None:
        self._model = model
        self._buckets = set(shapes.buckets)
        self._block_tables = [DeviceBlockTables(shapes, device) for _ in model.caches]
        # By bucket. Kernels must be planned with the same tensors for both of a bucket's graphs.
        self._static_inputs: dict[int, ForwardInputs[Tensor]] = {}
        self._graphs: dict[int, _Graph] = {}
        self._mtp_graphs: dict[int, _MtpGraph] = {}

    def update_block_tables(self, host: ForwardInputs[np.ndarray], packed: Tensor) -> None:
        """The part of `plan` that even a step which does not run needs."""
        start = host.layout.size
        for group, update in host.table_updates.items():
            end = start + update.num_words
            self._block_tables[group].apply(update, packed[start:end])
            start = end

    def plan(self, host: ForwardInputs[np.ndarray], packed: Tensor) -> None:
        """Readies the kernels for a step. `packed` is the device's copy of the host's inputs."""
        if host.table_updates:
            self.update_block_tables(host, packed)
            packed = packed[: host.layout.size]
        num_tokens = host.layout.num_tokens
        if inputs := self._static_inputs.get(num_tokens):
            inputs.packed.copy_(packed)
        else:
            inputs = host.layout.views_of(packed, [each.tables for each in self._block_tables])
            if self._model.capture and num_tokens in self._buckets:
                self._static_inputs[num_tokens] = inputs
        self._plan_kernels(host, inputs)
        self._planned = inputs

    def run(self, host: ForwardInputs[np.ndarray], packed: Tensor) -> Tensor:
        """Plans a step, and returns its hidden states. The next replay may overwrite them."""
        self.plan(host, packed)
        inputs = self._planned
        model = self._model
        num_tokens = host.layout.num_tokens
        has_images = bool(model.tower and model.tower.step_images.tokens)
        graph = None if has_images else self._graphs.get(num_tokens)
        if graph:
            if model.pipeline:
                model.pipeline.receive(num_tokens, into=graph.stage_input)
            return graph.replay()

        stage_input = model.pipeline.receive(num_tokens) if model.pipeline else None

        def forward() -> Tensor:
            return model.decoder.forward(inputs.token_ids, inputs.positions, stage_input)

        if model.capture is None or num_tokens not in self._buckets or has_images:
            return forward()
        with self._without_state_targets(host, inputs):
            graph = _Graph(stage_input, model.capture(forward))
        self._graphs[num_tokens] = graph
        return graph.replay()

    def run_selected(
        self, host: ForwardInputs[np.ndarray], packed: Tensor, indices: Tensor
    ) -> Tensor:
        """Plans a step and runs it eagerly, for the hidden states at `indices` alone."""
        self.plan(host, packed)
        inputs = self._planned
        model = self._model
        stage_input = model.pipeline.receive(host.layout.num_tokens) if model.pipeline else None

        def select(activations: Tensor) -> Tensor:
            if model.loras:  # for the layers that follow
                model.loras.layers.plan(inputs.lora_slots.index_select(0, indices))
            return model.last_token_hidden_states(activations, indices)

        return model.decoder.forward_selected(
            inputs.token_ids, inputs.positions, stage_input, select
        )

    def run_mtp_head(self, next_ids: Tensor, hidden: Tensor) -> Tensor:
        """Runs the head over the step that was planned last."""
        model = self._model
        num_tokens = len(next_ids)
        if graph := self._mtp_graphs.get(num_tokens):
            graph.next_ids.copy_(next_ids)
            graph.hidden.copy_(hidden)
            return graph.replay()

        assert model.mtp_head is not None
        positions = self._planned.positions
        if model.capture is None or num_tokens not in self._buckets:
            return model.mtp_head.forward(next_ids, positions, hidden)
        # Graphs share their memory, so the output of one cannot be the input of another.
        next_ids = next_ids.clone()
        hidden = hidden.clone()
        replay = model.capture(partial(model.mtp_head.forward, next_ids, positions, hidden))
        self._mtp_graphs[num_tokens] = _MtpGraph(next_ids, hidden, replay)
        return replay()

    @contextmanager
    def _without_state_targets(
        self, host: ForwardInputs[np.ndarray], device: ForwardInputs[Tensor]
    ) -> Iterator[None]:
        """Capture may run a step several times, and each run would advance a state in place."""
        states = self._model.states
        if not (states and host.states and device.states):
            yield
            return
        targets = device.states.targets.clone()
        no_targets = np.full_like(host.states.targets, NO_STATE)
        device.states.targets.fill_(NO_STATE)
        states.plan(host.states._replace(targets=no_targets), device.states)
        yield
        device.states.targets.copy_(targets)
        states.plan(host.states, device.states)

    def _plan_kernels(self, host: ForwardInputs[np.ndarray], device: ForwardInputs[Tensor]) -> None:
        """Gives the caches and LoRA the step's metadata, outside any graph."""
        for group, cache in enumerate(self._model.caches):
            cache.plan(host.attention[group], device.attention[group])
        if self._model.states and host.states and device.states:
            self._model.states.plan(host.states, device.states)
        if self._model.loras:
            self._model.loras.layers.plan(device.lora_slots)
