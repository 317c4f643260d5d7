"""A cache group as the scheduler sees it: a pool of blocks, and how far back its layers look."""

import math
from dataclasses import dataclass

from manyrail.sdk.scheduling import BlockPool


def blocks_spanned(num_tokens: int, block_size: int) -> int:
    """The most blocks that so many consecutive tokens can touch, wherever they start."""
    return -(-(num_tokens - 1) // block_size) + 1


def longest_sequence(num_blocks: int, block_size: int, window: int | None) -> float:
    """The most tokens that can pass through a pool. One that holds a window has no limit."""
    if window is not None and num_blocks >= blocks_spanned(window, block_size):
        return math.inf
    return num_blocks * block_size


@dataclass(frozen=True, slots=True)
class CacheGroup:
    pool: BlockPool
    block_size: int
    window: int | None = None

    @property
    def capacity(self) -> float:
        return longest_sequence(self.pool.num_blocks, self.block_size, self.window)

    def first_visible(self, position: int) -> int:
        """The index of the first block that a query at this position, or a later one, can see."""
        return 0 if self.window is None else max(0, position - self.window + 1) // self.block_size

    def most_held(self, chunk_size: int) -> int:
        """The most blocks that a sequence can hold while one chunk of it is computed."""
        if self.window is None:
            return self.pool.num_blocks
        seen = blocks_spanned(self.window + chunk_size - 1, self.block_size)
        return min(seen, self.pool.num_blocks)

    def find(self, hashes: list[bytes]) -> list[int]:
        return [block for content in hashes if (block := self.pool.find(content)) is not None]
