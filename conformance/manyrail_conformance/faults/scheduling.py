"""Schedulers and block pools that break a promise."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

from manyrail import sdk
from manyrail_conformance.faults.fault import Fault, make_caught_by

FAULTS: list[Fault] = []
caught_by = make_caught_by(FAULTS)


class _Ordered(sdk.Scheduler):
    """A correct scheduler, which admits in the order of `waiting`."""

    features = frozenset({"lora"})

    def schedule(self) -> None:
        for sequence in self.manager.running():
            self.make_room(sequence)
            self.manager.extend(sequence)
        for sequence in self.waiting():
            if not self.manager.admit(sequence):
                return

    def make_room(self, sequence: sdk.Sequence) -> None:
        while self.manager.lacks_blocks(sequence):
            self.manager.preempt(self.manager.running()[-1])

    def waiting(self) -> list[sdk.Sequence]:
        return self.manager.waiting()


@caught_by("scheduling/no_starvation/long_prompt")
class ShortestFirst(_Ordered):
    """The scheduler always admits the shortest prompt."""

    def waiting(self) -> list[sdk.Sequence]:
        return sorted(super().waiting(), key=lambda sequence: sequence.num_tokens)


@caught_by("scheduling/no_starvation/other_tenant")
class CachedFirst(_Ordered):
    """The scheduler always admits the longest prefix cache hit."""

    def waiting(self) -> list[sdk.Sequence]:
        return sorted(super().waiting(), key=lambda each: -self.manager.num_cached_tokens(each))


@caught_by("scheduling/no_starvation/other_adapter")
class SkipsAhead(_Ordered):
    """The scheduler admits past a request that lacks a LoRA slot, so that none comes free."""

    def waiting(self) -> list[sdk.Sequence]:
        loaded = {sequence.request.adapter for sequence in self.manager.running()}
        return sorted(super().waiting(), key=lambda each: each.request.adapter not in loaded)


@caught_by("scheduling/no_double_use/plain")
class NeverPreempts(_Ordered):
    """The scheduler never preempts, and stalls on a full cache."""

    def make_room(self, sequence: sdk.Sequence) -> None:
        pass


@caught_by("scheduling/no_leak/plain")
class RemembersSequences(sdk.Scheduler):
    """The scheduler keeps every sequence that it has seen."""

    def __init__(self, manager: sdk.SequenceManager) -> None:
        super().__init__(manager)
        self._seen: list[sdk.Sequence] = []

    def add(self, sequence: sdk.Sequence) -> None:
        self._seen.append(sequence)


@caught_by("scheduling/no_leak/records")
class RemembersTenants(sdk.Scheduler):
    """The scheduler keeps a count for every tenant that it has seen."""

    def __init__(self, manager: sdk.SequenceManager) -> None:
        super().__init__(manager)
        self._num_requests: Counter[str | None] = Counter()

    def add(self, sequence: sdk.Sequence) -> None:
        self._num_requests[sequence.request.cache_salt] += 1


@caught_by("scheduling/budgets/plain")
class RaisesTheBudget(_Ordered):
    """The scheduler reaches into the manager, for one token more in each step."""

    def schedule(self) -> None:
        manager: Any = self.manager
        manager._open_batch.token_budget += 1
        super().schedule()


@caught_by("scheduling/same_tokens/plain")
class EditsThePrompt(sdk.Scheduler):
    """The scheduler takes the first token off a long prompt."""

    def add(self, sequence: Any) -> None:
        if sequence.num_tokens > 12 and sequence.request.sampling.num_prompt_logprobs is None:
            del sequence.request.prompt_token_ids[0]
            del sequence.token_ids[0]


@caught_by("scheduling/no_leak/plain")
class LosesABlock(sdk.LruBlockPool):
    """The pool loses a block that is released uncached."""

    _has_lost = False

    def release(self, blocks: Iterable[int]) -> None:
        super().release(blocks)
        if self._empty and not self._has_lost:
            self._has_lost = True
            self._empty.pop()


@caught_by("scheduling/no_double_use/plain")
class EvictsInUse(sdk.LruBlockPool):
    """The pool leaves a prefix cache hit in its eviction queue."""

    def acquire(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            self._ref_counts[block] += 1


@caught_by("scheduling/no_double_use/plain")
class StaleHashes(sdk.LruBlockPool):
    """The pool still finds a block by the hash that it had before it was reused."""

    def _allocate_one(self) -> int:
        blocks_by_hash = dict(self._block_of_hash)
        block = super()._allocate_one()
        self._block_of_hash = blocks_by_hash
        return block


@caught_by("scheduling/block_pool/random_calls")
class ExpiresInFind(sdk.LruBlockPool):
    """The pool lets a free block expire as it is looked up, which may be halfway through a hit."""

    _num_lookups = 0

    def find(self, block_hash: bytes) -> int | None:
        block = super().find(block_hash)
        self._num_lookups += 1
        if block is None or not self.is_free(block) or self._num_lookups % 7:
            return block
        self.evict([block])
        return None


@caught_by("scheduling/block_pool/random_calls")
class EvictsUnannounced(sdk.LruBlockPool):
    """The pool evicts without a word to the host cache."""

    def allocate(self, count: int) -> list[int]:
        self.before_eviction = None
        return super().allocate(count)


@caught_by("scheduling/block_pool/random_calls")
class ResetSparesHeldBlocks(sdk.LruBlockPool):
    """The pool's reset leaves the blocks that are in use cached."""

    def evict(self, blocks: Iterable[int] | None = None) -> None:
        super().evict(list(self._evictable) if blocks is None else blocks)


@caught_by("scheduling/block_pool/high_blocks")
class ShortIds(sdk.LruBlockPool):
    """The pool's block ids have 16 bits."""

    def allocate(self, count: int) -> list[int]:
        return [block % 2**16 for block in super().allocate(count)]


@caught_by("scheduling/block_pool/high_blocks")
class ShortHashes(sdk.LruBlockPool):
    """The pool compares only a hash's first 8 bytes."""

    def cache(self, block: int, block_hash: bytes) -> None:
        super().cache(block, block_hash[:8])

    def find(self, block_hash: bytes) -> int | None:
        return super().find(block_hash[:8])
