"""Chooses a replica for each prompt: by cached prefix and load, or round robin."""

from collections import OrderedDict
from collections.abc import Sequence
from typing import NamedTuple

from manyrail.scheduling.kv_cache.hashing import images_in_block
from manyrail.sdk.scheduling import Request

_MAX_TRACKED_BLOCKS = 1 << 17  # for each replica, which takes about 20 MB

# A replica's load is in tokens: those that it has yet to prefill, and this many for each sequence.
_LOAD_PER_SEQUENCE = 256

# To reach its cached prefix, a prompt may go to a replica that is this much busier than the least
# busy one: by a fraction of that one's load, plus some sequences.
_MAX_IMBALANCE_FRACTION = 0.25
_MAX_IMBALANCE_SEQUENCES = 4


class _Assignment(NamedTuple):
    """Where a request runs, and what it adds to the load there."""

    replica: int
    load: int


class Router:
    """Sends a prompt to the replica that has most of it cached, unless that one is much busier.

    It estimates each prefix cache from the prompts that it has sent there, and never asks the
    replica. A wrong estimate costs only time.
    """

    def __init__(
        self, num_replicas: int, block_size: int, num_blocks: int, max_num_seqs: int
    ) -> None:
        """The sizes are those of one replica. With no blocks, it routes by load alone."""
        self._block_size = block_size
        self._num_blocks = min(num_blocks, _MAX_TRACKED_BLOCKS)
        # Under `max_num_seqs`, since no prefix is worth queueing for while another replica is idle.
        self._max_imbalance = _LOAD_PER_SEQUENCE * min(_MAX_IMBALANCE_SEQUENCES, max_num_seqs - 1)
        self._assignments: dict[int, _Assignment] = {}  # by request id
        self._num_routed = 0

        # These are by replica.
        self._loads = [0] * num_replicas
        self._last_routed_at = [0] * num_replicas  # `_num_routed` when it was last chosen
        self._cached_hashes: list[OrderedDict[int, None]] = [  # least recently used first
            OrderedDict() for _ in range(num_replicas)
        ]

    def route(self, samples: Sequence[Request], candidates: Sequence[int]) -> int:
        """Picks one of the candidate replicas for all the samples of a prompt.

        Each sample adds to that replica's load until it finishes.
        """
        block_hashes = self._hash_blocks(samples[0])
        num_blocks_in_prefix_cache = {
            replica: self._count_cached_blocks(replica, block_hashes) for replica in candidates
        }
        replica = self._choose(num_blocks_in_prefix_cache)
        self._num_routed += 1
        self._last_routed_at[replica] = self._num_routed
        self._cache_blocks(replica, block_hashes)

        # The first sample prefills the prompt, and the others share its blocks.
        num_cached_tokens = num_blocks_in_prefix_cache[replica] * self._block_size
        num_prefill_tokens = len(samples[0].prompt_token_ids) - num_cached_tokens
        self._assign(samples[0].request_id, replica, _LOAD_PER_SEQUENCE + num_prefill_tokens)
        for sample in samples[1:]:
            self._assign(sample.request_id, replica, _LOAD_PER_SEQUENCE)
        return replica

    def on_prefill_done(self, request_id: int) -> None:
        """Takes a request's prompt off its replica's load, once it has been prefilled."""
        self._assign(request_id, self._assignments[request_id].replica, _LOAD_PER_SEQUENCE)

    def on_finished(self, request_id: int) -> None:
        """Takes a request off its replica's load. Unknown ids are ignored."""
        self._unassign(request_id)

    def reset_prefix_cache(self) -> None:
        """Records that every replica's prefix cache has been emptied."""
        for cached_hashes in self._cached_hashes:
            cached_hashes.clear()

    def _choose(self, num_blocks_in_prefix_cache: dict[int, int]) -> int:
        """Takes the length of the cached prefix on each candidate replica, and returns the best."""
        min_load = min(self._loads[replica] for replica in num_blocks_in_prefix_cache)
        max_load = min_load * (1 + _MAX_IMBALANCE_FRACTION) + self._max_imbalance
        eligible = [
            replica for replica in num_blocks_in_prefix_cache if self._loads[replica] <= max_load
        ]

        def sort_key(replica: int) -> tuple[int, int, int]:
            return (
                -num_blocks_in_prefix_cache[replica],
                self._loads[replica],
                self._last_routed_at[replica],
            )

        return min(eligible, key=sort_key)

    def _assign(self, request_id: int, replica: int, load: int) -> None:
        self._unassign(request_id)
        self._assignments[request_id] = _Assignment(replica, load)
        self._loads[replica] += load

    def _unassign(self, request_id: int) -> None:
        assignment = self._assignments.pop(request_id, None)
        if assignment is not None:
            self._loads[assignment.replica] -= assignment.load

    def _hash_blocks(self, request: Request) -> list[int]:
        """Hashes each full block of the prompt, chained with all those before it.

        As in the prefix cache, requests share hashes only if they share salt, adapter and images.
        """
        if request.cache_salt is None:
            return []
        token_ids = request.prompt_token_ids
        num_blocks = min(len(token_ids) // self._block_size, self._num_blocks)
        adapter_digest = request.adapter.digest if request.adapter else None
        block_hash = hash((request.cache_salt, adapter_digest))
        block_hashes = []
        for start in range(0, num_blocks * self._block_size, self._block_size):
            end = start + self._block_size
            images = images_in_block(request.image_spans, start, end)
            block_hash = hash((block_hash, images, *token_ids[start:end]))
            block_hashes.append(block_hash)
        return block_hashes

    def _count_cached_blocks(self, replica: int, block_hashes: list[int]) -> int:
        cached_hashes = self._cached_hashes[replica]
        for index, block_hash in enumerate(block_hashes):
            if block_hash not in cached_hashes:
                return index
        return len(block_hashes)

    def _cache_blocks(self, replica: int, block_hashes: list[int]) -> None:
        cached_hashes = self._cached_hashes[replica]
        for block_hash in reversed(
            block_hashes
        ):  # as in the cache, a prompt's end is evicted first
            cached_hashes[block_hash] = None
            cached_hashes.move_to_end(block_hash)
        while len(cached_hashes) > self._num_blocks:
            cached_hashes.popitem(last=False)


class RoundRobinRouter(Router):
    """Takes the replicas in turn, whatever their caches and loads."""

    def __init__(self, num_replicas: int) -> None:
        super().__init__(num_replicas, block_size=1, num_blocks=0, max_num_seqs=1)

    def _choose(self, num_blocks_in_prefix_cache: dict[int, int]) -> int:
        return min(num_blocks_in_prefix_cache, key=lambda replica: self._last_routed_at[replica])
