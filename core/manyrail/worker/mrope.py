"""M-RoPE's positions, which an image advances by only the longer side of its grid."""

from collections.abc import Sequence

from manyrail.sdk.images import ImageSpan
from manyrail.utils.numbers import ceil_div


def mrope_positions(spans: Sequence[ImageSpan], start: int, end: int) -> list[int]:
    """The positions in time of a range of tokens. All of a tile's have that of its first.

    A token's other two axes are this plus its row and its column: see `RotaryEmbedding`.
    """
    positions: list[int] = []
    index = start
    lag = 0  # of positions behind indices
    for span in spans:
        if span.start >= end:
            break
        positions += range(index - lag, span.start - lag)
        positions += [span.start - lag] * (min(span.end, end) - max(index, span.start))
        index = max(index, span.end)
        num_rows = ceil_div(span.num_tokens, span.num_columns)
        lag += span.num_tokens - max(num_rows, span.num_columns)
    positions += range(index - lag, end - lag)
    return positions
