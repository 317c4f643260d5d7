"""A small correct platform, split into methods that a fault can override one at a time."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from manyrail import sdk

_TILE_SIZE = 64
_MAX_TILES = 8  # beyond which tiles grow, or a long context would take seconds


class Attention(sdk.Attention):
    """Online softmax over tiles of keys, as a real kernel would have it."""

    capturable = True
    features = frozenset({"bidirectional"})

    def __init__(self, context: sdk.OpContext, spec: sdk.AttentionSpec) -> None:
        super().__init__(context, spec)

    def allocate(self, num_blocks: int) -> None:
        spec = self.spec
        block = (spec.block_size, spec.num_kv_heads, spec.stored_size)
        self.blocks = torch.zeros(spec.num_layers, 2, num_blocks, *block, dtype=spec.cache_dtype)

    def export_blocks(self, blocks: Sequence[int]) -> Tensor:
        return self.blocks[:, :, list(blocks)].movedim(2, 0)

    def import_blocks(self, blocks: Sequence[int], contents: Tensor) -> None:
        self.blocks[:, :, list(blocks)] = contents.movedim(0, 2)

    def plan(
        self, host: sdk.AttentionBatch[np.ndarray], device: sdk.AttentionBatch[Tensor]
    ) -> None:
        self.batch = device

    def layer_cache(self, layer: int) -> Tensor:
        """A view, as `[2, slots, num_kv_heads, stored_size]`."""
        return self.blocks[layer].flatten(1, 2)

    def is_real_token(self, slots: Tensor) -> Tensor:
        return slots >= 0

    def write(self, layer: int, key: Tensor, value: Tensor) -> None:
        is_real = self.is_real_token(self.batch.slots)
        kv = torch.stack([key, value])[:, is_real]
        self.layer_cache(layer)[:, self.batch.slots[is_real]] = self.encode(kv.float())

    def encode(self, heads: Tensor) -> Tensor:
        if self.spec.cache_dtype != torch.int8:
            limit = torch.finfo(self.spec.cache_dtype).max
            return heads.clamp(-limit, limit).to(self.spec.cache_dtype)
        scales = self.scales(heads)
        codes = self.to_integers(heads * scales.reciprocal()).nan_to_num(0.0).to(torch.int8)
        return torch.cat([codes, scales.view(torch.int8)], dim=-1)

    def scales(self, heads: Tensor) -> Tensor:
        # This may differ from a division in the last bit, which the suite must allow.
        return heads.abs().amax(-1, keepdim=True) * (1 / 127)

    def to_integers(self, values: Tensor) -> Tensor:
        return values.round()

    def decode(self, rows: Tensor) -> Tensor:
        if rows.dtype != torch.int8:
            return rows.float()
        return rows[..., :-4] * rows[..., -4:].contiguous().view(torch.float32)

    def attend(self, layer: int, query: Tensor) -> Tensor:
        return self._attend(layer, query, key_ends=torch.zeros(len(query)))

    def attend_bidirectional(self, layer: int, query: Tensor, key_ends: sdk.KeyEnds) -> Tensor:
        return self._attend(layer, query, key_ends.device)

    def _attend(self, layer: int, query: Tensor, key_ends: Tensor) -> Tensor:
        output = torch.zeros_like(query)
        for row, (first, end) in enumerate(pairwise(self.batch.query_starts.tolist())):
            if first < end:
                tokens = slice(first, end)
                output[tokens] = self._attend_row(
                    layer, row, query[tokens].float(), key_ends[tokens]
                )
        return output.flatten(1)

    def _attend_row(self, layer: int, row: int, query: Tensor, key_ends: Tensor) -> Tensor:
        block_size = self.spec.block_size
        length = int(self.batch.sequence_lengths[row])
        query_positions = self.query_positions(length, len(query))[:, None]
        key_positions = self.key_positions(length)
        key_positions = key_positions[key_positions >= self.oldest_key(length - len(query))]

        row_max = torch.full((self.spec.num_heads, len(query), 1), -1e30)
        row_sum = torch.zeros_like(row_max)
        accumulator = torch.zeros_like(query).transpose(0, 1)
        for tile in key_positions.split(max(_TILE_SIZE, len(key_positions) // _MAX_TILES)):
            slots = self.block_table(row)[tile // block_size] * block_size + tile % block_size
            key, value = self.decode(self.layer_cache(layer)[:, slots])[:, :, self.kv_heads()]
            scores = self.scores(torch.einsum("qhd,khd->hqk", query, key))
            is_ahead = (tile > query_positions) & (tile < key_ends[:, None])
            scores = scores.where(self.is_visible(query_positions, tile) | is_ahead, -torch.inf)

            new_max = self.running_max(row_max, scores)
            weights = (scores - new_max).exp()
            rescale = self.rescale_factor(row_max, new_max)
            row_max = new_max
            row_sum = row_sum * rescale + weights.sum(-1, keepdim=True)
            accumulator = accumulator * rescale + torch.einsum("hqk,khd->hqd", weights, value)
        return (accumulator / row_sum).transpose(0, 1)

    def key_positions(self, length: int) -> Tensor:
        return torch.arange(length)

    def oldest_key(self, first_query: int) -> int:
        return first_query + 1 - (self.spec.sliding_window or 2**31)

    def query_positions(self, length: int, num_queries: int) -> Tensor:
        return torch.arange(length - num_queries, length)

    def block_table(self, row: int) -> Tensor:
        return self.batch.block_tables[row]

    def kv_heads(self) -> Tensor:
        """The KV head of each query head."""
        return torch.arange(self.spec.num_heads) * self.spec.num_kv_heads // self.spec.num_heads

    def is_visible(self, queries: Tensor, keys: Tensor) -> Tensor:
        return (keys <= queries) & (queries - keys < (self.spec.sliding_window or 2**31))

    def scores(self, products: Tensor) -> Tensor:
        scaled = products * self.spec.scale
        cap = self.spec.soft_cap
        return scaled if cap is None else cap * (scaled / cap).tanh()

    def running_max(self, row_max: Tensor, scores: Tensor) -> Tensor:
        return row_max.maximum(scores.amax(-1, keepdim=True))

    def rescale_factor(self, old_max: Tensor, new_max: Tensor) -> Tensor:
        return (old_max - new_max).exp()


class Platform(sdk.Platform):
    """Runs on the CPU, with the given kernels ahead of its own attention."""

    capabilities = sdk.Capabilities(
        dtypes=("float32", "bfloat16"),
        cache_dtypes=("float16", "bfloat16", "float32", "float8_e4m3fn", "int8"),
        block_sizes=(16, 32),
        head_sizes=(32, 80),
        token_buckets=(4, 32),
        steps_in_flight=2,
    )
    emulated = True

    def __init__(self, kernels: Sequence[type[sdk.Op]]) -> None:
        self._kernels = kernels

    @property
    def device(self) -> torch.device:
        return torch.device("cpu")

    def kernels(self) -> sdk.KernelSet:
        return sdk.KernelSet((*self._kernels, Attention))

    def memory(self) -> sdk.Memory:
        return sdk.host_memory()

    def capture(self) -> sdk.Capture:
        def record(step: Callable[[], Tensor]) -> Callable[[], Tensor]:
            return step

        return record


class Float32Platform(Platform):
    """It computes a bfloat16 model in float32, and so gets the cases for `allow_bfloat16`."""

    capabilities = replace(Platform.capabilities, dtypes=("float32",))
