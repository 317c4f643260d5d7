"""Allocates each sequence's blocks in every cache group, with prefix caching."""

from collections.abc import Iterator
from typing import NamedTuple

from manyrail.scheduling.kv_cache.group import CacheGroup
from manyrail.scheduling.kv_cache.hashing import hash_block, images_in_block
from manyrail.scheduling.kv_cache.states import StateManager
from manyrail.scheduling.sequence import Sequence
from manyrail.sdk.step import BlockCopy, BlockSwap, ChunkStates
from manyrail.utils.numbers import ceil_div


class _CachedPrefix(NamedTuple):
    """Cached blocks that a sequence can start on."""

    hashes: list[bytes]
    num_tokens: int


class KVCacheManager:
    """Owns the block tables, and the prefix cache behind them.

    Only full blocks are shared, and nobody writes to a full block.

    With a sliding window, a sequence holds only the blocks that its first uncommitted token can
    see, and those after them. The earlier entries of its table are stale; attention ignores them.

    With offloading, a preempted sequence also keeps the blocks that it cannot share: its last,
    partial one, and all of them if prefix caching is off. They are cached like any other, under
    private hashes that last until it resumes.

    A model with recurrent layers has `states` as well as paged `groups`, or instead of them.
    """

    def __init__(self, groups: list[CacheGroup], states: StateManager | None = None) -> None:
        self._groups = groups
        self._states = states
        self._all_groups = [*groups, states.group] if states else groups
        self._host_caches = [group.host_cache for group in self._all_groups if group.host_cache]
        self.block_size = self._all_groups[0].block_size
        self.has_states = states is not None
        self._has_window = any(group.window is not None for group in groups)
        self.no_new_blocks: list[list[int]] = [[] for _ in groups]
        """What `allocate_slots` would return for a token that needs no block."""
        self.num_restored_tokens = 0
        """Swapped in from the host, since the start."""

    @property
    def usage(self) -> float:
        """The share of blocks that sequences hold, in the fullest group."""
        return max(1 - group.pool.num_free / group.pool.num_blocks for group in self._all_groups)

    def could_fit(self, num_tokens: int, min_chunk_size: int) -> bool:
        """Whether an idle cache could hold a sequence that must take a chunk of this size."""
        return all(group.could_fit(num_tokens, min_chunk_size) for group in self._groups)

    def add_waiting(self, sequence: Sequence) -> None:
        """Announces a queued sequence, so that there will be a snapshot where it can resume."""
        if self._states:
            self._states.policy.add_waiting(sequence, self.prefix_lookup_hashes(sequence))

    def remove_waiting(self, aborted: Sequence) -> None:
        if self._states:
            self._states.policy.remove_waiting(aborted)

    def prefix_lookup_hashes(self, sequence: Sequence) -> list[bytes]:
        """The block hashes to look up in the prefix cache. The last token must always run."""
        if sequence.needs_prompt_logprobs:
            return []
        return self._hashes(sequence, 0, (len(sequence.token_ids) - 1) // self.block_size)

    def uncomputed_hashes(self, sequence: Sequence) -> list[bytes]:
        """The full blocks of known tokens that a sequence has yet to compute."""
        num_full_blocks = len(sequence.token_ids) // self.block_size
        return self._hashes(sequence, sequence.num_blocks_in_prefix_cache, num_full_blocks)

    def longest_cache_hit(self, hashes: list[bytes]) -> int:
        """Returns how many leading blocks need not be computed."""
        hits = self._paged_hits(self._groups, hashes)
        if self._states:
            has_snapshot = self._states.group.is_cached
            hits = (num_blocks for num_blocks in hits if has_snapshot(hashes[num_blocks - 1]))
        return max(hits, default=0)

    def admit(self, sequence: Sequence, hit_hashes: list[bytes], chunk_size: int) -> bool:
        """Starts a sequence on these cached blocks, if the rest of its tokens would fit too.

        Admitting a prompt that only partly fits would just have it preempted halfway.
        """
        prefix = _CachedPrefix(hit_hashes, len(hit_hashes) * self.block_size)
        was_offloaded = bool(self._host_caches and sequence.num_committed_tokens)
        if was_offloaded and not sequence.needs_prompt_logprobs:
            kept = self._prefix_kept_since_preemption(sequence)
            if kept.num_tokens > prefix.num_tokens:
                prefix = kept
        if not all(self._fits(group, sequence, prefix, chunk_size) for group in self._groups):
            return False
        if self._states and not self._states.fits(sequence, prefix.hashes):
            return False

        self._acquire(sequence, prefix)
        if was_offloaded:
            for group in self._all_groups:
                group.evict(self._private_hashes(sequence))
        is_shared = sequence.request.cache_salt is not None
        sequence.num_blocks_in_prefix_cache = (
            prefix.num_tokens // self.block_size if is_shared else 0
        )
        sequence.num_committed_tokens = prefix.num_tokens
        return True

    def fork(self, sequence: Sequence, source: Sequence) -> list[BlockCopy]:
        """Gives a sequence that was just admitted a copy of its prompt's last, partial block.

        Only the last token is then left to compute. Returns no copies if an earlier block missed
        the prefix cache, or the source's window or recurrent state has passed the partial one.
        """
        if self._states:
            return []
        num_tokens = len(sequence.token_ids) - 1
        index, num_copied = divmod(num_tokens, self.block_size)
        if not num_copied or sequence.num_computed_tokens != num_tokens - num_copied:
            return []
        if any(g.first_visible_block(source.num_committed_tokens) > index for g in self._groups):
            return []
        new_blocks = self.allocate_slots(sequence, num_copied)
        sequence.num_computed_tokens = num_tokens
        self.commit(sequence, num_tokens)
        return [
            BlockCopy(group, source.block_tables[group][index], target)
            for group, (target,) in enumerate(new_blocks)
        ]

    def num_fitting_tokens(self, sequence: Sequence, num_tokens: int) -> int:
        """How many of its next `num_tokens` a sequence could get slots for, in every group."""
        for group, table in zip(self._groups, sequence.block_tables, strict=True):
            num_slots = len(table) * self.block_size - sequence.num_computed_tokens
            if num_slots < num_tokens:
                num_tokens = min(num_tokens, num_slots + group.pool.num_free * self.block_size)
        if self._states:
            return self._states.num_fitting_tokens(sequence, num_tokens)
        return num_tokens

    def allocate_slots(self, sequence: Sequence, num_tokens: int) -> list[list[int]]:
        """Extends the block tables for tokens that fit. Returns each group's new blocks."""
        num_blocks = ceil_div(sequence.num_computed_tokens + num_tokens, self.block_size)
        new_blocks = []
        for group, table in zip(self._groups, sequence.block_tables, strict=True):
            num_new = num_blocks - len(table)  # rejected drafts leave some spare
            blocks = group.pool.allocate(num_new) if num_new > 0 else []
            table += blocks
            new_blocks.append(blocks)
        return new_blocks

    def allocate_states(self, sequence: Sequence, num_tokens: int) -> ChunkStates | None:
        """Like `allocate_slots`, for the recurrent layers, if there are any."""
        return self._states.allocate(sequence, num_tokens) if self._states else None

    def will_free_blocks(self, running: list[Sequence], needy: Sequence, num_tokens: int) -> bool:
        """Whether the steps in flight will slide a window past a block, wherever one is lacking.

        That is in each group that has no room for so many more tokens of the `needy` sequence.
        """
        num_blocks = ceil_div(needy.num_computed_tokens + num_tokens, self.block_size)

        def slides_past_a_block(group: CacheGroup, sequence: Sequence) -> bool:
            before = group.first_visible_block(sequence.num_committed_tokens)
            return before < group.first_visible_block(sequence.num_computed_tokens)

        return all(
            any(slides_past_a_block(group, sequence) for sequence in running)
            for group, table in zip(self._groups, needy.block_tables, strict=True)
            if len(table) + group.pool.num_free < num_blocks
        )

    def commit(self, sequence: Sequence, num_tokens: int) -> list[bytes]:
        """Records that a sequence's steps up to this token have finished.

        Caches the blocks that they filled, and returns their hashes. Blocks that have left a
        window are freed only after that, so they stay in the prefix cache until they are evicted.
        """
        old_num_tokens = sequence.num_committed_tokens
        sequence.num_committed_tokens = num_tokens
        hashes = []
        if num_tokens // self.block_size > sequence.num_blocks_in_prefix_cache:
            hashes = self._cache_full_blocks(sequence)
        if self._states:
            self._states.commit(sequence)
        if self._has_window:
            self._slide_windows(sequence, old_num_tokens)
        return hashes

    def free(self, sequence: Sequence) -> None:
        """Releases the blocks of a sequence that has finished or is preempted."""
        if self._host_caches and not (sequence.finished or sequence.needs_prompt_logprobs):
            self._cache_private_blocks(sequence)
        for group, table in zip(self._groups, sequence.block_tables, strict=True):
            held = table[group.first_visible_block(sequence.num_committed_tokens) :]
            # In reverse, so that the last blocks are evicted first: a hit needs the earlier ones.
            group.pool.release(reversed(held))
        sequence.block_tables = []
        if self._states:
            self._states.free(sequence)

    def evict(self, sequence: Sequence) -> None:
        """Drops a sequence's blocks from the prefix cache, even those that it has released."""
        for group in self._all_groups:
            group.evict(sequence.block_hashes[: sequence.num_blocks_in_prefix_cache])

    def reset_prefix_cache(self) -> None:
        for group in self._all_groups:
            group.evict()

    def take_swaps(self) -> list[BlockSwap]:
        """The swaps to and from host memory that must come before the next step."""
        swaps = []
        for host_cache in self._host_caches:
            swaps += host_cache.take_swaps()
        return swaps

    def _cache_full_blocks(self, sequence: Sequence) -> list[bytes]:
        first = sequence.num_blocks_in_prefix_cache
        hashes = self._hashes(sequence, first, sequence.num_committed_tokens // self.block_size)
        sequence.num_blocks_in_prefix_cache += len(hashes)
        for group, table in zip(self._groups, sequence.block_tables, strict=True):
            for index, block_hash in enumerate(hashes, first):
                group.pool.cache(table[index], block_hash)
        return hashes

    def _slide_windows(self, sequence: Sequence, old_num_tokens: int) -> None:
        """Releases the blocks that have left a window since so many tokens were committed."""
        for group, table in zip(self._groups, sequence.block_tables, strict=True):
            start = group.first_visible_block(old_num_tokens)
            end = group.first_visible_block(sequence.num_committed_tokens)
            if start < end:
                group.pool.release(table[start:end])
                useless = self._unseen_by_snapshots(group, sequence, range(start, end))
                group.pool.demote(table[index] for index in useless)

    def _paged_hits(self, groups: list[CacheGroup], hashes: list[bytes]) -> Iterator[int]:
        """Each number of leading blocks that all of these groups could resume after.

        Full attention needs all of them cached. A sliding window needs only those inside it.
        """
        cached_from = [0] * len(groups)  # for each group, the index after its last miss
        for num_blocks, block_hash in enumerate(hashes, 1):
            is_hit = True
            for index, group in enumerate(groups):
                if not group.is_cached(block_hash):
                    if group.window is None:  # every later token needs this block too
                        return
                    cached_from[index] = num_blocks
                if cached_from[index] > group.first_visible_block(num_blocks * self.block_size):
                    is_hit = False
            if is_hit:
                yield num_blocks

    def _unseen_by_snapshots(
        self, group: CacheGroup, sequence: Sequence, indices: range
    ) -> Iterator[int]:
        """Those of a window's blocks that no hit can use, as a hit must end at a snapshot.

        They are evicted first, or one long prompt would flush every conversation's last window.
        """
        if not self._states:
            return
        assert group.window is not None
        reach = ceil_div(group.window - 1, self.block_size)
        for index in indices:
            hashes = sequence.block_hashes[index : index + reach]
            if not any(map(self._states.group.is_cached, hashes)):
                yield index

    def _fits(
        self, group: CacheGroup, sequence: Sequence, prefix: _CachedPrefix, chunk_size: int
    ) -> bool:
        first = group.first_visible_block(prefix.num_tokens)
        num_blocks = ceil_div(len(sequence.token_ids), self.block_size) - first
        peak_blocks = min(num_blocks, group.max_blocks_held(chunk_size))
        # Each hit uses up a free block too, unless another sequence already holds it.
        hits = group.find(prefix.hashes[first:])
        num_held_hits = sum(not group.pool.is_free(block) for block in hits)
        return peak_blocks - num_held_hits <= group.pool.num_free

    def _acquire(self, sequence: Sequence, prefix: _CachedPrefix) -> None:
        """Gives a sequence the blocks that the token after the prefix sees."""
        sequence.num_computed_tokens = prefix.num_tokens
        sequence.block_tables = []
        swapped_in: set[bytes] = set()
        for group in self._groups:
            first = group.first_visible_block(prefix.num_tokens)
            blocks, from_host = group.acquire(prefix.hashes[first:])
            sequence.block_tables.append([0] * first + blocks)
            swapped_in.update(from_host)
        if self._states:
            num_shared = self._longest_hit_without_snapshot(sequence, prefix)
            if self._states.admit(sequence, prefix.hashes, num_shared):
                swapped_in.update(prefix.hashes)  # its snapshot stands for all of them

        self.num_restored_tokens += len(swapped_in) * self.block_size
        if swapped_in and prefix.hashes[-1] in swapped_in:  # the last block may be partial
            num_empty_slots = len(prefix.hashes) * self.block_size - prefix.num_tokens
            self.num_restored_tokens -= num_empty_slots

    def _longest_hit_without_snapshot(self, sequence: Sequence, prefix: _CachedPrefix) -> int:
        """In blocks, or 0 if the keys and values reach no further than the prefix."""
        if not self._groups:
            return 0
        # The sequence recomputes every window on its way there.
        groups = [group for group in self._groups if group.window is None] or self._groups
        num_blocks = max(self._paged_hits(groups, self.prefix_lookup_hashes(sequence)), default=0)
        return num_blocks if num_blocks > len(prefix.hashes) else 0

    def _private_hashes(self, sequence: Sequence) -> list[bytes]:
        """Stand-in hashes for the committed blocks that follow those in the prefix cache."""
        num_blocks = ceil_div(sequence.num_committed_tokens, self.block_size)
        indices = range(sequence.num_blocks_in_prefix_cache, num_blocks)
        return [b"%d/%d" % (sequence.sort_key.arrival, index) for index in indices]

    def _committed_hashes(self, sequence: Sequence) -> list[bytes]:
        shared_hashes = sequence.block_hashes[: sequence.num_blocks_in_prefix_cache]
        return shared_hashes + self._private_hashes(sequence)

    def _cache_private_blocks(self, sequence: Sequence) -> None:
        hashes = self._private_hashes(sequence)
        for group, table in zip(self._groups, sequence.block_tables, strict=True):
            first = group.first_visible_block(sequence.num_committed_tokens)
            for index, block_hash in enumerate(hashes, sequence.num_blocks_in_prefix_cache):
                if index >= first:
                    group.pool.cache(table[index], block_hash)
        if self._states and sequence.num_committed_tokens:
            self._states.cache_committed_state(sequence, self._committed_hashes(sequence)[-1])

    def _prefix_kept_since_preemption(self, sequence: Sequence) -> _CachedPrefix:
        """As much of what a preempted sequence had computed as is still cached."""
        num_tokens = sequence.num_committed_tokens
        hashes = self._committed_hashes(sequence)
        has_state = not self._states or self._states.group.is_cached(hashes[-1])
        if has_state and all(
            group.is_cached(block_hash)
            for group in self._groups
            for block_hash in hashes[group.first_visible_block(num_tokens) :]
        ):
            return _CachedPrefix(hashes, num_tokens)
        num_hits = self.longest_cache_hit(hashes[: num_tokens // self.block_size])
        return _CachedPrefix(hashes[:num_hits], num_hits * self.block_size)

    def _hashes(self, sequence: Sequence, start: int, end: int) -> list[bytes]:
        """The hashes of a range of a sequence's full blocks. Each is computed once."""
        request = sequence.request
        if start >= end or request.cache_salt is None:  # None: prefix caching is off
            return []
        hashes = sequence.block_hashes
        adapter = request.adapter.digest if request.adapter else ""
        size = self.block_size
        for index in range(len(hashes), end):
            parent = hashes[-1] if hashes else b""
            token_ids = sequence.token_ids[index * size : (index + 1) * size]
            images = images_in_block(request.image_spans, index * size, (index + 1) * size)
            hashes.append(hash_block(parent, token_ids, request.cache_salt, adapter, images))
        return hashes[start:end]
