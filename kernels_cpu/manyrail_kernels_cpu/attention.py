"""Paged attention, and the cache in the layout that csrc/cache.h describes."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from manyrail import sdk
from manyrail_kernels_cpu.arithmetic import round_up
from manyrail_kernels_cpu.native import (
    BFLOAT_PAIRS,
    DTYPE_CODES,
    Float32Vector,
    checked_data_ptr,
    dtype_code,
    empty_float32,
    get_runtime,
)
from manyrail_kernels_cpu.paged_cache import PagedCache

_NO_SPANS_ARGS = (0, 0, 0)  # null spans make attention dense


class Attention(PagedCache, sdk.Attention):
    """The CPU's attention backend. It owns the KV cache, which is stored as GEMM panels.

    A panel is a strip of a matrix, `panel_width` columns wide, whose rows are contiguous.
    """

    features = ("sinks", "sparse", "shared_kv", "bidirectional")
    spec: sdk.AttentionSpec

    def __init__(self, context: sdk.OpContext, spec: sdk.AttentionSpec) -> None:
        self.spec = spec
        super().__init__(context, spec.block_size, get_runtime(context).cache_panel_width)
        self._dtype_code = DTYPE_CODES[spec.cache_dtype]
        if spec.head_size % 2 == 0:  # an odd head size cannot be stored as bfloat16 pairs
            self._dtype_code = dtype_code(context, spec.cache_dtype)
        # bfloat16 dot products take two rows of a panel at once, packed as pairs (VNNI layout).
        self._pack_factor = 2 if self._dtype_code == BFLOAT_PAIRS else 1
        self._value_width = round_up(spec.head_size, self._panel_width)
        self._scale_width = spec.stored_size - spec.head_size  # 4 with int8, otherwise 0
        # Elements for each token and KV head: its key, its value, and their two scales.
        self._section_widths = (spec.head_size, self._value_width, 2 * self._scale_width)
        self._page_size = spec.block_size * sum(self._section_widths)  # one head of one block
        self._sinks = [Float32Vector(None, spec.num_heads)] * spec.num_layers

    def load_sinks(self, layer: int, sinks: Tensor) -> None:
        self._sinks[layer] = Float32Vector(sinks, self.spec.num_heads)

    @property
    def bytes_per_block(self) -> int:
        spec = self.spec
        return spec.num_layers * spec.num_kv_heads * self._page_size * spec.cache_dtype.itemsize

    def allocate(self, num_blocks: int) -> None:
        spec = self.spec
        layout = (self._dtype_code, spec.block_size, spec.num_kv_heads, spec.head_size)
        self._allocate(num_blocks, (spec.num_kv_heads, self._page_size), layout)

    def write(self, layer: int, key: Tensor, value: Tensor) -> None:
        spec = self.spec
        self._runtime.library.write_cache(
            *self._cache_args[layer],
            *self._rows_args(key, spec.num_kv_heads, spec.head_size),
            *self._rows_args(value, spec.num_kv_heads, spec.head_size),
            self._slots_ptr,
            self._num_tokens,
        )

    def attend(self, layer: int, query: Tensor) -> Tensor:
        return self._attend(layer, query)

    def attend_bidirectional(self, layer: int, query: Tensor, key_ends: sdk.KeyEnds) -> Tensor:
        key_ends_ptr = checked_data_ptr(key_ends.device, torch.int32, self._num_tokens)
        return self._attend(layer, query, key_ends_ptr=key_ends_ptr)

    def attend_sparse(self, layer: int, query: Tensor, spans: Tensor) -> Tensor:
        spec = self.spec
        if not spec.sparse_span:
            raise ValueError("sparse attention needs a sparse_span in its spec")
        top_k = spans.shape[-1]
        spans_ptr = checked_data_ptr(spans, torch.int32, self._num_tokens, spec.num_kv_heads, top_k)
        return self._attend(layer, query, (spans_ptr, top_k, spec.sparse_span))

    def _attend(
        self,
        layer: int,
        query: Tensor,
        spans_args: tuple[int, int, int] = _NO_SPANS_ARGS,
        key_ends_ptr: int = 0,
    ) -> Tensor:
        spec = self.spec
        out = empty_float32(self._num_tokens, spec.num_heads * spec.head_size)
        in_range = self._runtime.library.attend(
            *self._cache_args[layer],
            *self._rows_args(query, spec.num_heads, spec.head_size),
            spec.num_heads,
            spec.scale,
            spec.sliding_window or 0,
            spec.soft_cap or 0.0,
            self._sinks[layer].data_ptr,
            *spans_args,
            key_ends_ptr,
            *self._batch_args,
            out.data_ptr(),
        )
        if not in_range:
            raise IndexError("key ends must ascend, each after its query and within its sequence")
        return out

    def export_blocks(self, blocks: Sequence[int]) -> Tensor:
        block_size = self.spec.block_size
        head_size = self.spec.head_size
        parts = [block_size * width for width in self._section_widths]
        keys, values, scales = self._cache[:, list(blocks)].split_with_sizes(parts, dim=-1)
        keys = self._from_panels(keys, head_size).transpose(-1, -2)
        values = self._from_panels(values, block_size)[..., :head_size]
        heads = torch.stack([keys, values], dim=3)  # [layer, block, head, 2, token, feature]
        scales = scales.reshape(*heads.shape[:-1], self._scale_width)
        stored = torch.cat([heads, scales], dim=-1).permute(1, 0, 3, 4, 2, 5).contiguous()
        return stored.view(self.spec.cache_dtype)

    def import_blocks(self, blocks: Sequence[int], contents: Tensor) -> None:
        head_size = self.spec.head_size
        stored = contents.view(self._storage_dtype).permute(1, 0, 4, 2, 3, 5)
        keys, values = stored[..., :head_size].unbind(3)
        values = functional.pad(values, (0, self._value_width - head_size))
        panels = [self._to_panels(keys.transpose(-1, -2)), self._to_panels(values)]
        scales = stored[..., head_size:].flatten(3)
        self._cache[:, list(blocks)] = torch.cat([*panels, scales], -1)

    def _to_panels(self, matrices: Tensor) -> Tensor:
        """Packs `[..., depth, columns]` matrices into flat panels."""
        *leading_dims, depth, _ = matrices.shape
        interleaved = self._pack_factor
        parts = matrices.reshape(
            *leading_dims, depth // interleaved, interleaved, -1, self._panel_width
        )
        # r: row (or pair of rows), m: member of the pair, p: panel, c: column in the panel
        return torch.einsum("...rmpc->...prcm", parts).flatten(-4)

    def _from_panels(self, panels: Tensor, depth: int) -> Tensor:
        """The inverse of `_to_panels`."""
        interleaved = self._pack_factor
        parts = torch.unflatten(
            panels, -1, (-1, depth // interleaved, self._panel_width, interleaved)
        )
        return torch.einsum("...prcm->...rmpc", parts).flatten(-2).flatten(-3, -2)
