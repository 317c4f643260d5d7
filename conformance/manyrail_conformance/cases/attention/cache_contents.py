"""A host copy of what a kernel's paged cache should hold."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from manyrail_conformance.cases.attention.config import CacheConfig
from manyrail_conformance.cases.attention.int8_cache import expect_valid_int8
from manyrail_conformance.cases.attention.step_runner import StepRunner
from manyrail_conformance.harness.context import CaseContext
from manyrail_conformance.oracle.quantized import decode_kv, encode_kv


class CacheContents:
    """Blocks as `export_blocks` returns them. The one at index `i` has the id `block_ids[i]`.

    Its methods count blocks and slots by index. 8-bit dtypes are held as int8, since torch 2.9
    cannot index float8.
    """

    def __init__(
        self,
        ctx: CaseContext,
        config: CacheConfig,
        runner: StepRunner,
        blocks: Tensor,
        block_ids: np.ndarray,
    ) -> None:
        self._ctx = ctx
        self._config = config
        self._runner = runner
        self._dtype = blocks.dtype
        self._data = blocks.view(torch.int8) if blocks.itemsize == 1 else blocks
        self.block_ids = block_ids

    def __getitem__(self, index: Any) -> Tensor:
        return self._data[index].view(self._dtype)

    def __setitem__(self, index: Any, values: Tensor) -> None:
        self._data[index] = values.view(self._data.dtype)

    def read(self, slots: np.ndarray) -> Tensor:
        """The entries of the tokens in these slots, as `[entries, layers, ...]` in float64."""
        return decode_kv(self[self._index(slots)])

    def write(self, slots: np.ndarray, rows: Tensor) -> None:
        self[self._index(slots)] = encode_kv(rows, self._dtype)

    def record_step(self, slots: np.ndarray, rows: Tensor) -> None:
        """Notes what a step should have cached. int8 has several right answers, so is read back."""
        if self._dtype != torch.int8:
            self.write(slots, rows)
            return
        blocks, *within_block = index = self._index(slots)
        unique_blocks, inverse = blocks.unique(return_inverse=True)
        encoded = self._runner.export(self._ids(unique_blocks.tolist()))[inverse, *within_block]
        expect_valid_int8(rows, encoded)
        self[index] = encoded

    def upload(self, blocks: Sequence[int] | None = None) -> None:
        """Imports these blocks, or all, into the kernel's cache."""
        blocks = self._all_if_none(blocks)
        self._runner.kernel.import_blocks(self._ids(blocks), self[blocks])

    def copy(self, sources: list[int], targets: list[int]) -> None:
        """Copies blocks, here and in the kernel's cache."""
        self._runner.kernel.copy_blocks(self._ids(sources), self._ids(targets))
        self[targets] = self[sources]

    def check(self, label: str, blocks: Sequence[int] | None = None) -> None:
        """Fails the case unless the kernel's cache holds exactly these blocks, or all."""
        blocks = self._all_if_none(blocks)
        actual = self._runner.export(self._ids(blocks)).contiguous()
        expected = self[blocks]
        if not np.array_equal(_as_bytes(actual), _as_bytes(expected)):  # far faster, if they are
            label = f"{label}, by [block, *block_shape]"
            self._ctx.expect_equal(label, actual.float(), expected.float())

    def _all_if_none(self, blocks: Sequence[int] | None) -> list[int]:
        return list(range(len(self._data)) if blocks is None else blocks)

    def _ids(self, blocks: list[int]) -> list[int]:
        block_ids: list[int] = self.block_ids[blocks].tolist()
        return block_ids

    def _index(self, slots: np.ndarray) -> tuple[Any, ...]:
        """Picks the entries of the tokens in these slots, as `[entries, layers, ...]`."""
        config = self._config
        blocks, offsets = np.divmod(slots, config.block_size)
        whole_axes = [slice(None)] * config.slot_axis
        entries = offsets // config.tokens_per_entry
        return (torch.from_numpy(blocks), *whole_axes, torch.from_numpy(entries))


def _as_bytes(x: Tensor) -> np.ndarray:
    return x.flatten().view(torch.uint8).numpy()
