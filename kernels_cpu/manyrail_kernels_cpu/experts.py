"""MoE kernels: top-k routing, and the fused experts."""

from collections.abc import Sequence

import torch
from torch import Tensor

from manyrail import sdk
from manyrail_kernels_cpu.activation import ACTIVATION_FEATURES
from manyrail_kernels_cpu.matrix import LAYOUT_FEATURES, PackedLayerArray, PackedMatrix, Weights
from manyrail_kernels_cpu.native import (
    Float32Vector,
    checked_data_ptr,
    empty_float32,
    empty_int32,
    get_runtime,
    strided_rows,
)


class Route(sdk.Route):
    """Softmax and top-k over the router's logits."""

    invariant = capturable = True

    def __init__(self, context: sdk.OpContext, top_k: int, renormalize: bool) -> None:
        self._runtime = get_runtime(context)
        self._top_k = top_k
        self._renormalize = renormalize

    def __call__(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        runtime = self._runtime
        top_k = self._top_k
        num_tokens, num_experts = logits.shape
        if not 1 <= top_k <= num_experts:
            raise ValueError(f"{top_k} experts cannot be chosen from {num_experts}")
        ids = logits.new_empty(num_tokens, top_k, dtype=torch.int32)
        weights = empty_float32(num_tokens, top_k)
        runtime.library.route(
            runtime.num_threads,
            *strided_rows(logits, num_experts),
            num_experts,
            top_k,
            self._renormalize,
            ids.data_ptr(),
            weights.data_ptr(),
        )
        return ids, weights


class GroupedRoute(sdk.GroupedRoute):
    """Routing among the experts of each token's best groups."""

    invariant = capturable = True
    features = frozenset({"sqrt_softplus"})

    def __init__(self, context: sdk.OpContext, spec: sdk.GroupedRouteSpec, bias: Tensor) -> None:
        self._runtime = get_runtime(context)
        self._spec = spec
        self._num_experts = len(bias)
        self._bias = Float32Vector(bias, len(bias))
        if not 1 <= spec.top_groups <= spec.num_groups or len(bias) % spec.num_groups:
            raise ValueError(
                f"{spec.top_groups} of {spec.num_groups} equal groups "
                f"cannot be chosen from {len(bias)} experts"
            )
        num_candidates = len(bias) // spec.num_groups * spec.top_groups
        if not 1 <= spec.top_k <= num_candidates:
            raise ValueError(f"{spec.top_k} experts cannot be chosen from {num_candidates}")

    def __call__(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        spec = self._spec
        shape = (len(logits), spec.top_k + spec.num_shared_experts)
        ids = empty_int32(*shape)
        weights = empty_float32(*shape)
        self._runtime.library.grouped_route(
            self._runtime.num_threads,
            *strided_rows(logits, self._num_experts),
            self._num_experts,
            spec.score == "sigmoid",
            self._bias.data_ptr,
            spec.top_k,
            spec.num_groups,
            spec.top_groups,
            spec.renormalize,
            spec.scale,
            spec.num_shared_experts,
            ids.data_ptr(),
            weights.data_ptr(),
        )
        return ids, weights


class Experts(sdk.Experts, sdk.QuantizedExperts):
    """Fused MoE: every expert's MLP and the weighted sum, in one kernel."""

    invariant = capturable = True
    features = (*LAYOUT_FEATURES, *ACTIVATION_FEATURES, "expert_bias")
    streams_weights = True

    def __init__(
        self,
        context: sdk.OpContext,
        gate_up: Sequence[Weights],
        down: Sequence[Weights],
        activation: sdk.ActivationSpec,
    ) -> None:
        self._runtime = get_runtime(context)
        self._num_experts = len(down)
        packed_gate_up = []
        packed_down = []
        for gate_up_weights, down_weights in zip(gate_up, down, strict=True):
            packed_gate_up.append(PackedMatrix(context, gate_up_weights, activation))
            packed_down.append(PackedMatrix(context, down_weights))
        intermediate_size = packed_gate_up[0].out_features
        self._hidden_size = packed_gate_up[0].in_features
        self._gate_up = PackedLayerArray(packed_gate_up, intermediate_size, self._hidden_size)
        self._down = PackedLayerArray(packed_down, self._hidden_size, intermediate_size)

    def __call__(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        num_tokens = len(x)
        top_k = ids.shape[1]
        ids = ids.contiguous()
        weights = weights.contiguous()
        out = empty_float32(num_tokens, self._hidden_size)
        in_range = self._runtime.library.fused_moe(
            self._runtime.num_threads,
            self._gate_up.data_ptr,
            self._down.data_ptr,
            self._num_experts,
            *strided_rows(x, self._hidden_size),
            checked_data_ptr(ids, torch.int32, num_tokens, top_k),
            checked_data_ptr(weights, torch.float32, num_tokens, top_k),
            top_k,
            out.data_ptr(),
        )
        if not in_range:
            raise IndexError(f"an id lies outside the {self._num_experts} experts")
        return out
