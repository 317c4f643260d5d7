"""The KV cache, in the layout of OpenVINO's PagedAttention, and that op's per-step inputs."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from manyrail import sdk


class StepInputs(NamedTuple):
    """What PagedAttention needs to know of a step, in int32, under OpenVINO's names."""

    past_lens: np.ndarray
    """`[sequences]`: the tokens that were in each sequence's blocks before this step."""
    subsequence_begins: np.ndarray
    """`[sequences + 1]`: where each sequence's tokens start in the step."""
    block_indices: np.ndarray
    """The sequences' blocks, end to end."""
    block_indices_begins: np.ndarray
    """`[sequences + 1]`: where each sequence's blocks start among those."""
    max_context_len: np.ndarray
    """A scalar: the most tokens in any sequence's blocks after this step."""


class KVCache(sdk.PagedCache):
    """The cache of the layers that share a window. The graph reads and writes it in place."""

    spec: sdk.AttentionSpec
    blocks: Tensor
    """`[layers, 2, blocks, kv_heads, block_size, head_size]`: keys, and then values."""
    step_inputs: StepInputs

    def __init__(self, spec: sdk.AttentionSpec) -> None:
        self.spec = spec

    def allocate(self, num_blocks: int) -> None:
        spec = self.spec
        block_shape = (spec.num_kv_heads, spec.block_size, spec.head_size)
        # The system commits these pages as they are written.
        self.blocks = torch.empty(
            spec.num_layers, 2, num_blocks, *block_shape, dtype=spec.cache_dtype
        )

    def export_blocks(self, blocks: Sequence[int]) -> Tensor:
        return self.blocks[:, :, list(blocks)].permute(2, 0, 1, 4, 3, 5).contiguous()

    def import_blocks(self, blocks: Sequence[int], contents: Tensor) -> None:
        self.blocks[:, :, list(blocks)] = contents.permute(1, 2, 0, 4, 3, 5)

    def copy_blocks(self, sources: Sequence[int], targets: Sequence[int]) -> None:
        self.blocks[:, :, list(targets)] = self.blocks[:, :, list(sources)]

    def plan(
        self, host: sdk.AttentionBatch[np.ndarray], device: sdk.AttentionBatch[Tensor]
    ) -> None:
        block_size = self.spec.block_size
        lengths = host.sequence_lengths
        past_lengths = lengths - (host.query_starts[1:] - host.query_starts[:-1])
        first_positions = np.arange(host.block_tables.shape[1]) * block_size
        is_read = first_positions < lengths[:, None]

        # Blocks behind the window are no longer the sequence's own. Keys are cached after RoPE,
        # so the op can be given a shorter sequence that starts without them.
        if window := self.spec.sliding_window:
            num_dropped = np.maximum(past_lengths + 1 - window, 0) // block_size * block_size
            is_read &= first_positions >= num_dropped[:, None]
            lengths = lengths - num_dropped
            past_lengths = past_lengths - num_dropped

        block_starts = np.zeros(len(lengths) + 1, np.int32)
        is_read.sum(1).cumsum(out=block_starts[1:])
        self.step_inputs = StepInputs(
            past_lens=past_lengths,
            subsequence_begins=host.query_starts,
            block_indices=host.block_tables[is_read],
            block_indices_begins=block_starts,
            max_context_len=np.array(lengths.max()),
        )
