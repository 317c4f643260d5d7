"""The sequences that are not running."""

import heapq
from collections.abc import Iterable
from operator import attrgetter

from manyrail.scheduling.sequence import Sequence


class RequestQueue:
    """A priority queue of waiting sequences, which computes a shared prefix only once.

    A running sequence *claims* the hashes of the blocks that it is about to fill. Another that
    needs those blocks leaves the queue until they are cached or the claim is given up, and then
    returns to its old place. A paused sequence leaves the queue in the same way.
    """

    def __init__(self) -> None:
        self._heap: list[Sequence] = []  # aborted entries are dropped when they reach the top
        self._queued: set[Sequence] = set()
        self._paused: set[Sequence] = set()
        self._claims: dict[bytes, Sequence] = {}
        self._waiters: dict[bytes, set[Sequence]] = {}
        self._awaited_hash: dict[Sequence, bytes] = {}

    def __contains__(self, sequence: Sequence) -> bool:
        """Whether it is among `in_order`."""
        return sequence in self._queued and sequence.paused_time is None

    @property
    def num_waiting_for_prefix(self) -> int:
        return len(self._awaited_hash)

    def push(self, sequence: Sequence) -> None:
        heapq.heappush(self._heap, sequence)
        self._queued.add(sequence)

    def peek(self) -> Sequence | None:
        """The first sequence that could run."""
        while self._heap:
            sequence = self._heap[0]
            if sequence.finished:
                heapq.heappop(self._heap)
            elif sequence.paused_time is not None:
                self.take(sequence)
                self._paused.add(sequence)
            else:
                return sequence
        return None

    def in_order(self) -> list[Sequence]:
        """Every sequence that could run."""
        # The heap is close to sorted, which the set is not.
        ready = [each for each in self._heap if not each.finished and each.paused_time is None]
        return sorted(ready, key=attrgetter("sort_key"))

    def take(self, sequence: Sequence) -> None:
        """Removes a queued sequence. That is quick for the one that `peek` returned."""
        self._queued.remove(sequence)
        if self._heap[0] is sequence:
            heapq.heappop(self._heap)
        else:
            self._heap.remove(sequence)
            self._heap.sort(key=attrgetter("sort_key"))  # a sorted list is a heap
        self._drop_aborted()

    def resume(self, sequence: Sequence) -> None:
        if sequence in self._paused:
            self._paused.remove(sequence)
            self.push(sequence)

    def remove(self, aborted: Sequence) -> None:
        self._queued.discard(aborted)
        self._paused.discard(aborted)
        if aborted in self._awaited_hash:
            block_hash = self._awaited_hash.pop(aborted)
            self._waiters[block_hash].remove(aborted)
        self._drop_aborted()

    def defer_if_prefix_claimed(self, sequence: Sequence, missing_hashes: Iterable[bytes]) -> bool:
        """Sets aside a queued sequence, if others are computing its blocks.

        The first missing ones may have no claim: their owner has passed them without a snapshot.
        """
        last_claimed = None
        for block_hash in missing_hashes:
            owner = self._claims.get(block_hash)
            if owner is None:
                continue
            # Waiting for a sequence of lower priority would be a priority inversion.
            if owner.sort_key.priority > sequence.sort_key.priority:
                break
            last_claimed = block_hash
        if last_claimed is None:
            return False
        self.take(sequence)
        self._awaited_hash[sequence] = last_claimed
        self._waiters.setdefault(last_claimed, set()).add(sequence)
        return True

    def claim(self, owner: Sequence, hashes: Iterable[bytes]) -> None:
        for block_hash in hashes:
            self._claims.setdefault(block_hash, owner)

    def release_claims(self, owner: Sequence, hashes: Iterable[bytes]) -> None:
        """Requeues those that waited for these blocks: they are cached, or never will be."""
        for block_hash in hashes:
            if self._claims.get(block_hash) is not owner:
                continue
            del self._claims[block_hash]
            for waiter in self._waiters.pop(block_hash, ()):
                del self._awaited_hash[waiter]
                self.push(waiter)

    def _drop_aborted(self) -> None:
        """They would pile up for as long as none reaches the top."""
        if len(self._heap) > 2 * len(self._queued):
            self._heap = sorted(self._queued)
