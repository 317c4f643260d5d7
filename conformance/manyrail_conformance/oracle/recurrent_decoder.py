"""A decoder whose layers may also be Qwen3.5's Gated DeltaNet, or Mamba2's."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from manyrail_conformance.oracle import ops, recurrent
from manyrail_conformance.oracle.decoder import Decoder
from manyrail_conformance.oracle.network import NORM_EPS

Formula = Callable[..., tuple[Tensor, Tensor]]


@dataclass(frozen=True)
class RecurrentDecoder(Decoder):
    """The weights of a recurrent layer have the names that its family gives them."""

    num_groups: int = 1
    """The delta rule's key heads, or the scan's groups."""

    def _layer(self, x: Tensor, name: str, window: int | None) -> Tensor:
        if f"{name}.mixer.A_log" in self.weights:
            return x + self._mamba2(self._norm(x, f"{name}.norm"), f"{name}.mixer")
        return super()._layer(x, name, window)

    def _mix_tokens(self, x: Tensor, layer: str, window: int | None) -> Tensor:
        if f"{layer}.linear_attn.A_log" in self.weights:
            return self._delta_net(x, f"{layer}.linear_attn")
        return super()._mix_tokens(x, layer, window)

    def _delta_net(self, x: Tensor, name: str) -> Tensor:
        qkv, gate, a, b = (self._linear(x, f"{name}.in_proj_{part}") for part in ("qkv", *"zab"))
        query_key, value = self._convolve(qkv, name).tensor_split([-gate.shape[1]], dim=1)
        query, key = query_key.view(len(x), 2, self.num_groups, -1).unbind(1)
        value = value.view(*a.shape, -1)
        _, num_heads, value_size = value.shape
        y = _scan(
            partial(recurrent.gated_delta_rule, min_log_decay=None),
            state_shape=(num_heads, key.shape[2], value_size),
            inputs=[query, key, value, a[..., None], b],
            weights=[self.weights[f"{name}.A_log"], self.weights[f"{name}.dt_bias"][:, None]],
        )
        weight = self.weights[f"{name}.norm.weight"].tile(num_heads)
        y = _gated_norm(y, gate, weight, group_size=value_size, norm_before_gate=True)
        return self._linear(y, f"{name}.out_proj")

    def _mamba2(self, x: Tensor, name: str) -> Tensor:
        weights = [self.weights[f"{name}.{part}"] for part in ("A_log", "dt_bias", "D")]
        norm_weight = self.weights[f"{name}.norm.weight"]
        num_heads, inner_size = len(weights[0]), len(norm_weight)
        projected = self._linear(x, f"{name}.in_proj")
        gate, xbc, dt = projected.tensor_split([inner_size, -num_heads], dim=1)
        x, bc = self._convolve(xbc, name).tensor_split([inner_size], dim=1)
        b, c = bc.view(len(x), 2, self.num_groups, -1).unbind(1)
        y = _scan(
            partial(recurrent.mamba2_scan, min_step=0.0, max_step=math.inf),
            state_shape=(num_heads, inner_size // num_heads, b.shape[2]),
            inputs=[x.view(len(x), num_heads, -1), dt, b, c],
            weights=weights,
        )
        group_size = inner_size // self.num_groups
        y = _gated_norm(y, gate, norm_weight, group_size=group_size, norm_before_gate=False)
        return self._linear(y, f"{name}.out_proj")

    def _convolve(self, x: Tensor, name: str) -> Tensor:
        weight = self.weights[f"{name}.conv1d.weight"][:, 0]
        num_channels, kernel_size = weight.shape
        bias = self.weights.get(f"{name}.conv1d.bias", torch.zeros(num_channels))
        formula = partial(recurrent.causal_conv, kind="silu", dilation=1)
        return _scan(formula, (kernel_size - 1, num_channels), [x], [weight, bias])


_gated_norm = partial(ops.gated_norm, eps=NORM_EPS, kind="silu")


def _scan(
    formula: Formula,
    state_shape: tuple[int, ...],
    inputs: Sequence[Tensor],
    weights: Sequence[Tensor],
) -> Tensor:
    """Runs a recurrence from zeros, in at least float32. Returns `[tokens, features]`."""
    dtype = inputs[0].dtype
    wide = torch.promote_types(dtype, torch.float32)
    state = torch.zeros(state_shape, dtype=wide)
    outputs = []
    for token in zip(*inputs, strict=True):
        state, output = formula(state, *(x.to(wide) for x in (*token, *weights)))
        outputs.append(output.flatten())
    return torch.stack(outputs).to(dtype)
