"""Decides when images are encoded, and which outputs the workers keep."""

from collections import OrderedDict
from dataclasses import dataclass

from manyrail.scheduling.sequence import Sequence
from manyrail.sdk.images import EncoderPlan, ImageSpan, ImageTile, overlapping


@dataclass(frozen=True)
class ImageLimits:
    """How an engine schedules images."""

    max_tile_tokens: int = 0
    """The largest tile that there is the memory and the time to encode."""
    cache_tokens: int = 0
    """The encoder outputs that are kept, which are at least any one tile's."""
    patches_per_step: int = 0
    """The tower's budget. A step may always encode one tile, however large."""
    needs_whole_spans: bool = False
    """Whether a tile's tokens attend to one another, so that no chunk may end among them."""


class EncoderCache:
    """The tower's outputs by digest, which are evicted least recently used first.

    A tile is encoded by the first step that computes one of its tokens, so one that lies within a
    prefix cache hit never is. Workers run their plans in order, so only the step being scheduled
    needs its outputs held. One that is evicted between two chunks is just encoded again.
    """

    def __init__(self, limits: ImageLimits) -> None:
        self._limits = limits
        self._sizes: OrderedDict[bytes, int] = OrderedDict()  # in tokens
        self._start_step()

    def could_fit(self, sequence: Sequence) -> bool:
        spans = sequence.request.image_spans
        return all(span.num_tokens <= self._limits.max_tile_tokens for span in spans)

    def can_start(self, sequence: Sequence, position: int, token_budget: int) -> bool:
        """Whether a sequence would get a first chunk, wherever from `position` on it resumes."""
        spans = overlapping(sequence.request.image_spans, position, len(sequence.token_ids))
        if self._limits.needs_whole_spans and any(s.num_tokens > token_budget for s in spans):
            return False
        return all(self._has_room(span, sequence) for span in spans)

    def min_chunk_size(self, sequence: Sequence) -> int:
        """The fewest tokens that a sequence's next chunk can have."""
        start = sequence.num_computed_tokens
        if self._limits.needs_whole_spans:
            for span in overlapping(sequence.request.image_spans, start, start + 1):
                return span.end - start
        return 1

    def max_unsplit_tokens(self, sequence: Sequence) -> int:
        """The largest that `min_chunk_size` will ever be."""
        spans = sequence.request.image_spans if self._limits.needs_whole_spans else ()
        return max((span.num_tokens for span in spans), default=1)

    def schedule(self, sequence: Sequence, num_tokens: int) -> int:
        """Has the tiles of a sequence's next tokens encoded. Returns how many can be computed."""
        if not sequence.request.image_spans:
            return num_tokens
        start = sequence.num_computed_tokens
        end = start + num_tokens
        for span in overlapping(sequence.request.image_spans, start, end):
            is_split = self._limits.needs_whole_spans and span.end > end
            if is_split or not self._has_room(span, sequence):
                return max(0, span.start - start)
            self._hold(span, sequence)
        return num_tokens

    def take_plan(self) -> EncoderPlan | None:
        """Ends the step. Returns None if it encodes nothing."""
        tiles = self._tiles
        self._start_step()
        if not tiles:
            return None
        return EncoderPlan([digest for digest in self._sizes if digest not in tiles], tiles)

    def reset(self) -> None:
        self._sizes.clear()

    def _start_step(self) -> None:
        self._held: dict[bytes, int] = {}
        self._tiles: dict[bytes, ImageTile] = {}
        self._num_patches = 0

    def _has_room(self, span: ImageSpan, sequence: Sequence) -> bool:
        if span.digest in self._sizes:
            return True
        num_patches = self._num_patches + sequence.request.image_tiles[span.digest].num_patches
        if self._tiles and num_patches > self._limits.patches_per_step:
            return False
        return sum(self._held.values()) + span.num_tokens <= self._limits.cache_tokens

    def _hold(self, span: ImageSpan, sequence: Sequence) -> None:
        self._held[span.digest] = span.num_tokens
        if span.digest in self._sizes:
            self._sizes.move_to_end(span.digest)
            return
        tile = sequence.request.image_tiles[span.digest]
        self._tiles[span.digest] = tile
        self._num_patches += tile.num_patches
        self._sizes[span.digest] = span.num_tokens
        # What this step holds is the most recently used, and fits.
        excess = sum(self._sizes.values()) - self._limits.cache_tokens
        while excess > 0:
            excess -= self._sizes.popitem(last=False)[1]
