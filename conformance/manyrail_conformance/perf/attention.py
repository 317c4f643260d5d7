"""The workloads over heads: RoPE, and attention over the paged cache."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from manyrail import sdk
from manyrail.utils.numbers import ceil_div
from manyrail_conformance.harness.assertions import NotDeclared
from manyrail_conformance.perf.rowwise import rms_norm_weights
from manyrail_conformance.perf.workload import WEIGHT_DTYPE, Call, Cost, Setup, Step, Workload

CONTEXT = 2048
_NUM_BLOCKS_PER_IMPORT = 128


@dataclass(frozen=True)
class _HeadsWorkload(Workload):
    num_heads: int
    num_kv_heads: int
    head_size: int

    @property
    def sizes(self) -> dict[str, int]:
        return {
            "num_heads": self.num_heads,
            "num_kv_heads": self.num_kv_heads,
            "heads_per_kv_head": self.num_heads // self.num_kv_heads,
            "head_size": self.head_size,
        }

    def _heads(self, setup: Setup, step: Step, num_heads: int) -> Tensor:
        return setup.activations(step.num_tokens, num_heads, self.head_size)


@dataclass(frozen=True)
class Rope(_HeadsWorkload):
    """Rotates queries and keys, with `qk_norm` after a norm of each head."""

    qk_norm: bool = False

    @property
    def contract(self) -> type[sdk.Op]:
        return sdk.QkNormRope if self.qk_norm else sdk.Rope

    @property
    def weight_bytes(self) -> int:
        return 2 * self.head_size * WEIGHT_DTYPE.itemsize if self.qk_norm else 0

    def cost(self, setup: Setup, step: Step) -> Cost:
        head_bytes = (self.num_heads + self.num_kv_heads) * self.head_size * setup.dtype.itemsize
        token_bytes = 2 * head_bytes + setup.ctx.index_dtype.itemsize
        table_bytes = step.num_queries * self.head_size * torch.float32.itemsize
        return Cost(self.weight_bytes + table_bytes + step.num_tokens * token_bytes)

    def arguments(self, setup: Setup) -> tuple[Any, ...]:
        angles = setup.random(CONTEXT, self.head_size // 2, dtype=torch.float32)
        table = torch.cat([angles.cos(), angles.sin()], dim=1).to(setup.ctx.platform.device)
        norm = rms_norm_weights(self.head_size)
        return (norm, norm, table) if self.qk_norm else (table,)

    def bind(self, setup: Setup, kernel: Any, step: Step) -> Call:
        query = self._heads(setup, step, self.num_heads)
        key = self._heads(setup, step, self.num_kv_heads)
        positions = setup.indices(step.positions)
        return lambda: kernel(query, key, positions)[0]


@dataclass(frozen=True)
class Attention(_HeadsWorkload):
    """One layer's `write` and `attend`, over blocks in random order. `plan` is not timed."""

    contract = sdk.Attention

    def cost(self, setup: Setup, step: Step) -> Cost:
        query_size = self.num_heads * self.head_size
        kv_size = 2 * self.num_kv_heads * self.head_size
        # The step's own keys and values are written to the cache, and the earlier ones read.
        cache_bytes = step.num_seqs * step.context * kv_size * setup.cache_dtype.itemsize
        activation_bytes = step.num_tokens * (2 * query_size + kv_size) * setup.dtype.itemsize
        num_visible_keys = int((step.positions + 1).sum())
        return Cost(cache_bytes + activation_bytes, 4 * num_visible_keys * query_size)

    def arguments(self, setup: Setup) -> tuple[Any, ...]:
        if self.head_size not in (setup.ctx.capabilities.head_sizes or [self.head_size]):
            raise NotDeclared(f"the platform has no heads of {self.head_size}")
        spec = sdk.AttentionSpec(
            num_layers=1,
            num_heads=self.num_heads,
            num_kv_heads=self.num_kv_heads,
            head_size=self.head_size,
            scale=self.head_size**-0.5,
            block_size=setup.block_size,
            cache_dtype=setup.cache_dtype,
        )
        return (spec,)

    def bind(self, setup: Setup, kernel: Any, step: Step) -> Call:
        num_blocks = step.num_seqs * ceil_div(step.context, setup.block_size)
        _fill_cache(setup, kernel, num_blocks)
        host = _batch(setup, step, num_blocks)
        kernel.plan(host, sdk.AttentionBatch(*map(setup.upload, host)))
        query = self._heads(setup, step, self.num_heads)
        key = self._heads(setup, step, self.num_kv_heads)
        value = self._heads(setup, step, self.num_kv_heads)

        def call() -> Tensor:
            kernel.write(0, key, value)
            output: Tensor = kernel.attend(0, query)
            return output

        return call


def _fill_cache(setup: Setup, kernel: sdk.Attention, num_blocks: int) -> None:
    """Memory that was never written may hold NaN, or be one shared page of zeros."""
    kernel.allocate(num_blocks)
    spec = kernel.spec
    contents = setup.random(_NUM_BLOCKS_PER_IMPORT, *spec.block_shape, dtype=spec.cache_dtype)
    for start in range(0, num_blocks, _NUM_BLOCKS_PER_IMPORT):
        blocks = list(range(start, min(start + _NUM_BLOCKS_PER_IMPORT, num_blocks)))
        kernel.import_blocks(blocks, contents[: len(blocks)])


def _batch(setup: Setup, step: Step, num_blocks: int) -> sdk.AttentionBatch[np.ndarray]:
    block_tables = setup.ctx.rng.permutation(num_blocks).reshape(step.num_seqs, -1)
    seq_of_token = np.repeat(np.arange(step.num_seqs), step.num_queries)
    columns, offsets = np.divmod(step.positions, setup.block_size)
    batch = sdk.AttentionBatch(
        query_starts=np.arange(step.num_seqs + 1) * step.num_queries,
        sequence_lengths=np.full(step.num_seqs, step.context),
        block_tables=block_tables,
        slots=block_tables[seq_of_token, columns] * setup.block_size + offsets,
    )
    index_dtype = setup.ctx.capabilities.index_dtype
    return sdk.AttentionBatch(*(array.astype(index_dtype) for array in batch))
