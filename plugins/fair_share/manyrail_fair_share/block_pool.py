"""A block pool that keeps the prefixes which are hit most often."""

from collections import Counter
from collections.abc import Callable, Iterable

from manyrail import sdk

_MAX_CHANCES = 3  # so that a prefix which is no longer used does not stay for long


class FrequencyBlockPool(sdk.LruBlockPool):
    """Each hit earns a block another trip through the eviction queue, as in generalized CLOCK.

    So a run of prompts that are seen once does not flush a system prompt, as it does under LRU.
    """

    def __init__(
        self, num_blocks: int, before_eviction: Callable[[sdk.EvictionQueue], None] | None = None
    ) -> None:
        super().__init__(num_blocks, before_eviction)
        self._chances: Counter[int] = Counter()

    def acquire(self, blocks: Iterable[int]) -> None:
        blocks = list(blocks)
        super().acquire(blocks)
        for block in blocks:
            self._chances[block] = min(self._chances[block] + 1, _MAX_CHANCES)

    def allocate(self, count: int) -> list[int]:
        blocks = []
        for _ in range(count):
            if not self.num_empty:
                self._spare_blocks_with_chances()
            (block,) = super().allocate(1)
            self._chances.pop(block, None)
            blocks.append(block)
        return blocks

    def _spare_blocks_with_chances(self) -> None:
        """Sends blocks to the back of the queue, until the first has no chance left."""
        while True:
            block, _ = next(self.eviction_queue())
            if not self._chances[block]:
                return
            self._chances[block] -= 1
            self.touch([block])
