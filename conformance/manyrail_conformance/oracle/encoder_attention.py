"""An encoder's attention within one sequence."""

import math

import torch
from torch import Tensor

from manyrail_conformance.oracle.ops import matmul, round_to_bfloat16


def encoder_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scale: float,
    max_distance: int | None = None,
    relative_bias: Tensor | None = None,
    allow_bfloat16: bool = False,
    positions: Tensor | None = None,
) -> Tensor:
    """`query`, `key` and `value` are `[length, heads, head_size]`.

    The result is that of the queries at `positions`, by default all of them.
    """
    if positions is None:
        positions = torch.arange(len(query))
    query, key, value = (round_to_bfloat16(x, allow_bfloat16) for x in (query, key, value))
    distance = torch.arange(len(key)) - positions[:, None]
    queries_per_kv = query.shape[1] // key.shape[1]
    outputs = []
    for head in range(query.shape[1]):
        kv_head = head // queries_per_kv
        scores = matmul(query[positions, head], key[:, kv_head].T) * scale
        if relative_bias is not None:
            reach = relative_bias.shape[1] // 2
            entries = reach + distance.clamp(-reach, reach)
            scores = scores + relative_bias[head, entries].to(scores.dtype)
        if max_distance is not None:
            scores = scores.where(distance.abs() <= max_distance, -math.inf)
        weights = (scores - scores.amax(1, keepdim=True)).exp()
        probs = round_to_bfloat16(weights / weights.sum(1, keepdim=True), allow_bfloat16)
        outputs.append(matmul(probs, value[:, kv_head]))
    return torch.stack(outputs, dim=1)
