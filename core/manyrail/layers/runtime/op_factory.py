"""Chooses the op for a layer's loaded weights: dense or quantized, fused where possible."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from manyrail import sdk
from manyrail.checkpoints.projection import Projection, merge_projections
from manyrail.checkpoints.quantized.factors import have_like_factors
from manyrail.checkpoints.quantized.streaming import template_of
from manyrail.reference.experts import run_all_experts
from manyrail.sdk.errors import CheckpointError

logger = logging.getLogger(__name__)

Layer = Callable[[Tensor], Tensor]


class OpFactory:
    """Builds linear layers, MLPs, experts and embeddings on the op that fits their weights."""

    def __init__(
        self, build_op: sdk.OpBuilder, device: torch.device, max_tensor_bytes: int | None = None
    ) -> None:
        self._build_op = build_op
        self._device = device
        self._max_tensor_bytes = max_tensor_bytes
        self._has_warned_of_unfused_experts = False

    def linear(self, projections: Sequence[Projection]) -> Layer:
        """Builds one layer that concatenates the projections' outputs."""
        return self.concatenate([self._single_linear(projection) for projection in projections])

    @staticmethod
    def concatenate(layers: Sequence[Layer]) -> Layer:
        if len(layers) == 1:
            return layers[0]
        return lambda x: torch.cat([layer(x) for layer in layers], dim=1)

    def mlp(
        self,
        gate_up: Sequence[Projection],
        down: Projection,
        activation: sdk.ActivationSpec,
        gated: bool,
    ) -> Layer:
        """Builds an MLP. `gate_up` has two projections where they could not be merged into one."""
        permutes_inputs = gate_up[0].input_order is not None or down.input_order is not None
        is_uniform = gate_up[0].is_dense == down.is_dense
        if len(gate_up) == 1 and is_uniform and not permutes_inputs:
            contract: Any = sdk.GatedMlp if down.is_dense else sdk.QuantizedGatedMlp
            spec: sdk.ActivationSpec | sdk.Ungated = activation
            if isinstance(activation, str) and not gated:  # the others imply whether they are gated
                spec = sdk.Ungated(activation)
            mlp: Layer = self._build_op(contract, gate_up[0].weights, down.weights, spec)
            return mlp
        gate_up_proj = self.linear(gate_up)
        down_proj = self._single_linear(down)
        act_fn = self._build_op(sdk.Activation, activation, gated)
        return lambda x: down_proj(act_fn(gate_up_proj(x)))

    def experts(
        self,
        gate_up: Sequence[Sequence[Projection]],
        down: Sequence[Projection],
        activation: sdk.ActivationSpec,
    ) -> Callable[[Tensor, Tensor, Tensor], Tensor]:
        """Builds a callable like `sdk.Experts`. Each expert's weights are as `mlp` takes them."""
        all_gate_up = [projection for expert in gate_up for projection in expert]
        all_merged = len(all_gate_up) == len(down)
        is_uniform = all_gate_up[0].is_dense == down[0].is_dense
        if all_merged and is_uniform and _can_fuse(all_gate_up) and _can_fuse(down):
            arguments = (_expert_weights(all_gate_up), _expert_weights(down), activation)
            if down[0].is_dense:
                return self._build_op(sdk.Experts, *arguments)
            return self._build_op(sdk.QuantizedExperts, *arguments)

        if not self._has_warned_of_unfused_experts:
            self._has_warned_of_unfused_experts = True
            logger.warning(
                "Every expert will run on every token, which is slow: "
                "the experts have activation order, or are not all quantized alike"
            )
        gated = not isinstance(activation, sdk.SquaredRelu)
        mlps = [
            self.mlp(expert_gate_up, expert_down, activation, gated)
            for expert_gate_up, expert_down in zip(gate_up, down, strict=True)
        ]
        return partial(run_all_experts, mlps)

    def embedding(self, table: Projection) -> Layer:
        """A dense table that is too large for one of the device's tensors is cut into columns."""
        if not isinstance(table.weights, sdk.LinearWeights):
            return self.tied_embedding(table).embed
        weight = table.weights.weight
        column_bytes = len(weight) * weight.itemsize
        max_columns = max(1, (self._max_tensor_bytes or weight.nbytes) // column_bytes)
        parts = weight.split(max_columns, dim=1)
        return self.concatenate([self._build_op(sdk.Embedding, part) for part in parts])

    def sharded_embedding(self, path: str, shards: Sequence[Projection]) -> Layer:
        """Builds one table from its consecutive ranges of rows."""
        table, *others = merge_projections(shards)
        if others:
            raise CheckpointError(f"the shards of {path} are not all stored in one format")
        return self.embedding(table)

    def tied_embedding(self, table: Projection) -> sdk.TiedEmbedding | sdk.QuantizedTable:
        """Builds an embedding and an LM head that share one weight."""
        if isinstance(table.weights, sdk.LinearWeights):
            return self._build_op(sdk.TiedEmbedding, table.weights.weight)
        if table.input_order is not None:
            raise CheckpointError("an embedding table with activation order is not supported")
        weights: Any = table.weights  # if streamed, they are read for a kernel that cannot stream
        return self._build_op(sdk.QuantizedTable, weights)

    def _single_linear(self, projection: Projection) -> Layer:
        contract: Any = sdk.Linear if projection.is_dense else sdk.QuantizedLinear
        layer: Layer = self._build_op(contract, projection.weights)
        if projection.input_order is None:
            return layer

        # GPTQ's activation order: permute the inputs to match the weight's columns.
        permutation = projection.input_order.clamp(min=0).to(self._device)
        is_padding = projection.input_order < 0
        if not is_padding.any():
            return lambda x: layer(x.index_select(1, permutation))
        is_padding = is_padding.to(self._device)
        return lambda x: layer(x.index_select(1, permutation).masked_fill_(is_padding, 0))


def _expert_weights(projections: Sequence[Projection]) -> list[Any]:
    """One projection's weights in every expert. They keep their factors only if all have alike."""
    all_weights: list[Any] = [projection.weights for projection in projections]
    if projections[0].is_dense or have_like_factors([template_of(each) for each in all_weights]):
        return all_weights
    return [replace(projection.read()) for projection in projections]  # which drops them


def _can_fuse(projections: Sequence[Projection]) -> bool:
    """Whether one experts kernel can take them all: one format, and no activation order."""
    weight_format = projections[0].weight_format
    return all(
        projection.input_order is None and projection.weight_format == weight_format
        for projection in projections
    )
