"""Steps in which all that an indexer chooses, or sparse attention reads, lies close together."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from manyrail_conformance.cases.attention import needles
from manyrail_conformance.cases.attention.config import CacheConfig
from manyrail_conformance.cases.attention.haystack import Haystack, Probe
from manyrail_conformance.cases.attention.paged_cache import Lengths
from manyrail_conformance.cases.attention.step_runner import Row
from manyrail_conformance.harness.context import CaseContext


class Layout(NamedTuple):
    """Where a sequence's `top_k` best choices lie."""

    place: float
    """The share of the other choices that come before the first of them."""
    stride: int = 1
    """From one to the next, if the sequence is long enough."""


LAYOUTS = (Layout(0.0), Layout(0.3), Layout(0.5), Layout(1.0), Layout(0.5, stride=16))


class ClusteredHaystack(Haystack):
    """Only the choices of its `layout` have needles, and sampled sparse queries select those."""

    layout = LAYOUTS[0]

    def __init__(self, ctx: CaseContext, config: CacheConfig, lengths: Lengths) -> None:
        super().__init__(ctx, config, [lengths])
        choices = config.choices()
        assert choices is not None
        self._top_k = choices.shape[-1]
        self._span = choices.span

    def _winners(self, num_cached: int) -> np.ndarray:
        num_choices = num_cached // (self._config.tokens_per_entry * self._span)
        stride = min(self.layout.stride, max(1, num_choices // self._top_k))
        count = min(self._top_k, num_choices)
        return int(self.layout.place * (num_choices - count * stride)) + stride * np.arange(count)

    def _winning_entries(self, row: Row) -> np.ndarray:
        return needles.selected_entries(self._winners(row.start), self._span, range(row.start))

    def _new_row(self, num_cached: int, num_new: int) -> Row:
        row = super()._new_row(num_cached, num_new)
        self._plant_needles(row, self._winning_entries(row))
        return row

    def _choose_probes(
        self, rows: Sequence[Row], positions: np.ndarray, ends: np.ndarray
    ) -> list[Probe]:
        foci = [self._foci_among(row, self._winning_entries(row)) for row in rows]
        probes = super()._choose_probes(rows, positions, ends)
        return [probe._replace(foci=foci[probe.sequence]) for probe in probes]

    def _selection(
        self, rows: Sequence[Row], ends: np.ndarray, probes: Sequence[Probe]
    ) -> np.ndarray | None:
        selection = super()._selection(rows, ends, probes)
        for probe in probes:
            winners = self._winners(rows[probe.sequence].start)
            if selection is not None and len(winners) == self._top_k:
                selection[probe.token] = winners
        return selection
