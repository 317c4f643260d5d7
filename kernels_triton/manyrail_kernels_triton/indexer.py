"""The indexers of sparse attention. Scores go through a workspace of bounded size."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from manyrail import sdk
from manyrail_kernels_triton import indexer_kernels as kernels
from manyrail_kernels_triton.cache import batch_arguments
from manyrail_kernels_triton.launch import ceil_div, next_power_of_2
from manyrail_kernels_triton.tiles import MIN_DOT_SIZE, Tiling
from manyrail_kernels_triton.token_cache import TokenCache

_MAX_HEADS = 64
_TABLE_HEAD_SIZE = 128  # what the launch tables' tiles are sized for
_MAX_WORKSPACE_BYTES = 128 << 20
_MIN_KEYS_PER_SPLIT = 512
_ALIGNMENT = 16  # elements; Triton compiles a kernel again for an address or stride without it


class _Chunk(NamedTuple):
    """Consecutive tokens of a step, whose scores fit the workspace together."""

    tokens: slice
    batch: sdk.AttentionBatch[Tensor]
    """As if the step had these tokens alone."""
    scores: Tensor  # [tokens, rows per token, choices]


def _slice_batch(batch: sdk.AttentionBatch[Tensor], tokens: slice) -> sdk.AttentionBatch[Tensor]:
    """Leaves each sequence its queries among `tokens`. It is computed on the device."""
    query_starts = batch.query_starts.clamp(tokens.start, tokens.stop)
    num_later_queries = batch.query_starts[1:] - query_starts[1:]
    return batch._replace(
        query_starts=query_starts - tokens.start,
        sequence_lengths=batch.sequence_lengths - num_later_queries,
    )


class _Indexer(TokenCache):
    """The cache of keys, the workspace and the top-k. A token has `rows_per_token` selections."""

    spec: sdk.IndexerSpec
    limits = sdk.Limits(head_size=_TABLE_HEAD_SIZE)

    def __init__(
        self, context: sdk.OpContext, spec: sdk.IndexerSpec, span: int, rows_per_token: int
    ) -> None:
        self.spec = spec
        self._tokens_per_key = spec.span if isinstance(spec, sdk.PooledIndexerSpec) else 1
        super().__init__(context, spec.block_size, self._tokens_per_key)
        self._index_dtype = context.index_dtype
        self._span = span
        self._rows_per_token = rows_per_token
        table = self.launcher.table
        element_size = max(context.dtype.itemsize, spec.cache_dtype.itemsize)
        self._score_config = table.indexer[element_size]
        # A row's length varies, but the tile must not. Long contexts are many times `top_k`.
        self._top_k_config = table.chunked_row_config(16 * spec.top_k, table.sampler_warps)
        self._constants = {
            "NUM_HEADS": spec.num_heads,
            "HEAD_SIZE": spec.head_size,
            "HEAD_SIZE_PADDED": max(64, next_power_of_2(spec.head_size)),
            "TOP_K": spec.top_k,
            **self.layout,
        }

    def write(self, layer: int, key: Tensor) -> None:
        self.store(layer, key)

    def _max_keys(self) -> int:
        """From shapes alone, since a captured graph must be valid for any lengths."""
        return ceil_div(
            self.batch.block_tables.shape[1] * self.spec.block_size, self._tokens_per_key
        )

    def _num_splits(self, num_programs: int) -> int:
        num_segments = ceil_div(self._max_keys(), _MIN_KEYS_PER_SPLIT)
        return self.launcher.table.num_splits(num_programs, num_segments)

    def _chunks(self, query: Tensor) -> Iterator[_Chunk]:
        """The chunks share one workspace, so each must be done with before the next."""
        num_tokens = len(query)
        width = ceil_div(self._max_keys(), self._span * _ALIGNMENT) * _ALIGNMENT
        bytes_per_token = torch.float32.itemsize * self._rows_per_token * width
        chunk_size = max(1, _MAX_WORKSPACE_BYTES // bytes_per_token // _ALIGNMENT) * _ALIGNMENT
        shape = (min(chunk_size, num_tokens), self._rows_per_token, width)
        scores = query.new_empty(shape, dtype=torch.float32)
        for start in range(0, num_tokens, chunk_size):
            tokens = slice(start, min(start + chunk_size, num_tokens))
            batch = self.batch if num_tokens <= chunk_size else _slice_batch(self.batch, tokens)
            yield _Chunk(tokens, batch, scores[: tokens.stop - start])

    def _select_top_k(self, chunk: _Chunk, selections: Tensor, num_local: int = 0) -> None:
        """Fills the chunk's part of `selections`."""
        num_rows = len(chunk.scores) * self._rows_per_token
        self.launcher.launch(
            kernels.select_top_k,
            (ceil_div(num_rows, self._top_k_config.block_m),),
            self._top_k_config,
            chunk.scores,
            chunk.scores.shape[2],
            chunk.batch.query_starts,
            chunk.batch.sequence_lengths,
            len(chunk.batch.sequence_lengths),
            selections[chunk.tokens],
            num_rows,
            ROWS_PER_TOKEN=self._rows_per_token,
            TOKENS_PER_KEY=self._tokens_per_key,
            SPAN=self._span,
            TOP_K=self.spec.top_k,
            NUM_LOCAL=num_local,
        )


class TokenIndexer(_Indexer, sdk.TokenIndexer):
    """One matmul scores a tile of keys against all of a query's heads."""

    features = frozenset({"pooled"})
    limits = sdk.Limits(head_size=2 * _TABLE_HEAD_SIZE)

    def __init__(self, context: sdk.OpContext, spec: sdk.IndexerSpec) -> None:
        super().__init__(context, spec, span=1, rows_per_token=1)
        # With heads that are twice as wide, a tile has half the heads and keys.
        widening = ceil_div(spec.head_size, _TABLE_HEAD_SIZE)
        max_heads = _MAX_HEADS // widening
        if spec.num_heads > max_heads:
            raise sdk.Unsupported(
                f"{spec.num_heads} heads of {spec.head_size}; the most is {max_heads}"
            )
        padded_heads = max(MIN_DOT_SIZE, next_power_of_2(spec.num_heads))
        num_keys = max(MIN_DOT_SIZE, self._score_config.block_n // widening)
        self._score_config = self._score_config._replace(block_m=padded_heads, block_n=num_keys)

    def select(self, layer: int, query: Tensor, weights: Tensor) -> Tensor:
        positions = query.new_empty(len(query), self.spec.top_k, dtype=self._index_dtype)
        for chunk in self._chunks(query):
            num_tokens = len(chunk.scores)
            self.launcher.launch(
                kernels.score_tokens,
                (num_tokens, self._num_splits(num_tokens)),
                self._score_config,
                query[chunk.tokens],
                *query.stride()[:2],
                weights[chunk.tokens],
                weights.stride(0),
                self.cached_keys(layer),
                *batch_arguments(chunk.batch),
                chunk.scores,
                chunk.scores.shape[2],
                BLOCK_K=self._score_config.block_k,
                **self._constants,
            )
            self._select_top_k(chunk, positions)
        return positions


class BlockIndexer(_Indexer, sdk.BlockIndexer):
    """It has few heads, so a tile holds those of several queries, as in attention."""

    spec: sdk.BlockIndexerSpec

    def __init__(self, context: sdk.OpContext, spec: sdk.BlockIndexerSpec) -> None:
        super().__init__(context, spec, spec.span, rows_per_token=spec.num_heads)
        self._tiling = Tiling(self._score_config, num_kv_heads=1, queries_per_kv=spec.num_heads)

    def select(self, layer: int, query: Tensor) -> Tensor:
        spec = self.spec
        spans = query.new_empty(len(query), spec.num_heads, spec.top_k, dtype=self._index_dtype)
        for chunk in self._chunks(query):
            grid = self._tiling.grid(len(chunk.scores), len(chunk.batch.sequence_lengths))
            self.launcher.launch(
                kernels.score_spans,
                (*grid, self._num_splits(grid[0])),
                self._score_config,
                query[chunk.tokens],
                *query.stride()[:2],
                self.cached_keys(layer),
                *batch_arguments(chunk.batch),
                chunk.scores,
                chunk.scores.shape[2],
                SPAN=spec.span,
                **self._constants,
            )
            self._select_top_k(chunk, spans, spec.num_local_spans)
        return spans
