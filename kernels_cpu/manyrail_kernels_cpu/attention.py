"""Paged attention, and the cache in the layout that csrc/cache.h describes."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from manyrail import sdk
from manyrail_kernels_cpu.memory import map_tensor
from manyrail_kernels_cpu.native import (
    BFLOAT_PAIRS,
    DTYPE_CODES,
    address,
    dtype_code,
    floats,
    native_of,
    strided_rows,
)


class Attention(sdk.Attention):
    invariant = capturable = True

    def __init__(self, context: sdk.OpContext, spec: sdk.AttentionSpec) -> None:
        super().__init__(context, spec)
        self._native = native_of(context)
        self._panel = panel = self._native.panel_width
        if spec.block_size % panel or spec.cache_dtype not in DTYPE_CODES:
            raise sdk.Unsupported(f"{spec.cache_dtype} blocks of {spec.block_size} tokens")
        self._dtype_code = DTYPE_CODES[spec.cache_dtype]
        if spec.head_size % 2 == 0:  # or its features would not pair up
            self._dtype_code = dtype_code(context, spec.cache_dtype)
        self._merged_rows = 2 if self._dtype_code == BFLOAT_PAIRS else 1
        self._value_width = spec.head_size + -spec.head_size % panel
        self._widths = (spec.head_size, self._value_width, 2 * (spec.stored_size - spec.head_size))
        self._per_head = spec.block_size * sum(self._widths)
        self._held_as = torch.int8 if spec.cache_dtype.itemsize == 1 else spec.cache_dtype
        self._batch: sdk.AttentionBatch[Tensor] | None = None
        self._scoring = (spec.num_heads, spec.scale, spec.sliding_window or 0, spec.soft_cap or 0.0)

    @property
    def bytes_per_block(self) -> int:
        spec = self.spec
        return spec.num_layers * spec.num_kv_heads * self._per_head * spec.cache_dtype.itemsize

    def allocate(self, num_blocks: int) -> None:
        spec = self.spec
        shape = (spec.num_layers, num_blocks, spec.num_kv_heads, self._per_head)
        self._cache = map_tensor(shape, self._held_as, huge_pages=True)
        layout = (self._dtype_code, spec.block_size, spec.num_kv_heads, spec.head_size)
        self._layers = [(self._native.threads, layer.data_ptr(), *layout) for layer in self._cache]

    def plan(
        self, host: sdk.AttentionBatch[np.ndarray], device: sdk.AttentionBatch[Tensor]
    ) -> None:
        self._check_bounds(host)
        if device is self._batch:  # a replayed step's buffers
            return
        num_sequences, width = host.block_tables.shape
        self._batch = device  # keeps the addresses below alive
        self._num_tokens = len(host.slots)
        self._slots = address(device.slots, torch.int32, self._num_tokens)
        self._sequences = (
            address(device.query_starts, torch.int32, num_sequences + 1),
            address(device.sequence_lengths, torch.int32, num_sequences),
            address(device.block_tables, torch.int32, num_sequences, width),
            width,
            num_sequences,
        )

    def write(self, layer: int, key: Tensor, value: Tensor) -> None:
        keys, values = (self._heads(x, self.spec.num_kv_heads) for x in (key, value))
        self._native.library.write_cache(
            *self._layers[layer], *keys, *values, self._slots, self._num_tokens
        )

    def attend(self, layer: int, query: Tensor) -> Tensor:
        queries = self._heads(query, self.spec.num_heads)
        out = floats(self._num_tokens, self.spec.num_heads * self.spec.head_size)
        self._native.library.attend(
            *self._layers[layer], *queries, *self._scoring, *self._sequences, out.data_ptr()
        )
        return out

    def export_blocks(self, blocks: Sequence[int]) -> Tensor:
        size, head_size = self.spec.block_size, self.spec.head_size
        parts = [size * width for width in self._widths]
        keys, values, scales = self._cache[:, list(blocks)].split_with_sizes(parts, dim=-1)
        keys = self._from_panels(keys, head_size).transpose(-1, -2)
        values = self._from_panels(values, size)[..., :head_size]
        heads = torch.stack([keys, values], dim=3)  # [layer, block, head, 2, token, feature]
        scales = scales.reshape(*heads.shape[:-1], self._widths[2] // 2)
        stored = torch.cat([heads, scales], dim=-1).permute(1, 0, 3, 4, 2, 5).contiguous()
        return stored.view(self.spec.cache_dtype)

    def import_blocks(self, blocks: Sequence[int], contents: Tensor) -> None:
        head_size = self.spec.head_size
        stored = contents.view(self._held_as).permute(1, 0, 4, 2, 3, 5)
        keys, values = stored[..., :head_size].unbind(3)
        values = functional.pad(values, (0, self._value_width - head_size))
        panels = [self._to_panels(keys.transpose(-1, -2)), self._to_panels(values)]
        self._cache[:, list(blocks)] = torch.cat([*panels, stored[..., head_size:].flatten(3)], -1)

    def _to_panels(self, matrices: Tensor) -> Tensor:
        *outer, depth, _ = matrices.shape
        merged = self._merged_rows
        parts = matrices.reshape(*outer, depth // merged, merged, -1, self._panel)
        return torch.einsum("...rmpc->...prcm", parts).flatten(-4)

    def _from_panels(self, panels: Tensor, depth: int) -> Tensor:
        merged = self._merged_rows
        parts = torch.unflatten(panels, -1, (-1, depth // merged, self._panel, merged))
        return torch.einsum("...prcm->...rmpc", parts).flatten(-2).flatten(-3, -2)

    def _heads(self, x: Tensor, num_heads: int) -> tuple[int, int]:
        start, count, stride = strided_rows(x, num_heads, self.spec.head_size)
        if count != self._num_tokens:
            raise ValueError(f"{count} tokens were given, but {self._num_tokens} were planned")
        return start, stride

    def _check_bounds(self, batch: sdk.AttentionBatch[np.ndarray]) -> None:
        """Once a step, so that no layer's kernel can stray outside its memory."""
        num_blocks, size = self._cache.shape[1], self.spec.block_size
        # Plain lists: once the weights have flushed the caches, one numpy reduction takes 100 us.
        starts, lengths = batch.query_starts.tolist(), batch.sequence_lengths.tolist()
        tables, slots = batch.block_tables, batch.slots.tolist()
        spans, needed = zip(pairwise(starts), lengths, strict=True), -(-max(lengths) // size)
        blocks = tables[:, : max(needed, 1)].ravel().tolist()
        if not (
            0 <= starts[0] <= starts[-1] <= len(slots)
            and all(0 <= end - first <= length for (first, end), length in spans)
            and needed <= tables.shape[1]
            and 0 <= min(blocks) <= max(blocks) < num_blocks
            and max(slots) < num_blocks * size
        ):
            raise IndexError("the batch reaches outside its tokens, its tables or the cache")
