"""Latent and multi-query attention, in both of which a key is also its own value."""

import torch
from torch import Tensor

from manyrail import sdk
from manyrail_kernels_triton.cache import batch_arguments
from manyrail_kernels_triton.latent_attention_kernels import attend_latent
from manyrail_kernels_triton.launch import next_power_of_2
from manyrail_kernels_triton.segments import SegmentedAttention
from manyrail_kernels_triton.tiles import MAX_HEAD_SIZE, MIN_DOT_SIZE, Tiling, pad_head_size
from manyrail_kernels_triton.token_cache import TokenCache

_MAX_ROPE_SIZE = 64
# In keys. A segment's state is wide, and split-KV must hold those of the longest context.
_DENSE_SEGMENT_SIZE = 1024
_SPARSE_SEGMENT_SIZE = 256  # pooled keys are few too


class _LatentCache(TokenCache):
    """The cache, and the launch of attention over it. A tile's heads share one read of it."""

    spec: sdk.LatentAttentionSpec | sdk.MultiQueryAttentionSpec

    def __init__(
        self, context: sdk.OpContext, latent_size: int, rope_size: int, tokens_per_key: int
    ) -> None:
        spec = self.spec
        if latent_size > MAX_HEAD_SIZE or rope_size > _MAX_ROPE_SIZE:
            raise sdk.Unsupported(
                f"a latent size of {latent_size} and a rotary size of {rope_size}; "
                f"the largest are {MAX_HEAD_SIZE} and {_MAX_ROPE_SIZE}"
            )
        super().__init__(context, spec.block_size, tokens_per_key)
        element_size = max(context.dtype.itemsize, spec.cache_dtype.itemsize)
        config = self.launcher.table.latent_attention.get(element_size)
        if config is None:
            raise sdk.Unsupported("float32 latent vectors do not fit this GPU's tiles")
        self._tiling = Tiling(
            config,
            num_kv_heads=1,
            queries_per_kv=spec.num_heads,
            sliding_window=spec.sliding_window,
        )
        constants = {
            "LATENT_SIZE": latent_size,
            "LATENT_SIZE_PADDED": pad_head_size(latent_size),
            "ROPE_SIZE": rope_size,
            "ROPE_SIZE_PADDED": max(MIN_DOT_SIZE, next_power_of_2(rope_size)),
            "BLOCK_K": config.block_k,
            **self.layout,
        }
        has_few_keys = spec.is_sparse or tokens_per_key > 1
        segment_size = _SPARSE_SEGMENT_SIZE if has_few_keys else _DENSE_SEGMENT_SIZE
        self._segmented = SegmentedAttention(self.launcher, attend_latent, segment_size, constants)

    def _attend(
        self,
        layer: int,
        query: Tensor,
        rope_query: Tensor | None,
        selection: Tensor | None,
        prior: sdk.PartialAttention | None = None,
        log_sums: Tensor | None = None,
    ) -> Tensor:
        tiling = self._tiling
        if selection is not None:
            tiling = tiling.sparse(selection.shape[1])
            selection = selection.contiguous()
        rope_strides = (0, 0) if rope_query is None else rope_query.stride()[:2]
        arguments = (
            query,
            *query.stride()[:2],
            rope_query,
            *rope_strides,
            self.cached_keys(layer),
            *batch_arguments(self.batch),
            self.spec.scale,
            selection,
        )
        prior_scores, prior_values = prior or (None, None)
        out = self._segmented(
            self.batch,
            tiling,
            query,
            arguments,
            prior_scores=prior_scores,
            prior_values=prior_values,
            log_sums=log_sums,
        )
        return out.view(query.shape)


class LatentAttention(_LatentCache, sdk.LatentAttention):
    """Dense or sparse MLA."""

    features = frozenset({"sparse"})
    limits = sdk.Limits(head_size=MAX_HEAD_SIZE)
    spec: sdk.LatentAttentionSpec

    def __init__(self, context: sdk.OpContext, spec: sdk.LatentAttentionSpec) -> None:
        self.spec = spec
        super().__init__(context, spec.latent_size, spec.rope_size, tokens_per_key=1)

    def write(self, layer: int, latent: Tensor, rope_key: Tensor) -> None:
        self.store(layer, latent, rope_key)

    def attend(self, layer: int, query: Tensor, rope_query: Tensor) -> Tensor:
        return self._attend(layer, query, rope_query, None)

    def attend_sparse(
        self, layer: int, query: Tensor, rope_query: Tensor, positions: Tensor
    ) -> Tensor:
        return self._attend(layer, query, rope_query, positions)


class MultiQueryAttention(_LatentCache, sdk.MultiQueryAttention):
    """MLA without a rotary part, whose softmax starts from the prior."""

    limits = sdk.Limits(head_size=MAX_HEAD_SIZE)
    spec: sdk.MultiQueryAttentionSpec

    def __init__(self, context: sdk.OpContext, spec: sdk.MultiQueryAttentionSpec) -> None:
        self.spec = spec
        super().__init__(context, spec.head_size, rope_size=0, tokens_per_key=spec.span)

    def write(self, layer: int, entries: Tensor) -> None:
        self.store(layer, entries)

    def attend(
        self,
        layer: int,
        query: Tensor,
        prior: sdk.PartialAttention | None,
        selection: Tensor | None,
    ) -> sdk.PartialAttention:
        log_sums = query.new_empty(query.shape[:2], dtype=torch.float32)
        values = self._attend(layer, query, None, selection, prior, log_sums)
        return sdk.PartialAttention(log_sums, values)
