"""Checks a plugin's block pool, whose mistakes would otherwise be wrong answers or a hang."""

from collections import Counter
from collections.abc import Callable, Iterable

from manyrail.sdk.block_pool import BlockPool, EvictionQueue
from manyrail.sdk.errors import PlatformError


class CheckedBlockPool(BlockPool):
    """Passes each call on to a `pool_cls`, and holds the answer against its own records."""

    def __init__(
        self,
        pool_cls: type[BlockPool],
        num_blocks: int,
        before_eviction: Callable[[EvictionQueue], None] | None = None,
    ) -> None:
        super().__init__(num_blocks, before_eviction)
        self._name = pool_cls.__name__
        self._ref_counts: Counter[int] = Counter()  # of the held blocks alone
        self._hash_of_block: dict[int, bytes] = {}
        self._block_of_hash: dict[bytes, int] = {}
        try:
            self._pool = pool_cls(num_blocks, self._pass_on_queue if before_eviction else None)
        except Exception as error:
            raise self._error(f"cannot be made: {type(error).__name__}: {error}") from error

    @property
    def num_free(self) -> int:
        num_free = self.num_blocks - len(self._ref_counts)
        if self._pool.num_free != num_free:
            raise self._error(f"counts {self._pool.num_free} free blocks, where {num_free} are")
        return num_free

    @property
    def num_empty(self) -> int:
        num_empty = self._pool.num_empty
        if not 0 <= num_empty <= self.num_free:
            raise self._error(f"counts {num_empty} empty blocks, of {self.num_free} free ones")
        return num_empty

    def is_free(self, block: int) -> bool:
        is_free = block not in self._ref_counts
        if self._pool.is_free(block) != is_free:
            raise self._error(f"is wrong about whether block {block} is free")
        return is_free

    def allocate(self, count: int) -> list[int]:
        blocks = list(self._pool.allocate(count))
        if len(blocks) != count:
            raise self._error(f"allocated {len(blocks)} blocks, when asked for {count}")
        for block in blocks:
            if not isinstance(block, int) or not 0 <= block < self.num_blocks:
                raise self._error(f"allocated {block!r}, which is not one of its block ids")
            if block in self._ref_counts:
                raise self._error(f"allocated block {block}, which is in use")
            self._ref_counts[block] = 1
            self._forget(block)
        return blocks

    def acquire(self, blocks: Iterable[int]) -> None:
        blocks = list(blocks)
        self._ref_counts.update(blocks)
        self._pool.acquire(blocks)

    def release(self, blocks: Iterable[int]) -> None:
        blocks = list(blocks)
        for block in blocks:
            self._ref_counts[block] -= 1
            if not self._ref_counts[block]:
                del self._ref_counts[block]
        self._pool.release(blocks)

    def cache(self, block: int, block_hash: bytes) -> None:
        if block_hash not in self._block_of_hash:
            self._block_of_hash[block_hash] = block
            self._hash_of_block[block] = block_hash
        self._pool.cache(block, block_hash)

    def find(self, block_hash: bytes) -> int | None:
        block = self._pool.find(block_hash)
        if block is not None:
            self._check_content(block, block_hash)
        elif block_hash in self._block_of_hash:  # a hit is looked up again as its table is built
            lost = self._block_of_hash[block_hash]
            raise self._error(f"no longer finds block {lost}, which was neither reused nor evicted")
        return block

    def evict(self, blocks: Iterable[int] | None = None) -> None:
        blocks = None if blocks is None else list(blocks)
        for block in list(self._hash_of_block) if blocks is None else blocks:
            self._forget(block)
        self._pool.evict(blocks)

    def eviction_queue(self) -> EvictionQueue:
        return self._checked(self._pool.eviction_queue())

    def touch(self, blocks: list[int]) -> None:
        self._pool.touch(blocks)

    def demote(self, blocks: Iterable[int]) -> None:
        self._pool.demote(blocks)

    def _forget(self, block: int) -> None:
        if block in self._hash_of_block:
            del self._block_of_hash[self._hash_of_block.pop(block)]

    def _pass_on_queue(self, queue: EvictionQueue) -> None:
        assert self.before_eviction
        self.before_eviction(self._checked(queue))

    def _checked(self, queue: EvictionQueue) -> EvictionQueue:
        for block, block_hash in queue:
            if block in self._ref_counts:
                raise self._error(f"would evict block {block}, which is in use")
            self._check_content(block, block_hash)
            yield block, block_hash

    def _check_content(self, block: int, block_hash: bytes) -> None:
        if self._hash_of_block.get(block) != block_hash:
            raise self._error(f"has block {block} under a hash whose content it does not hold")

    def _error(self, problem: str) -> PlatformError:
        return PlatformError(f"the block pool {self._name} {problem}")
