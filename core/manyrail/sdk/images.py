"""Images as they pass from the frontend to the workers: plain data, ready to be sent."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, field


@dataclass(frozen=True, slots=True)
class TileTensor:
    """A tensor's values, in row-major order."""

    dtype: str
    """NumPy's name for it."""
    shape: tuple[int, ...]
    data: bytes = field(repr=False)


@dataclass(frozen=True, slots=True, kw_only=True)
class ImageTile:
    """What a vision tower encodes at once: a resized image, or one crop of it."""

    height: int
    width: int
    pixels: bytes = field(repr=False)
    """`[height, width, 3]`, in RGB."""
    tensors: dict[str, TileTensor] = field(default_factory=dict)
    """By name, and in place of `pixels`, from a processor that makes the tower's inputs itself."""
    num_patches: int
    """The length of the tower's sequence."""
    num_tokens: int
    """In the prompt, from its first image token to its last, with any separators between them."""
    num_columns: int
    """Its tokens form a grid of this width."""

    @property
    def num_bytes(self) -> int:
        return len(self.pixels) + sum(len(tensor.data) for tensor in self.tensors.values())


@dataclass(frozen=True, slots=True)
class ImageSpan:
    """A tile's place in a prompt."""

    digest: bytes
    """A hash of the tile's content and of the request's cache salt."""
    start: int
    end: int
    num_columns: int

    @property
    def num_tokens(self) -> int:
        return self.end - self.start


@dataclass(frozen=True, slots=True)
class EncoderPlan:
    """What a step changes in the cache of encoder outputs, before its forward pass."""

    kept: list[bytes]
    """The digests of the outputs that stay. All others are dropped."""
    tiles: dict[bytes, ImageTile]
    """To be encoded, by digest."""


def overlapping(spans: Sequence[ImageSpan], start: int, end: int) -> Sequence[ImageSpan]:
    """Those of a prompt's spans that have a token from `start` up to `end`."""
    first = bisect_right(spans, start, key=lambda span: span.end)
    return spans[first : bisect_left(spans, end, key=lambda span: span.start)]
