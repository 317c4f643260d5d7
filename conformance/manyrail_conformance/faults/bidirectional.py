"""Bugs in `attend_bidirectional`."""

from dataclasses import replace

from torch import Tensor

from manyrail import sdk
from manyrail.reference.attention import Attention
from manyrail.reference.paged_cache import QueryTile
from manyrail_conformance.faults.fault import Fault, make_caught_by

FAULTS: list[Fault] = []
caught_by = make_caught_by(FAULTS)

_CASES = "attention/bidirectional"


class _EditsKeyEnds(Attention):
    def attend_bidirectional(self, layer: int, query: Tensor, key_ends: sdk.KeyEnds) -> Tensor:
        edited = key_ends.device.clone()
        for tile in self._tiles:
            edited[tile.tokens] = self.edit_key_ends(edited[tile.tokens], tile.query_positions)
        return super().attend_bidirectional(layer, query, sdk.KeyEnds(edited.numpy(), edited))

    def edit_key_ends(self, key_ends: Tensor, positions: Tensor) -> Tensor:
        raise NotImplementedError


@caught_by(f"{_CASES}/mixed/tiny/bfloat16")
class StaysCausal(_EditsKeyEnds):
    """Bidirectional spans are declared, but the mask stays causal."""

    def edit_key_ends(self, key_ends: Tensor, positions: Tensor) -> Tensor:
        return positions + 1


@caught_by(f"{_CASES}/spans/256/bfloat16")
class MissesLastKey(_EditsKeyEnds):
    """Only a span's last query sees its last key."""

    def edit_key_ends(self, key_ends: Tensor, positions: Tensor) -> Tensor:
        return (key_ends - 1).maximum(positions + 1)


@caught_by(f"{_CASES}/spans/256/bfloat16")
class StopsAtOwnTile(_EditsKeyEnds):
    """Tiles of keys after a query's own are skipped, as a causal mask would allow."""

    def edit_key_ends(self, key_ends: Tensor, positions: Tensor) -> Tensor:
        return key_ends.minimum(positions // 256 * 256 + 256)


@caught_by(f"{_CASES}/spans/short/bfloat16")
class OneKeyEndATile(_EditsKeyEnds):
    """The queries of a tile's spans all see as far as its last query."""

    def edit_key_ends(self, key_ends: Tensor, positions: Tensor) -> Tensor:
        return key_ends.where(key_ends == positions + 1, key_ends[-1])


@caught_by(f"{_CASES}/window/20/bfloat16")
class WindowOnBothSides(_EditsKeyEnds):
    """The sliding window also hides later keys."""

    def edit_key_ends(self, key_ends: Tensor, positions: Tensor) -> Tensor:
        return key_ends.minimum(positions + (self.spec.sliding_window or 2**20))


@caught_by(f"{_CASES}/window/100/bfloat16")
class WindowFromKeyEnd(Attention):
    """The sliding window is counted back from the last key that a query sees."""

    def _attend_tile(self, layer: int, query: Tensor, tile: QueryTile, is_masked: Tensor) -> Tensor:
        last_visible = tile.key_positions.masked_fill(is_masked, 0).amax(1, keepdim=True)
        is_old = last_visible - tile.key_positions >= (self.spec.sliding_window or 2**20)
        return super()._attend_tile(layer, query, tile, is_masked | is_old)


@caught_by(f"{_CASES}/soft_cap/bfloat16")
class SpansAreNotCapped(Attention):
    """A step with bidirectional spans has no soft cap."""

    def attend_bidirectional(self, layer: int, query: Tensor, key_ends: sdk.KeyEnds) -> Tensor:
        self.spec = replace(self.spec, soft_cap=None)
        return super().attend_bidirectional(layer, query, key_ends)


@caught_by(f"{_CASES}/causal_queries/full/float32")
class AnotherPathForSpans(Attention):
    """Declared invariant, but a decode beside a bidirectional span has other last bits."""

    invariant = True

    def attend_bidirectional(self, layer: int, query: Tensor, key_ends: sdk.KeyEnds) -> Tensor:
        return super().attend_bidirectional(layer, query, key_ends) * (1 + 2**-23)
