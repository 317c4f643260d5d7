"""Which KV cache blocks are handed out, and which cached ones are evicted first."""

from abc import ABC, abstractmethod
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator

EvictionQueue = Iterator[tuple[int, bytes]]
"""Free cached blocks and their hashes, starting with the one that would be evicted next."""


class BlockPool(ABC):
    """Hands out one cache group's block ids, and finds blocks by the hash of their content.

    A block is *held* while it has references, and *free* otherwise. It is *cached* from `cache`
    until it is evicted, whether held or free. A free block that is not cached is *empty*. A block
    leaves the prefix cache only when `allocate` returns it, and in `evict`: never early, as by age.
    The pool never sees the contents.

    An engine makes one for each cache group, and one for recurrent states. It checks a plugin's
    answers, and stops with a `PlatformError` at the first wrong one.
    """

    num_blocks: int
    """The block ids run from 0 up to this, which may be millions. All start empty."""
    before_eviction: Callable[[EvictionQueue], None] | None
    """If set, `allocate` calls it with `eviction_queue()` just before it evicts each block.

    The engine then copies that block, and perhaps the next few, to the host cache.
    """

    def __init__(
        self, num_blocks: int, before_eviction: Callable[[EvictionQueue], None] | None = None
    ) -> None:
        """Keeps both arguments, as the attributes of those names."""
        self.num_blocks = num_blocks
        self.before_eviction = before_eviction

    @property
    @abstractmethod
    def num_free(self) -> int:
        """How many blocks are free, whether or not they are cached."""

    @property
    @abstractmethod
    def num_empty(self) -> int:
        """How many blocks can be allocated without an eviction."""

    @abstractmethod
    def is_free(self, block: int) -> bool:
        """Whether a block has no reference."""

    @abstractmethod
    def allocate(self, count: int) -> list[int]:
        """Returns `count` free blocks, each now with one reference and not cached.

        It evicts cached ones if need be. `count` is at most `num_free`.
        """

    @abstractmethod
    def acquire(self, blocks: Iterable[int]) -> None:
        """Adds a reference to each of these cached blocks, which are a prefix cache hit."""

    @abstractmethod
    def release(self, blocks: Iterable[int]) -> None:
        """Drops a reference to each block. Cached ones stay so. `blocks` may be an iterator.

        A sequence's last blocks come first, and are best evicted first: a hit needs the others.
        """

    @abstractmethod
    def cache(self, block: int, block_hash: bytes) -> None:
        """Enters a held block in the prefix cache, unless another already has that hash."""

    @abstractmethod
    def find(self, block_hash: bytes) -> int | None:
        """The cached block with this hash, or None. A waiting request may ask in every step."""

    @abstractmethod
    def evict(self, blocks: Iterable[int] | None = None) -> None:
        """Drops these blocks, or all, from the prefix cache. Held ones keep their references."""

    @abstractmethod
    def eviction_queue(self) -> EvictionQueue:
        """Every free cached block, with its hash. The pool does not change while it is read."""

    def touch(self, blocks: list[int]) -> None:  # noqa: B027 - optional
        """A hint that these cached blocks will be needed, so that they are best evicted last."""

    def demote(self, blocks: Iterable[int]) -> None:  # noqa: B027 - optional
        """A hint that these blocks, if free and cached, are best evicted first."""


class LruBlockPool(BlockPool):
    """The default block pool, which evicts the block that was freed or touched longest ago.

    It reuses empty blocks first, then takes untouched ones, and evicts only when it must. That
    order lets a platform commit memory as it is used. A subclass can change the order of eviction
    with `touch` and `demote`.
    """

    def __init__(
        self, num_blocks: int, before_eviction: Callable[[EvictionQueue], None] | None = None
    ) -> None:
        super().__init__(num_blocks, before_eviction)
        self._ref_counts: list[int] = []  # the ids beyond it are untouched
        self._empty: list[int] = []
        self._evictable: OrderedDict[int, None] = OrderedDict()  # oldest first
        self._block_of_hash: dict[bytes, int] = {}
        self._hash_of_block: dict[int, bytes] = {}

    @property
    def num_free(self) -> int:
        return self.num_empty + len(self._evictable)

    @property
    def num_empty(self) -> int:
        num_untouched = self.num_blocks - len(self._ref_counts)
        return num_untouched + len(self._empty)

    def is_free(self, block: int) -> bool:
        return block >= len(self._ref_counts) or self._ref_counts[block] == 0

    def allocate(self, count: int) -> list[int]:
        if count > self.num_free:
            raise RuntimeError(f"{count} blocks were asked for, but {self.num_free} are free")
        return [self._allocate_one() for _ in range(count)]

    def acquire(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            self._ref_counts[block] += 1
            self._evictable.pop(block, None)

    def release(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            self._ref_counts[block] -= 1
            if self._ref_counts[block] > 0:
                continue
            if block in self._hash_of_block:
                self._evictable[block] = None
            else:
                self._empty.append(block)

    def cache(self, block: int, block_hash: bytes) -> None:
        if block_hash not in self._block_of_hash:
            self._block_of_hash[block_hash] = block
            self._hash_of_block[block] = block_hash

    def find(self, block_hash: bytes) -> int | None:
        return self._block_of_hash.get(block_hash)

    def evict(self, blocks: Iterable[int] | None = None) -> None:
        if blocks is None:
            blocks = list(self._hash_of_block)
        for block in blocks:
            if block in self._hash_of_block:
                del self._block_of_hash[self._hash_of_block.pop(block)]
            if block in self._evictable:
                del self._evictable[block]
                self._empty.append(block)

    def touch(self, blocks: list[int]) -> None:
        for block in blocks:
            if block in self._evictable:
                self._evictable.move_to_end(block)

    def demote(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            if block in self._evictable:
                self._evictable.move_to_end(block, last=False)

    def eviction_queue(self) -> EvictionQueue:
        return ((block, self._hash_of_block[block]) for block in self._evictable)

    def _allocate_one(self) -> int:
        if not self._empty:
            if len(self._ref_counts) < self.num_blocks:
                self._empty.append(len(self._ref_counts))
                self._ref_counts.append(0)
            else:
                if self.before_eviction:
                    self.before_eviction(self.eviction_queue())
                oldest = next(iter(self._evictable))
                self.evict([oldest])
        block = self._empty.pop()
        self._ref_counts[block] = 1
        return block
