"""How attention divides a step's queries among programs, and finds each program's keys.

A tile's rows are one sequence's new tokens, and within each token the query heads that share one
KV head. Under GQA, those heads thus share one matmul, and one read of the cache.

In sparse attention each token has keys of its own, so a tile holds heads of one token alone. Its
keys are numbered through the spans that it selected, and there are at most `NUM_SELECTED`.
"""

from collections.abc import Mapping
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from manyrail import sdk
from manyrail_kernels_triton.launch import LaunchConfig, ceil_div, next_power_of_2

MIN_DOT_SIZE = 16
"""The smallest side of a tile that `tl.dot` takes on every GPU."""

MAX_HEAD_SIZE = 512


def pad_head_size(head_size: int) -> int:
    """The width by which a launch table knows this head."""
    return max(64, next_power_of_2(head_size))


def attention_config(
    configs: Mapping[tuple[int, int], LaunchConfig], element_size: int, head_size: int
) -> LaunchConfig:
    """Looks a head up in a launch table's configs, and declines one that has none."""
    config = configs.get((element_size, pad_head_size(head_size)))
    if config is None:
        raise sdk.Unsupported(f"float32 heads of {head_size} do not fit this GPU's tiles")
    return config


class Tiling(NamedTuple):
    """The host's side of `locate_tile`."""

    config: LaunchConfig
    num_kv_heads: int
    queries_per_kv: int
    sliding_window: int | None = None
    num_selected: int | None = None
    key_ends: Tensor | None = None
    """Those of `sdk.KeyEnds`. Without them, attention is causal."""

    def sparse(self, num_selected: int) -> "Tiling":
        """The tiling for sparse attention, whose tiles need no more rows than a token has."""
        num_rows = max(MIN_DOT_SIZE, next_power_of_2(self.queries_per_kv))
        config = self.config._replace(
            block_m=min(self.config.block_m, num_rows),
            # The selection is a third load in the chain that shares the pipeline's stages.
            num_stages=1 + (self.config.num_stages - 1) * 3 // 2,
        )
        return self._replace(config=config, num_selected=num_selected)

    def grid(self, num_tokens: int, num_sequences: int) -> tuple[int, int]:
        """The launch grid: (query tiles, KV heads)."""
        block_m = self.config.block_m
        if self.num_selected is None:
            num_tiles = num_tokens * self.queries_per_kv // block_m + num_sequences
        else:
            num_tiles = num_tokens * ceil_div(self.queries_per_kv, block_m)
        return num_tiles, self.num_kv_heads

    def constants(self) -> dict[str, object]:
        return {
            "NUM_KV_HEADS": self.num_kv_heads,
            "QUERIES_PER_KV": self.queries_per_kv,
            "SLIDING_WINDOW": self.sliding_window,
            "NUM_SELECTED": self.num_selected,
        }


@triton.jit
def find_sequences(
    tokens: tl.tensor, query_starts: tl.tensor, num_sequences: tl.tensor
) -> tl.tensor:
    """The last sequence that starts at or before each token, by binary search."""
    sequence = tokens * 0
    num_left = num_sequences
    while num_left > 1:
        middle = sequence + num_left // 2
        sequence = tl.where(tl.load(query_starts + middle) <= tokens, middle, sequence)
        num_left -= num_left // 2
    return sequence


@triton.jit
def locate_tokens(
    tokens: tl.tensor,
    query_starts: tl.tensor,
    sequence_lengths: tl.tensor,
    num_sequences: tl.tensor,
) -> tuple[tl.tensor, ...]:
    """Each token's sequence, and its position there, which is -1 for padding."""
    sequence = find_sequences(tokens, query_starts, num_sequences)
    end = tl.load(query_starts + sequence + 1)
    positions = tl.load(sequence_lengths + sequence) - (end - tokens)
    return sequence.to(tl.int64), tl.where(tokens < end, positions, -1)


@triton.jit
def last_keys(positions: tl.tensor, TOKENS_PER_KEY: tl.constexpr) -> tl.tensor:
    """The last key that is complete at each position, or -1."""
    return (positions + 1) // TOKENS_PER_KEY - 1


@triton.jit
def locate_tile(
    query_starts: tl.tensor,
    sequence_lengths: tl.tensor,
    num_sequences: tl.tensor,
    QUERIES_PER_KV: tl.constexpr,
    SLIDING_WINDOW: tl.constexpr,
    NUM_SELECTED: tl.constexpr,
    BLOCK_M: tl.constexpr,
    TOKENS_PER_KEY: tl.constexpr = 1,
) -> tuple[tl.tensor, ...]:
    """Finds the queries of program (tile, KV head).

    Returns its sequence; each row's token, head, position and mask; and the range of keys that any
    row attends to, which is empty for a surplus tile. A position is counted in keys.
    """
    if NUM_SELECTED is None:
        sequence, tokens, rows, positions, row_mask, first_key, end_key = _locate_dense_tile(
            query_starts, sequence_lengths, num_sequences, QUERIES_PER_KV, SLIDING_WINDOW, BLOCK_M
        )
        if TOKENS_PER_KEY > 1:
            positions = last_keys(positions, TOKENS_PER_KEY)
            end_key //= TOKENS_PER_KEY
    else:
        tiles_per_token: tl.constexpr = (QUERIES_PER_KV + BLOCK_M - 1) // BLOCK_M
        token = tl.program_id(0) // tiles_per_token
        sequence, position = locate_tokens(token, query_starts, sequence_lengths, num_sequences)
        rows = tl.program_id(0) % tiles_per_token * BLOCK_M + tl.arange(0, BLOCK_M)
        tokens = tl.zeros_like(rows) + token
        row_mask = (rows < QUERIES_PER_KV) & (position >= 0)
        if TOKENS_PER_KEY > 1:
            position = last_keys(position, TOKENS_PER_KEY)
        positions = tl.zeros_like(rows) + position
        first_key = token * 0
        end_key = tl.minimum(position + 1, NUM_SELECTED)  # a selection ascends
    heads = tl.program_id(1) * QUERIES_PER_KV + rows % QUERIES_PER_KV
    return sequence, tokens.to(tl.int64), heads, positions, row_mask, first_key, end_key


@triton.jit
def locate_rows(
    query_starts: tl.tensor,
    num_sequences: tl.tensor,
    QUERIES_PER_KV: tl.constexpr,
    BLOCK_M: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """A dense tile's sequence, that one's first token and count of tokens, and the first row in it.

    Sequence `s` starts at tile `query_starts[s] * QUERIES_PER_KV // BLOCK_M + s`. That wastes a few
    tiles, but makes the grid depend on shapes alone, as graph capture needs.
    """
    tile = tl.program_id(0)
    # Binary search for the last sequence that starts at or before this tile.
    sequence = tile * 0
    end = num_sequences
    while end - sequence > 1:
        middle = (sequence + end) // 2
        reached = tl.load(query_starts + middle) * QUERIES_PER_KV // BLOCK_M + middle <= tile
        sequence = tl.where(reached, middle, sequence)
        end = tl.where(reached, end, middle)
    start = tl.load(query_starts + sequence)
    query_length = tl.load(query_starts + sequence + 1) - start
    first_row = (tile - start * QUERIES_PER_KV // BLOCK_M - sequence) * BLOCK_M
    return sequence, start, query_length, first_row


@triton.jit
def _locate_dense_tile(
    query_starts: tl.tensor,
    sequence_lengths: tl.tensor,
    num_sequences: tl.tensor,
    QUERIES_PER_KV: tl.constexpr,
    SLIDING_WINDOW: tl.constexpr,
    BLOCK_M: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """Like `locate_tile`, but with the rows' indices within their sequence in place of heads."""
    sequence, start, query_length, first_row = locate_rows(
        query_starts, num_sequences, QUERIES_PER_KV, BLOCK_M
    )
    context_length = tl.load(sequence_lengths + sequence) - query_length
    rows = first_row + tl.arange(0, BLOCK_M)

    end_key = context_length + tl.minimum(
        query_length, (first_row + BLOCK_M - 1) // QUERIES_PER_KV + 1
    )
    end_key = tl.where(first_row < query_length * QUERIES_PER_KV, end_key, 0)
    first_key = start * 0
    if SLIDING_WINDOW is not None:
        first_key = tl.minimum(
            tl.maximum(context_length + first_row // QUERIES_PER_KV - SLIDING_WINDOW + 1, 0),
            end_key,
        )
    tokens = start + rows // QUERIES_PER_KV
    positions = context_length + rows // QUERIES_PER_KV
    row_mask = rows < query_length * QUERIES_PER_KV
    return sequence.to(tl.int64), tokens, rows, positions, row_mask, first_key, end_key


@triton.jit
def load_key_ends(
    key_ends: tl.tensor, tokens: tl.tensor, positions: tl.tensor, row_mask: tl.tensor
) -> tuple[tl.tensor, ...]:
    """A bidirectional tile's `min_distance` for `mask_scores`, and the end of its range of keys."""
    row_ends = tl.load(key_ends + tokens, row_mask, 0)
    return (positions + 1 - row_ends)[:, None], tl.max(row_ends, 0)


@triton.jit
def locate_selection(
    selections: tl.tensor,
    tokens: tl.tensor,
    positions: tl.tensor,
    NUM_KV_HEADS: tl.constexpr,
    TOP_K: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """A sparse tile's row of the `[tokens, NUM_KV_HEADS, TOP_K]` selections, and its position."""
    row = tl.max(tokens, 0) * NUM_KV_HEADS + tl.program_id(1)
    return selections + row * TOP_K, tl.max(positions, 0)


@triton.jit
def selected_keys(
    selection: tl.tensor, position: tl.tensor, keys: tl.tensor, mask: tl.tensor, SPAN: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """The positions of a sparse tile's keys, and their mask. Masked ones lie in the future."""
    spans = tl.load(selection + keys // SPAN, mask, -1)
    key_positions = spans * SPAN + keys % SPAN
    mask = (spans >= 0) & (key_positions <= position)
    return tl.where(mask, key_positions, position + 1), mask
