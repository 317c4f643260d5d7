"""Steps whose long block tables differ only in part from those of the step before."""

from collections.abc import Iterator, Sequence

import numpy as np

from manyrail_conformance.cases.attention.config import CacheConfig
from manyrail_conformance.cases.attention.haystack import Haystack, Probe, share_prefix
from manyrail_conformance.cases.attention.paged_cache import Lengths
from manyrail_conformance.cases.attention.step_runner import Row
from manyrail_conformance.harness.context import CaseContext

_MAX_STEPS = 12
_BLOCKS_PER_NEEDLE_BLOCK = 16
_SHRINK_FACTOR = 40


class HandoverHaystack(Haystack):
    """Its decodes look at the needles that their row of the batch did not have a step earlier."""

    def __init__(self, ctx: CaseContext, config: CacheConfig, lengths: Lengths) -> None:
        super().__init__(ctx, config, [lengths], num_kept=_MAX_STEPS)
        self._contexts = [max(0, num_cached - _MAX_STEPS) for num_cached, _ in lengths]
        self._previous: Sequence[Row] = []

    def run_handovers(self) -> None:
        for rows in self._steps():
            self._run_rows(rows)
            self._previous = rows

    def _steps(self) -> Iterator[list[Row]]:
        rows = [self._new_row(context, 1) for context in self._contexts]
        share_prefix(rows, min(self._contexts) // self._config.block_size // 2)
        yield rows
        yield (rows := [self._next_decode(row) for row in rows])
        for share in (0.0, 0.5, 0.98):  # other sequences, with the same length and prefix
            yield (rows := [self._heir(row, row.start, share) for row in rows])
        for share in (0.0, self._ctx.rng.uniform(0.1, 0.9)):
            yield (rows := [self._with_other_block(row, share) for row in rows])
        yield (rows := [self._next_decode(row) for row in (*rows[1:], rows[0])])
        yield (rows := [self._next_decode(row) for row in rows[1:] or rows])  # the first has ended
        yield (short := [self._heir(row, row.start // _SHRINK_FACTOR, 1.0) for row in rows])
        yield [self._heir(row, long.start, 1.0) for row, long in zip(short, rows, strict=True)]

    def _new_row(self, num_cached: int, num_new: int) -> Row:
        row = super()._new_row(num_cached, num_new)
        cached = row.block_table[:-1]
        is_needle = self._ctx.rng.integers(_BLOCKS_PER_NEEDLE_BLOCK, size=len(cached)) == 0
        cached[is_needle] = self._ctx.rng.choice(self.needle_blocks, is_needle.sum())
        return row

    def _next_decode(self, row: Row) -> Row:
        following = self._new_row(row.end, 1)
        following.block_table[: len(row.block_table)] = row.block_table
        return following

    def _heir(self, row: Row, num_cached: int, share: float) -> Row:
        """Another sequence. It has the row's first block, and this share of the other full ones."""
        heir = self._new_row(num_cached, 1)
        num_full = min(len(row.block_table), len(heir.block_table)) - 1
        num_shared = min(num_full, 1 + int(share * num_full))
        heir.block_table[:num_shared] = row.block_table[:num_shared]
        return heir

    def _with_other_block(self, row: Row, share: float) -> Row:
        """The next decode, once the block that lies this far along its table has been replaced."""
        following = self._next_decode(row)
        full = following.block_table[:-1]
        if len(full):
            index = int(share * len(full))
            full[index] = self._ctx.rng.choice(np.setdiff1d(self.needle_blocks, full[index]))
        return following

    def _choose_probes(
        self, rows: Sequence[Row], positions: np.ndarray, ends: np.ndarray
    ) -> list[Probe]:
        probes = super()._choose_probes(rows, positions, ends)
        return [x._replace(foci=self._new_needles(rows[x.sequence], x)) for x in probes]

    def _new_needles(self, row: Row, probe: Probe) -> np.ndarray:
        """Foci among the visible needles that are new to the row or, if none is, among all."""
        entries = np.arange(probe.visible.start, probe.visible.stop)
        columns = self._columns(entries)
        previous = np.full_like(row.block_table, -1)
        if probe.sequence < len(self._previous):
            table = self._previous[probe.sequence].block_table[: len(previous)]
            previous[: len(table)] = table
        is_needle = row.block_table >= self.needle_blocks.start
        is_new = is_needle & (row.block_table != previous)
        chosen = is_new[columns] if is_new[columns].any() else is_needle[columns]
        return self._foci_among(row, entries[chosen])
