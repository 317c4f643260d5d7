"""A KV cache group: the layers that have one attention window, and so share a block table."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from manyrail.scheduling.kv_cache.offload import HostCacheManager
from manyrail.sdk.block_pool import BlockPool, EvictionQueue, LruBlockPool
from manyrail.utils.numbers import ceil_div

PoolFactory = Callable[[int, Callable[[EvictionQueue], None] | None], BlockPool]
"""Takes the arguments of `BlockPool`."""

_SWAP_OUT_BATCH_TOKENS = 2048


def blocks_spanned(num_tokens: int, block_size: int) -> int:
    """The most blocks that so many consecutive tokens can touch, wherever they start."""
    return ceil_div(num_tokens - 1, block_size) + 1


def max_sequence_length(num_blocks: int, block_size: int, window: int | None) -> float:
    """The most tokens that can pass through a pool. One that holds a whole window has no limit."""
    if window is not None and num_blocks >= blocks_spanned(window, block_size):
        return math.inf
    return num_blocks * block_size


@dataclass(frozen=True, slots=True)
class CacheGroup:
    """One group's blocks, on the device and offloaded to the host."""

    pool: BlockPool
    block_size: int
    window: int | None = None
    """The sliding window. None for full attention."""
    host_cache: HostCacheManager | None = None

    def could_fit(self, num_tokens: int, min_chunk_size: int) -> bool:
        reach = None if self.window is None else self.window + min_chunk_size - 1
        return num_tokens <= max_sequence_length(self.pool.num_blocks, self.block_size, reach)

    def first_visible_block(self, position: int) -> int:
        """The index in a block table of the first block that a query at this position can see."""
        if self.window is None:
            return 0
        return max(0, position - self.window + 1) // self.block_size

    def max_blocks_held(self, chunk_size: int) -> int:
        """The most blocks that a sequence can hold while one chunk of it is computed."""
        if self.window is None:
            return self.pool.num_blocks
        num_visible = blocks_spanned(self.window + chunk_size - 1, self.block_size)
        return min(num_visible, self.pool.num_blocks)

    def find(self, hashes: list[bytes]) -> list[int]:
        """The blocks on the device that have these hashes. Misses are left out."""
        return [block for block in map(self.pool.find, hashes) if block is not None]

    def is_cached(self, block_hash: bytes) -> bool:
        """On the device or on the host."""
        if self.pool.find(block_hash) is not None:
            return True
        return self.host_cache is not None and self.host_cache.is_cached(block_hash)

    def acquire(self, hashes: list[bytes]) -> tuple[list[int], list[bytes]]:
        """Takes a reference to cached blocks. Returns them, and the hashes that were swapped in."""
        blocks = self.find(hashes)
        self.pool.acquire(blocks)
        if self.host_cache is None or len(blocks) == len(hashes):
            return blocks, []
        on_host = [block_hash for block_hash in hashes if self.pool.find(block_hash) is None]
        self.host_cache.swap_in(on_host, self.pool)
        return self.find(hashes), on_host

    def evict(self, hashes: list[bytes] | None = None) -> None:
        """Drops these hashes, or all, from the prefix cache."""
        self.pool.evict(None if hashes is None else self.find(hashes))
        if self.host_cache:
            self.host_cache.evict(hashes)


def empty_group(
    index: int,
    num_blocks: int,
    block_size: int,
    window: int | None,
    num_host_blocks: int,
    new_pool: PoolFactory = LruBlockPool,
) -> CacheGroup:
    batch_size = _SWAP_OUT_BATCH_TOKENS // block_size
    pool, host_cache = _empty_tiers(new_pool, index, num_blocks, num_host_blocks, batch_size)
    return CacheGroup(pool, block_size, window, host_cache)


def empty_state_group(
    index: int,
    num_blocks: int,
    block_size: int,
    num_host_blocks: int,
    new_pool: PoolFactory = LruBlockPool,
) -> CacheGroup:
    """The pool of recurrent states, each of which is a large enough copy by itself."""
    pool, host_cache = _empty_tiers(new_pool, index, num_blocks, num_host_blocks, swap_batch_size=1)
    return CacheGroup(pool, block_size, host_cache=host_cache)


def _empty_tiers(
    new_pool: PoolFactory, index: int, num_blocks: int, num_host_blocks: int, swap_batch_size: int
) -> tuple[BlockPool, HostCacheManager | None]:
    if not num_host_blocks:
        return new_pool(num_blocks, None), None
    host_cache = HostCacheManager(index, num_host_blocks, swap_batch_size)
    return new_pool(num_blocks, host_cache.swap_out), host_cache
