"""Puts a note in place of what a tool has returned and the model cannot take.

An agent sends every result again with each request, so one refusal would end its session.
"""

import math

OMITTED_FILE = "[A file is left out, as the model cannot read it.]"
OMITTED_IMAGE = "[An image is left out, as the model cannot view it.]"


class ToolImageFilter:
    """Leaves out the first `num_omitted` images in a conversation's tool results."""

    def __init__(self, num_omitted: int = 0) -> None:
        self._num_omitted = num_omitted
        self._num_seen = 0

    def omits_next(self) -> bool:
        self._num_seen += 1
        return self._num_seen <= self._num_omitted

    def fitted(self, num_images: int, max_images: int) -> "ToolImageFilter":
        """Returns the filter for a second pass, after one that kept `num_images`, users' included.

        Images go half of the room at a time, so that most requests still hit the prefix cache.
        """
        room = max_images - (num_images - self._num_seen)
        step = max(room // 2, 1)
        return ToolImageFilter(math.ceil((num_images - max_images) / step) * step)
