"""Builds a decoder's two graphs: the body, up to the last attention, and the head, from there on.

Only the body needs every token. The head runs on the rows that are sampled from.

Every token is a batch of its own, `[tokens, 1, features]`, which is what the compiler's patterns
expect. Only attention knows of sequences.
"""

from collections.abc import Sequence
from typing import Any

from manyrail import sdk
from manyrail_openvino import nodes
from manyrail_openvino.cache import StepInputs
from manyrail_openvino.nodes import Node
from manyrail_openvino.runtime import ops, ov
from manyrail_openvino.weights import DecoderWeights, LayerWeights


def cache_input_names(group: int, layer: int) -> list[str]:
    """The inputs that hold the keys and the values of one of a cache group's layers."""
    return [f"{side}_cache.{group}.{layer}" for side in ("key", "value")]


def step_input_names(group: int) -> list[str]:
    """The inputs that take a cache group's `StepInputs`."""
    return [f"{field}.{group}" for field in StepInputs._fields]


def body_graph(weights: DecoderWeights, specs: Sequence[sdk.AttentionSpec], dtype: Any) -> Any:
    """Takes `token_ids`, `positions` and each cache group's inputs, and returns the residual."""
    return _Body(weights, specs, dtype).model


def head_graph(weights: DecoderWeights, dtype: Any) -> Any:
    """Takes rows of the residual, and returns their logits."""
    residual = ops.parameter([-1, weights.hidden_size], dtype)
    x = _add_mlp(ops.unsqueeze(ops.convert(residual, "f32"), 1), weights.layers[-1])
    logits = nodes.linear(nodes.rms_norm(x, weights.final_norm), weights.lm_head)
    return ov.Model([_flatten(logits)], [residual], "head")


class _Body:
    def __init__(
        self, weights: DecoderWeights, specs: Sequence[sdk.AttentionSpec], dtype: Any
    ) -> None:
        self._specs = specs
        self._feature_order = weights.feature_order
        self._inputs: list[Node] = []
        self._num_built = [0] * len(specs)  # of each group's layers
        token_ids = self._input("token_ids", [-1], ov.Type.i32)
        self._cos, self._sin = self._angles(weights)
        self._steps = [self._step_inputs(group) for group in range(len(specs))]

        x = ops.gather(nodes.matrix(weights.embedding), ops.unsqueeze(token_ids, 1), 0)
        for layer in weights.layers:
            x = ops.add(x, self._attention(nodes.rms_norm(x, layer.input_norm), layer))
            if layer is not weights.layers[-1]:
                x = _add_mlp(x, layer)
        # A float32 output would keep the whole residual in float32, at four conversions a layer.
        self.model = ov.Model([ops.convert(_flatten(x), dtype)], self._inputs, "body")

    def _input(self, name: str, shape: list[int], element_type: Any) -> Node:
        parameter = ops.parameter(shape, element_type, name=name)
        parameter.output(0).set_names({name})
        self._inputs.append(parameter)
        return parameter

    def _step_inputs(self, group: int) -> list[Node]:
        *vectors, scalar = step_input_names(group)
        inputs = [self._input(name, [-1], ov.Type.i32) for name in vectors]
        return [*inputs, self._input(scalar, [], ov.Type.i32)]

    def _angles(self, weights: DecoderWeights) -> list[Node]:
        """Each token's cosines and sines, as `nodes.rope` takes them."""
        positions = self._input("positions", [-1], ov.Type.i32)
        indices = ops.reshape(positions, [-1, 1, 1], special_zero=False)
        return [
            ops.gather(nodes.constant(half.repeat(1, 2)), indices, 0)
            for half in weights.cos_sin.chunk(2, dim=1)
        ]

    def _attention(self, x: Node, layer: LayerWeights) -> Node:
        windows = [spec.sliding_window for spec in self._specs]
        group = windows.index(layer.attention.sliding_window)
        spec = self._specs[group]
        names = cache_input_names(group, self._num_built[group])
        self._num_built[group] += 1
        caches = [self._input(name, [-1] * 4, ov.Type.dynamic) for name in names]

        query_size = spec.num_heads * spec.head_size
        key_size = spec.num_kv_heads * spec.head_size
        query, key, value = nodes.projections(x, layer.qkv, [query_size, key_size, key_size])
        query = self._rotate(query, [spec.num_heads, spec.head_size], layer.query_norm)
        key = self._rotate(key, [spec.num_kv_heads, spec.head_size], layer.key_norm)
        qkv = [_flatten(each) for each in (query, key, value)]
        output = nodes.paged_attention(qkv, caches, self._steps[group], spec)
        return nodes.linear(ops.reshape(output, [0, 1, query_size], True), layer.output)

    def _rotate(self, x: Node, shape: list[int], norm: sdk.NormWeights | None) -> Node:
        heads = ops.reshape(x, [0, 0, *shape], special_zero=True)
        if norm:
            heads = nodes.rms_norm(heads, norm)
        if self._feature_order:  # RoPE turns only some of a head's features
            heads = ops.gather(heads, list(self._feature_order), 3)
        heads_first = [0, 2, 1, 3]
        rotated = nodes.rope(ops.transpose(heads, heads_first), self._cos, self._sin)
        return ops.transpose(rotated, heads_first)


def _add_mlp(x: Node, layer: LayerWeights) -> Node:
    normalized = nodes.rms_norm(x, layer.mlp_norm)
    gate, up = nodes.projections(normalized, layer.gate_up, [layer.intermediate_size] * 2)
    return ops.add(x, nodes.linear(ops.multiply(ops.swish(gate), up), layer.down))


def _flatten(x: Node) -> Node:
    return ops.reshape(x, [0, -1], special_zero=True)
