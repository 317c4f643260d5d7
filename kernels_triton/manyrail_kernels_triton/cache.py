"""The part of attention that every GPU shares: the paged KV cache, and writing to it."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from manyrail import sdk
from manyrail_kernels_triton.cache_kernels import write_cache
from manyrail_kernels_triton.launch import ceil_div, get_launcher
from manyrail_kernels_triton.quantization import kernel_dtype, storage_dtype
from manyrail_kernels_triton.rowwise import copy_to_device
from manyrail_kernels_triton.slabs import Slabs
from manyrail_kernels_triton.tiles import MAX_HEAD_SIZE, Tiling, attention_config, pad_head_size


def batch_arguments(batch: sdk.AttentionBatch[Tensor]) -> tuple[object, ...]:
    """The arguments by which a kernel finds its sequence, and that sequence's blocks."""
    return (
        batch.query_starts,
        batch.sequence_lengths,
        batch.sequence_lengths.shape[0],
        batch.block_tables,
        batch.block_tables.shape[1],
    )


class LayerCache(NamedTuple):
    """One layer's KV cache. Only an int8 cache has scales."""

    keys: Tensor
    values: Tensor
    key_scales: Tensor | None = None
    value_scales: Tensor | None = None


class PagedAttention(sdk.Attention):
    """The base of the GPU attention backends. It owns the KV cache; subclasses supply `launch`.

    Each layer's keys, and its values, are `[block, KV head, token, head_size]`, so one head of one
    block is a contiguous page. An int8 cache keeps its scales in a second tensor, which keeps the
    pages aligned.
    """

    invariant = capturable = True
    features = frozenset({"sinks", "sparse", "shared_kv", "bidirectional"})
    limits = sdk.Limits(head_size=MAX_HEAD_SIZE)

    def __init__(self, context: sdk.OpContext, spec: sdk.AttentionSpec) -> None:
        super().__init__(context, spec)
        self.launcher = get_launcher(context)
        self._context = context
        self._device = context.device
        self._sinks: dict[int, Tensor] = {}  # by layer
        element_size = max(context.dtype.itemsize, spec.cache_dtype.itemsize)
        table = self.launcher.table
        configs = dict(table.attention)
        if spec.cache_dtype.itemsize == 1:
            configs.update(table.quantized_kv_attention)
        config = attention_config(configs, element_size, spec.head_size)
        queries_per_kv = spec.num_heads // spec.num_kv_heads
        self.tiling = Tiling(config, spec.num_kv_heads, queries_per_kv, spec.sliding_window)
        self._storage_dtype = storage_dtype(spec.cache_dtype)
        cache_constants = {
            "NUM_KV_HEADS": spec.num_kv_heads,
            "HEAD_SIZE": spec.head_size,
            "BLOCK_SIZE": spec.block_size,
        }
        write_config = table.whole_row_config(spec.head_size)
        self._write_kernel = self.launcher.bind(write_cache, write_config, **cache_constants)
        self.constants: dict[str, Any] = cache_constants | {
            "HEAD_SIZE_PADDED": pad_head_size(spec.head_size),
            "SOFT_CAP": spec.soft_cap,
            "SPAN": spec.sparse_span,
            "BLOCK_K": config.block_k,
        }

    def load_sinks(self, layer: int, sinks: Tensor) -> None:
        self._sinks[layer] = copy_to_device(sinks, self._context)

    def allocate(self, num_blocks: int) -> None:
        spec = self.spec
        leading_shape = (2 * spec.num_layers, num_blocks, spec.num_kv_heads, spec.block_size)
        # An int8 cache has a second part: the four bytes of each head's float32 scale.
        self._widths = [spec.head_size, 4] if spec.cache_dtype == torch.int8 else [spec.head_size]
        self._cache_parts = [
            Slabs(self._context, (*leading_shape, width), self._storage_dtype)
            for width in self._widths
        ]
        self.layers: list[LayerCache] = []
        for layer in range(spec.num_layers):
            pair = slice(2 * layer, 2 * layer + 2)
            keys, values = self._cache_parts[0].layers[pair]
            if spec.cache_dtype == torch.int8:
                scales = [each.view(torch.float32) for each in self._cache_parts[1].layers[pair]]
                self.layers.append(LayerCache(keys, values, *scales))
            else:
                dtype = kernel_dtype(spec.cache_dtype, self.launcher.table)
                self.layers.append(LayerCache(keys.view(dtype), values.view(dtype)))

    def plan(
        self, host: sdk.AttentionBatch[np.ndarray], device: sdk.AttentionBatch[Tensor]
    ) -> None:
        self.batch = device

    def write(self, layer: int, key: Tensor, value: Tensor) -> None:
        num_rows = key.shape[0] * self.spec.num_kv_heads
        self._write_kernel.launch(
            (ceil_div(num_rows, self._write_kernel.block_m),),
            key,
            key.stride()[0],
            value,
            value.stride()[0],
            *self.layers[layer],
            self.batch.slots,
            num_rows,
        )

    def attend(self, layer: int, query: Tensor) -> Tensor:
        return self._attend_dense(layer, query, self.tiling)

    def attend_bidirectional(self, layer: int, query: Tensor, key_ends: sdk.KeyEnds) -> Tensor:
        return self._attend_dense(layer, query, self.tiling._replace(key_ends=key_ends.device))

    def attend_sparse(self, layer: int, query: Tensor, spans: Tensor) -> Tensor:
        assert self.spec.sparse_span is not None
        tiling = self.tiling.sparse(spans.shape[2] * self.spec.sparse_span)
        return self.launch(tiling, query, self._arguments(layer, query, spans.contiguous()), None)

    @abstractmethod
    def launch(
        self, tiling: Tiling, query: Tensor, arguments: tuple[object, ...], sinks: Tensor | None
    ) -> Tensor:
        """Runs the backend's kernel, whose leading arguments are `arguments`."""

    def _attend_dense(self, layer: int, query: Tensor, tiling: Tiling) -> Tensor:
        sinks = self._sinks[layer] if self.spec.has_sinks else None
        return self.launch(tiling, query, self._arguments(layer, query, None), sinks)

    def _arguments(self, layer: int, query: Tensor, spans: Tensor | None) -> tuple[object, ...]:
        batch = batch_arguments(self.batch)
        return query, query.stride()[0], *self.layers[layer], *batch, self.spec.scale, spans

    def export_blocks(self, blocks: Sequence[int]) -> Tensor:
        chosen = torch.cat([part.gather(blocks) for part in self._cache_parts], dim=-1)
        pages = torch.unflatten(chosen, 0, (-1, 2)).permute(2, 0, 1, 4, 3, 5)
        return pages.contiguous().cpu().view(self.spec.cache_dtype)

    def import_blocks(self, blocks: Sequence[int], contents: Tensor) -> None:
        on_device = contents.view(self._storage_dtype).to(self._device)
        pages = on_device.permute(1, 2, 0, 4, 3, 5).flatten(0, 1)
        for part, new in zip(self._cache_parts, pages.split(self._widths, dim=-1), strict=True):
            part.scatter(blocks, new)

    def copy_blocks(self, sources: Sequence[int], targets: Sequence[int]) -> None:
        for part in self._cache_parts:
            part.scatter(targets, part.gather(sources))
