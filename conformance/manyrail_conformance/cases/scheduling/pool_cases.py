"""The cases that call a block pool directly, in orders that traffic seldom reaches."""

import random
from collections import Counter
from collections.abc import Iterator

from manyrail import sdk
from manyrail.scheduling.kv_cache.checked_pool import CheckedBlockPool
from manyrail_conformance.cases.scheduling.checks import scheduling_case
from manyrail_conformance.harness.assertions import expect
from manyrail_conformance.harness.case import Case
from manyrail_conformance.harness.context import CaseContext

_NUM_CALLS = 1500
_NUM_LARGE_POOL_BLOCKS = 2**16 + 100


def cases(_capabilities: sdk.Capabilities) -> Iterator[Case]:
    yield scheduling_case("block_pool/random_calls", _random_calls)
    yield scheduling_case("block_pool/high_blocks", _high_blocks, quick=False)


def _pool_cls(ctx: CaseContext) -> type[sdk.BlockPool]:
    return ctx.under_test.scheduling.block_pool or sdk.LruBlockPool


class _RandomCaller:
    """Calls a pool, and keeps what it must have cached. `CheckedBlockPool` checks the rest."""

    def __init__(self, pool_cls: type[sdk.BlockPool], rng: random.Random) -> None:
        self._rng = rng
        self._pool = CheckedBlockPool(pool_cls, 12, before_eviction=self._announce)
        self._ref_counts: Counter[int] = Counter()
        self._hashes: dict[int, bytes] = {}
        self._announced: list[int] = []

    def call(self) -> None:
        rng = self._rng
        calls = [self._allocate, self._cache, self._acquire, self._release, self._evict, self._hint]
        rng.choices(calls, weights=[3, 6, 2, 5, 0.5, 1])[0]()

    def check(self) -> None:
        pool = self._pool
        for number in range(20):
            pool.find(b"%d" % number)
        free = [block for block in range(pool.num_blocks) if pool.is_free(block)]
        evictable = [block for block in free if block in self._hashes]
        queued = sorted(block for block, _ in pool.eviction_queue())
        expect(queued == evictable, f"the eviction queue has {queued}, not {evictable}")
        num_empty = len(free) - len(evictable)
        expect(pool.num_empty == num_empty, f"num_empty is {pool.num_empty}, not {num_empty}")

    def _some(self, blocks: list[int]) -> list[int]:
        return self._rng.sample(blocks, min(len(blocks), self._rng.randint(1, 3)))

    def _announce(self, queue: sdk.EvictionQueue) -> None:
        self._announced.append(next(queue)[0])

    def _allocate(self) -> None:
        self._announced.clear()
        blocks = self._pool.allocate(min(self._pool.num_free, self._rng.randint(0, 3)))
        self._ref_counts.update(blocks)
        for block in blocks:
            if self._hashes.pop(block, None):
                expect(block in self._announced, f"before_eviction did not name block {block}")

    def _cache(self) -> None:
        block_hash = b"%d" % self._rng.randrange(20)
        for block in self._some([held for held in self._ref_counts if held not in self._hashes]):
            self._pool.cache(block, block_hash)
            if block_hash not in self._hashes.values():
                self._hashes[block] = block_hash

    def _acquire(self) -> None:
        blocks = self._some(list(self._hashes))
        self._pool.acquire(blocks)
        self._ref_counts.update(blocks)

    def _release(self) -> None:
        blocks = self._some(list(self._ref_counts))
        self._pool.release(blocks)
        self._ref_counts -= Counter(blocks)

    def _evict(self) -> None:
        blocks = self._some(list(self._hashes)) if self._rng.random() < 0.8 else None
        self._pool.evict(blocks)
        for block in list(self._hashes) if blocks is None else blocks:
            del self._hashes[block]

    def _hint(self) -> None:
        self._pool.touch(self._some(list(self._hashes)))
        self._pool.demote(self._some(list(range(self._pool.num_blocks))))


def _random_calls(ctx: CaseContext) -> None:
    """After any calls, the pool's counts, hashes and eviction queue are those of the contract."""
    caller = _RandomCaller(_pool_cls(ctx), random.Random(int(ctx.rng.integers(2**32))))
    for _ in range(_NUM_CALLS):
        caller.call()
        caller.check()


def _high_blocks(ctx: CaseContext) -> None:
    """Over 65,536 blocks are each handed out once, and found by their whole hash."""
    pool = CheckedBlockPool(_pool_cls(ctx), _NUM_LARGE_POOL_BLOCKS)
    blocks = pool.allocate(pool.num_blocks)
    # They differ in one byte alone, at each place in turn.
    hashes = [(1 << 8 * index).to_bytes(32, "little") for index in range(32)]
    for block, block_hash in zip(reversed(blocks), hashes, strict=False):
        pool.cache(block, block_hash)
    pool.release(blocks)
    found = [pool.find(block_hash) for block_hash in hashes]
    expect(found == blocks[::-1][: len(hashes)], "released blocks are no longer found")
    expect(pool.num_free == pool.num_blocks, "not every block came back")
