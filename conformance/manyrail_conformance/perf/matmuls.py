"""The workloads that multiply by weights."""

from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import numpy as np
import torch

from manyrail import sdk
from manyrail_conformance.perf.workload import WEIGHT_DTYPE, Call, Cost, Setup, Step, Workload

_GROUP_SIZE = 32
_SCALE_DTYPE = torch.float16


@dataclass(frozen=True)
class Linear(Workload):
    """A projection, in bfloat16 or in 4 bits with a scale for each 32 inputs."""

    in_features: int
    out_features: int
    int4: bool = False

    @property
    def contract(self) -> type[sdk.Op]:
        return sdk.QuantizedLinear if self.int4 else sdk.Linear

    @property
    def sizes(self) -> dict[str, int]:
        return {"in_features": self.in_features, "out_features": self.out_features}

    @property
    def num_weights(self) -> int:
        return self.in_features * self.out_features

    @property
    def weight_bytes(self) -> int:
        if self.int4:
            return self.num_weights // 2 + self.num_weights // _GROUP_SIZE * _SCALE_DTYPE.itemsize
        return self.num_weights * WEIGHT_DTYPE.itemsize

    def num_rows(self, step: Step) -> int:
        return step.num_tokens

    def cost(self, setup: Setup, step: Step) -> Cost:
        num_rows = self.num_rows(step)
        row_bytes = (self.in_features + self.out_features) * setup.dtype.itemsize
        return Cost(self.weight_bytes + num_rows * row_bytes, 2 * num_rows * self.num_weights)

    def weights(self, setup: Setup) -> sdk.LinearWeights | sdk.QuantizedWeights:
        scale = self.in_features**-0.5
        if not self.int4:
            shape = (self.out_features, self.in_features)
            return sdk.LinearWeights(setup.random(*shape, dtype=WEIGHT_DTYPE, scale=scale))
        code_shape = (self.out_features, self.in_features // 2)
        codes = torch.from_numpy(setup.ctx.rng.integers(256, size=code_shape, dtype=np.uint8))
        scale_shape = (self.out_features, self.in_features // _GROUP_SIZE)
        scales = setup.random(*scale_shape, dtype=_SCALE_DTYPE, scale=scale / 4)
        return sdk.QuantizedWeights("int4", codes, _GROUP_SIZE, scales, round_inputs=True)

    def arguments(self, setup: Setup) -> tuple[Any, ...]:
        return (self.weights(setup),)

    def bind(self, setup: Setup, kernel: Any, step: Step) -> Call:
        return partial(kernel, setup.activations(self.num_rows(step), self.in_features))


@dataclass(frozen=True)
class LmHead(Linear):
    """Projects only each sequence's last token."""

    in_graph: ClassVar[bool] = False

    def num_rows(self, step: Step) -> int:
        return step.num_seqs


@dataclass(frozen=True)
class Mlp(Workload):
    """SwiGLU. A fused kernel need not store what lies between its projections."""

    hidden_size: int
    intermediate_size: int
    int4: bool = False

    @property
    def contract(self) -> type[sdk.Op]:
        return sdk.QuantizedGatedMlp if self.int4 else sdk.GatedMlp

    @property
    def projections(self) -> tuple[Linear, Linear]:
        gate_up = Linear(self.hidden_size, 2 * self.intermediate_size, self.int4)
        return gate_up, Linear(self.intermediate_size, self.hidden_size, self.int4)

    @property
    def sizes(self) -> dict[str, int]:
        gate_up, down = self.projections
        return {axis: max(size, down.sizes[axis]) for axis, size in gate_up.sizes.items()}

    @property
    def weight_bytes(self) -> int:
        return sum(projection.weight_bytes for projection in self.projections)

    def cost(self, setup: Setup, step: Step) -> Cost:
        activation_bytes = 2 * step.num_tokens * self.hidden_size * setup.dtype.itemsize
        flops = sum(projection.cost(setup, step).flops for projection in self.projections)
        return Cost(self.weight_bytes + activation_bytes, flops)

    def arguments(self, setup: Setup) -> tuple[Any, ...]:
        return *(projection.weights(setup) for projection in self.projections), "silu"

    def bind(self, setup: Setup, kernel: Any, step: Step) -> Call:
        return partial(kernel, setup.activations(step.num_tokens, self.hidden_size))


@dataclass(frozen=True)
class Experts(Workload):
    """Tokens choose their experts evenly, and only those that were chosen need be read."""

    expert: Mlp
    num_experts: int
    top_k: int

    @property
    def contract(self) -> type[sdk.Op]:
        return sdk.QuantizedExperts if self.expert.int4 else sdk.Experts

    @property
    def sizes(self) -> dict[str, int]:
        counts = {"num_experts": self.num_experts, "experts_per_token": self.top_k}
        return self.expert.sizes | counts

    @property
    def weight_bytes(self) -> int:
        return self.num_experts * self.expert.weight_bytes

    def cost(self, setup: Setup, step: Step) -> Cost:
        ids = self._expert_ids(step)
        one_expert = self.expert.cost(setup, step)
        other_experts_bytes = (len(np.unique(ids)) - 1) * self.expert.weight_bytes
        routing_bytes = ids.size * (setup.ctx.index_dtype.itemsize + torch.float32.itemsize)
        num_bytes = one_expert.num_bytes + other_experts_bytes + routing_bytes
        return Cost(num_bytes, self.top_k * one_expert.flops)

    def arguments(self, setup: Setup) -> tuple[Any, ...]:
        # The kernel makes its own copy of each expert, so the host needs only one.
        gate_up, down, activation = self.expert.arguments(setup)
        return [gate_up] * self.num_experts, [down] * self.num_experts, activation

    def bind(self, setup: Setup, kernel: Any, step: Step) -> Call:
        x = setup.activations(step.num_tokens, self.expert.hidden_size)
        ids = self._expert_ids(step)
        weights = np.full(ids.shape, 1 / self.top_k, np.float32)
        return partial(kernel, x, setup.indices(ids), setup.upload(weights))

    def _expert_ids(self, step: Step) -> np.ndarray:
        """The same in every run, whatever its seed, so that runs can be compared."""
        scores = np.random.default_rng(0).random((step.num_tokens, self.num_experts))
        return np.sort(scores.argsort()[:, : self.top_k])
