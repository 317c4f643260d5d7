"""The speed that a workload cannot pass, given the model's shape and the machine's peaks.

Only matrix products count, and only reads of the weights and the cache. Scales are free.
"""

from dataclasses import dataclass
from typing import Self

from benchmarks.versus.peaks import Peaks
from benchmarks.workloads import Workload
from manyrail.checkpoints.description import ModelDescription

_CACHE_VALUE_BYTES = 2


@dataclass(frozen=True)
class Shape:
    """Of a dense decoder."""

    layer_weights: int
    """In all the layers' matrices together."""
    head_weights: int
    tied_head: bool
    query_width: int
    key_width: int
    windows: tuple[int | None, ...]

    @classmethod
    def of(cls, model: ModelDescription) -> Self:
        if model.experts:
            raise SystemExit("limits can be worked out only for a model without experts")
        queries, keys = model.num_heads * model.head_size, model.num_kv_heads * model.head_size
        mlp = (3 if model.gated_mlp else 2) * model.intermediate_size
        layers = len(model.windows) * model.hidden_size * (2 * queries + 2 * keys + mlp)
        head = model.vocab_size * model.hidden_size
        return cls(layers, head, model.tied_head, queries, keys, model.windows)

    def weight_bytes(self, bits: int) -> float:
        tables = 1 if self.tied_head else 2
        return (self.layer_weights + tables * self.head_weights) * bits / 8

    def cache_bytes(self, tokens: int) -> int:
        return tokens * len(self.windows) * 2 * self.key_width * _CACHE_VALUE_BYTES

    def keys_seen(self, context: int) -> int:
        """By one token, in all the layers together."""
        return sum(min(context, window or context) for window in self.windows)


def speed_limit(workload: Workload, shape: Shape, bits: int, peaks: Peaks) -> float:
    """One step takes every prompt, and each later step gives every request a token.

    A step lasts as long as its reads or its arithmetic, whichever is longer. A shared prefix is
    computed once and read once a step. Products with weights run at the int8 peak if those are
    quantized, and attention always at the float32 peak.
    """
    requests, shared = workload.requests, workload.shared_tokens
    product_ops = peaks.float_ops if bits >= 16 else peaks.int8_ops

    def step(tokens: int, keys_seen: int, keys_read: int) -> float:
        products = 2 * (tokens * shape.layer_weights + requests * shape.head_weights)
        attention = 4 * shape.query_width * keys_seen
        weights = (shape.layer_weights + shape.head_weights) * bits / 8
        cache = keys_read * 2 * shape.key_width * _CACHE_VALUE_BYTES
        arithmetic = products / product_ops + attention / peaks.float_ops
        return max(arithmetic, (weights + cache) / peaks.read_bytes)

    def decode(context: int) -> float:
        seen, own = shape.keys_seen(context), shape.keys_seen(context - shared)
        return step(requests, requests * seen, seen + (requests - 1) * own)

    prompt = shared + workload.prompt_tokens
    seen = [shape.keys_seen(position + 1) for position in range(prompt)]
    tokens = shared + requests * workload.prompt_tokens
    prefill = step(tokens, sum(seen[:shared]) + requests * sum(seen[shared:]), 0)
    return workload.speed(prefill + sum(map(decode, range(prompt + 1, workload.length))))
