"""KV cache offloading: which blocks are in host memory. The workers hold their contents."""

from itertools import chain, islice

from manyrail.sdk.block_pool import BlockPool, EvictionQueue, LruBlockPool
from manyrail.sdk.step import BlockSwap


class HostCacheManager:
    """An LRU cache of the blocks that one group has evicted from the device.

    It runs ahead of the workers: what it records is true once they have made its swaps, in order.
    Only blocks that no request holds are read or overwritten, so steps in flight do not matter.
    """

    def __init__(self, group: int, num_slots: int, max_batch_size: int) -> None:
        self._group = group
        self._slots = LruBlockPool(num_slots)
        # A block that is swapped out early is in both places, so a small cache takes few at once.
        self._batch_size = max(1, min(max_batch_size, num_slots // 4))
        self._swaps: list[BlockSwap] = []

    def is_cached(self, block_hash: bytes) -> bool:
        return self._slots.find(block_hash) is not None

    def swap_out(self, queue: EvictionQueue) -> None:
        """Saves the block that is about to be evicted, and with it the next in line.

        A copy to the host waits for the device. In batches, few steps have one.
        """
        block, block_hash = next(queue)
        if self._touch(block_hash):
            return
        queue = chain([(block, block_hash)], queue)
        for block, block_hash in islice(queue, min(self._batch_size, self._slots.num_free)):
            if self._touch(block_hash):
                continue
            (slot,) = self._slots.allocate(1)
            self._slots.cache(slot, block_hash)
            self._slots.release([slot])
            self._swaps.append(BlockSwap(self._group, block, slot, to_host=True))

    def swap_in(self, hashes: list[bytes], pool: BlockPool) -> None:
        """Restores blocks into new ones of the device's pool, which the caller then holds."""
        slots = self._find(hashes)
        self._slots.acquire(slots)  # or the blocks that make way for them could take their slots
        blocks = pool.allocate(len(slots))
        for block_hash, slot, block in zip(hashes, slots, blocks, strict=True):
            pool.cache(block, block_hash)
            self._swaps.append(BlockSwap(self._group, block, slot, to_host=False))
        self._slots.evict(slots)
        self._slots.release(slots)

    def evict(self, hashes: list[bytes] | None = None) -> None:
        """Drops these blocks, or all."""
        self._slots.evict(None if hashes is None else self._find(hashes))

    def take_swaps(self) -> list[BlockSwap]:
        swaps = self._swaps
        self._swaps = []
        return swaps

    def _touch(self, block_hash: bytes) -> bool:
        """Makes a block the most recently used. Returns whether it is here."""
        slots = self._find([block_hash])
        self._slots.touch(slots)
        return bool(slots)

    def _find(self, hashes: list[bytes]) -> list[int]:
        return [slot for slot in map(self._slots.find, hashes) if slot is not None]
