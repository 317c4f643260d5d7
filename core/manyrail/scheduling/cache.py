"""Gives sequences their blocks in every cache group, sharing those with the same content."""

from collections.abc import Iterator

from manyrail.scheduling.groups import CacheGroup
from manyrail.scheduling.hashing import hash_block
from manyrail.scheduling.sequence import Sequence
from manyrail.sdk.step import BlockMove


class CacheManager:
    """Only full blocks are shared, and nobody writes to a full block, so none is ever copied.

    In a windowed group, a sequence holds only the blocks that its first unsettled token can see,
    and those after them. The earlier entries of its table are stale, and attention ignores them.
    """

    def __init__(self, groups: list[CacheGroup]) -> None:
        self._groups = groups
        self._block_size = groups[0].block_size
        self.capacity = min(group.capacity for group in groups)
        """The most tokens that one sequence could reach."""
        self.num_restored_tokens = 0

    def take_moves(self) -> list[BlockMove]:
        """The copies to and from host memory that must come before the next step."""
        return []

    @property
    def usage(self) -> float:
        return max(1 - group.pool.num_free / group.pool.num_blocks for group in self._groups)

    def reusable_hashes(self, sequence: Sequence) -> list[bytes]:
        """The blocks that a sequence could share. Its last token must run, for its logits."""
        if sequence.is_scoring_prompt:
            return []
        return self._hashes(sequence, 0, (len(sequence.token_ids) - 1) // self._block_size)

    def unpublished_hashes(self, sequence: Sequence) -> list[bytes]:
        """The full blocks of known tokens that a sequence has yet to compute."""
        num_full = len(sequence.token_ids) // self._block_size
        return self._hashes(sequence, sequence.num_published_blocks, num_full)

    def count_cached(self, hashes: list[bytes]) -> int:
        """The most of these blocks that can be skipped: all that the next token sees is cached."""
        count, unbroken_from = 0, [0] * len(self._groups)
        for end, content in enumerate(hashes, 1):
            is_hit = True
            for index, group in enumerate(self._groups):
                if group.pool.find(content) is None:
                    if group.window is None:  # no later token could do without it either
                        return count
                    unbroken_from[index] = end
                is_hit &= unbroken_from[index] <= group.first_visible(end * self._block_size)
            if is_hit:
                count = end
        return count

    def attach(self, sequence: Sequence, cached: list[bytes], chunk_size: int) -> bool:
        """Starts a sequence on these cached blocks, if the rest of its tokens would fit too.

        Admitting a prompt that only partly fits would just have it preempted halfway.
        """
        start, tables = len(cached) * self._block_size, []
        for group in self._groups:
            first = group.first_visible(start)
            hits = group.find(cached[first:])
            peak = self._num_blocks(len(sequence.token_ids)) - first
            num_missing = min(peak, group.most_held(chunk_size)) - len(hits)
            if num_missing + sum(map(group.pool.is_free, hits)) > group.pool.num_free:
                return False
            tables.append([0] * first + hits)
        sequence.block_tables = tables
        sequence.num_published_blocks = len(cached)
        sequence.num_computed_tokens = sequence.num_settled_tokens = start
        for group, blocks in self._held(sequence):
            group.pool.acquire(blocks)
        return True

    def room_for(self, sequence: Sequence, num_tokens: int) -> int:
        """How many of its next tokens a sequence has room for, in every group."""
        room = len(sequence.block_tables[0]) * self._block_size - sequence.num_computed_tokens
        if room < num_tokens:
            room += min(group.pool.num_free for group in self._groups) * self._block_size
        return min(room, num_tokens)

    def extend(self, sequence: Sequence, num_tokens: int) -> list[list[int]]:
        """Takes the blocks for tokens that there is room for, and returns them."""
        needed = self._num_blocks(sequence.num_computed_tokens + num_tokens)
        count = max(0, needed - len(sequence.block_tables[0]))  # wrong drafts leave some spare
        new_blocks = []
        for group, table in zip(self._groups, sequence.block_tables, strict=True):
            new_blocks.append(group.pool.allocate(count) if count else [])
            table += new_blocks[-1]
        return new_blocks

    def expects_blocks(self, running: list[Sequence]) -> bool:
        """Whether the steps in flight will move a window past a block in each exhausted group."""
        return all(
            any(
                group.first_visible(sequence.num_settled_tokens)
                < group.first_visible(sequence.num_computed_tokens)
                for sequence in running
            )
            for group in self._groups
            if not group.pool.num_free
        )

    def settle(self, sequence: Sequence, num_tokens: int) -> list[bytes]:
        """Takes note that the steps up to this token have finished.

        Shares the blocks that they filled, and returns their hashes. Blocks that have left a
        window go back only after that, so they stay findable until they are evicted.
        """
        first = sequence.num_published_blocks
        hashes = self._hashes(sequence, first, num_tokens // self._block_size)
        for group, table in zip(self._groups, sequence.block_tables, strict=True):
            for index, content in enumerate(hashes, first):
                group.pool.publish(table[index], content)
            if group.window is not None:
                held_from = group.first_visible(sequence.num_settled_tokens)
                group.pool.release(table[held_from : group.first_visible(num_tokens)])
        sequence.num_published_blocks += len(hashes)
        sequence.num_settled_tokens = num_tokens
        return hashes

    def forget(self, sequence: Sequence) -> None:
        """Stops sharing a sequence's blocks, even those that it has given back."""
        for group in self._groups:
            group.pool.forget(group.find(sequence.block_hashes[: sequence.num_published_blocks]))

    def forget_all(self) -> None:
        for group in self._groups:
            group.pool.forget()

    def release(self, sequence: Sequence) -> None:
        for group, blocks in self._held(sequence):
            group.pool.release(reversed(blocks))  # a tail is of no use without its head
        sequence.block_tables = []

    def _held(self, sequence: Sequence) -> Iterator[tuple[CacheGroup, list[int]]]:
        for group, table in zip(self._groups, sequence.block_tables, strict=True):
            yield group, table[group.first_visible(sequence.num_settled_tokens) :]

    def _num_blocks(self, num_tokens: int) -> int:
        return -(-num_tokens // self._block_size)

    def _hashes(self, sequence: Sequence, first: int, end: int) -> list[bytes]:
        salt, hashes, size = sequence.request.cache_salt, sequence.block_hashes, self._block_size
        if salt is None:
            return []
        adapter = sequence.request.adapter.digest if sequence.request.adapter else ""
        for index in range(len(hashes), end):
            token_ids = sequence.token_ids[index * size : (index + 1) * size]
            hashes.append(hash_block(hashes[-1] if hashes else b"", token_ids, salt, adapter))
        return hashes[first:end]
