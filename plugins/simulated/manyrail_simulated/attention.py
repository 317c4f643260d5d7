"""Paged attention over a transposed cache, where a block's tokens are the innermost dimension."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from manyrail import sdk
from manyrail_simulated.device import DEVICE, launch
from manyrail_simulated.stream import DeviceError

TOKEN_BUCKETS = (6, 48, 384)
"""The only sizes of step that the kernels accept. None is a power of two."""


class Attention(sdk.Attention):
    """An attention backend that accepts only bucketed steps and int32 indices."""

    # The kernels read the batch from device memory, so that a replay follows the new batch.
    capturable = True
    features = frozenset({"bidirectional"})

    def __init__(self, context: sdk.OpContext, spec: sdk.AttentionSpec) -> None:
        super().__init__(context, spec)

    def allocate(self, num_blocks: int) -> None:
        spec = self.spec
        shape = (spec.num_layers, 2, spec.num_kv_heads, spec.head_size, num_blocks, spec.block_size)
        self._cache = torch.empty(shape, dtype=spec.cache_dtype, device=DEVICE)

    def plan(
        self, host: sdk.AttentionBatch[np.ndarray], device: sdk.AttentionBatch[Tensor]
    ) -> None:
        if len(device.slots) not in TOKEN_BUCKETS:
            raise DeviceError(f"a step has {len(device.slots)} tokens, not one of {TOKEN_BUCKETS}")
        _check_indices(*device)
        self._batch = device

    def write(self, layer: int, key: Tensor, value: Tensor) -> None:
        launch(_write, self._cache[layer], self._batch.slots, key, value)

    def attend(self, layer: int, query: Tensor) -> Tensor:
        output: Tensor = launch(_attend, self.spec, self._cache[layer], self._batch, query)
        return output

    def attend_bidirectional(self, layer: int, query: Tensor, key_ends: sdk.KeyEnds) -> Tensor:
        _check_indices(key_ends.device)
        cache = self._cache[layer]
        output: Tensor = launch(_attend, self.spec, cache, self._batch, query, key_ends.device)
        return output

    def export_blocks(self, blocks: Sequence[int]) -> Tensor:
        return self._by_block().index_select(0, _on_device(blocks)).cpu()

    def import_blocks(self, blocks: Sequence[int], contents: Tensor) -> None:
        self._by_block().index_copy_(0, _on_device(blocks), contents.to(DEVICE))

    def _by_block(self) -> Tensor:
        return self._cache.permute(4, 0, 1, 5, 2, 3)


def _check_indices(*tensors: Tensor) -> None:
    if any(indices.dtype != torch.int32 for indices in tensors):
        raise DeviceError("indices must be int32")


def _on_device(blocks: Sequence[int]) -> Tensor:
    return torch.tensor(blocks, dtype=torch.int64, device=DEVICE)


def _write(cache: Tensor, slots: Tensor, key: Tensor, value: Tensor) -> None:
    is_token = slots >= 0
    limit = torch.finfo(cache.dtype).max
    new = torch.stack([key[is_token], value[is_token]]).float().clamp(-limit, limit)
    cache.flatten(-2)[..., slots[is_token]] = new.movedim(1, -1).to(cache.dtype)


def _attend(
    spec: sdk.AttentionSpec,
    cache: Tensor,
    batch: sdk.AttentionBatch[Tensor],
    query: Tensor,
    key_ends: Tensor | None = None,
) -> Tensor:
    output = torch.full(query.shape, torch.nan, dtype=query.dtype)  # padding rows stay NaN
    spans = pairwise(batch.query_starts.tolist())
    lengths = batch.sequence_lengths.tolist()
    for (start, end), length, table in zip(spans, lengths, batch.block_tables, strict=True):
        if start == end:
            continue
        # Keys that have left every query's window are not read: their slots may be reused.
        first_key = max(0, length - (end - start) + 1 - (spec.sliding_window or length))
        num_blocks = (length + spec.block_size - 1) // spec.block_size
        blocks = table[:num_blocks]
        keys, values = cache[..., blocks, :].flatten(-2)[..., first_key:length].float()
        positions = torch.arange(length - (end - start), length)[:, None]
        last_visible = positions if key_ends is None else key_ends[start:end, None] - 1
        key_positions = torch.arange(first_key, length)
        is_in_window = positions - key_positions < (spec.sliding_window or length)
        visible = is_in_window & (key_positions <= last_visible)
        output[start:end] = _attend_one(spec, query[start:end].float(), keys, values, visible)
    return output.flatten(1)


def _attend_one(
    spec: sdk.AttentionSpec, query: Tensor, keys: Tensor, values: Tensor, visible: Tensor
) -> Tensor:
    """`keys` and `values` are `[num_kv_heads, head_size, length]`."""
    grouped = query.view(len(query), spec.num_kv_heads, -1, spec.head_size).permute(1, 2, 0, 3)
    scores = grouped @ keys[:, None] * spec.scale  # [num_kv_heads, group, queries, length]
    if spec.soft_cap is not None:
        scores = (scores / spec.soft_cap).tanh() * spec.soft_cap
    weights = scores.where(visible, -torch.inf).softmax(-1)
    return (weights @ values[:, None].mT).flatten(0, 1).transpose(0, 1)
