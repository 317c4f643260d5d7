"""The default scheduler's parts, offered one by one to a plugin's scheduler."""

from collections.abc import Callable
from typing import Any

from manyrail import sdk
from manyrail.scheduling.scheduler import Batch, TokenBudgetScheduler
from manyrail.scheduling.sequence import Sequence
from manyrail.sdk.step import StepPlan


class SequenceManager(TokenBudgetScheduler, sdk.SequenceManager):
    """Builds a step from a scheduler's calls. It trusts none of their arguments."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._open_batch: Batch | None = None
        self._scheduled: set[Sequence] = set()  # those that have a chunk in the open batch
        self._lacked_room = False  # whether one was turned away from it

    @property
    def token_budget(self) -> int:
        return self._open_batch.token_budget if self._open_batch else self._max_num_batched_tokens

    @property
    def cache_usage(self) -> float:
        return self._kv_cache.usage

    def running(self) -> list[sdk.Sequence]:
        return list(self._running)

    def waiting(self) -> list[sdk.Sequence]:
        return list(self._waiting.in_order())

    def num_cached_tokens(self, sequence: sdk.Sequence) -> int:
        hashes = self._kv_cache.prefix_lookup_hashes(_own(sequence))
        return self._kv_cache.longest_cache_hit(hashes) * self._kv_cache.block_size

    def admit(self, sequence: sdk.Sequence, max_tokens: int | None = None) -> int:
        sequence = _own(sequence)
        batch = self._batch()
        if sequence.finished or self._is_running(sequence):
            raise ValueError(f"request {sequence.request.request_id} is not waiting")
        limit = self._limit(max_tokens)
        if not limit or sequence not in self._waiting:
            return 0
        if not self._has_row_and_lora_slot(sequence):
            self._lacked_room = True
            return 0
        hashes = self._kv_cache.prefix_lookup_hashes(sequence)
        num_hits = self._kv_cache.longest_cache_hit(hashes)
        if self._waiting.defer_if_prefix_claimed(sequence, hashes[num_hits:]):
            return 0
        if not self._encoder_cache.can_start(sequence, num_hits * self._kv_cache.block_size, limit):
            return 0
        if not self._kv_cache.admit(sequence, hashes[:num_hits], self._max_num_batched_tokens):
            self._lacked_room = True
            return 0
        # Any other could yet be preempted, and lose its blocks before they are copied.
        self._start_running(sequence, batch, limit, fork_sources=batch.sequences)
        self._scheduled.add(sequence)
        return batch.chunks[-1].num_tokens

    def extend(self, sequence: sdk.Sequence, max_tokens: int | None = None) -> int:
        sequence = _own(sequence)
        batch = self._batch()
        limit = self._limit(max_tokens)
        if not self._could_advance(sequence):
            return 0
        num_tokens = min(sequence.num_schedulable_tokens, limit)
        num_tokens = self._kv_cache.num_fitting_tokens(sequence, num_tokens)
        if num_tokens < self._encoder_cache.min_chunk_size(sequence):
            return 0
        num_tokens = self._encoder_cache.schedule(sequence, num_tokens)
        if num_tokens:
            new_blocks = self._kv_cache.allocate_slots(sequence, num_tokens)
            states = self._kv_cache.allocate_states(sequence, num_tokens)
            batch.add(sequence, sequence.schedule_chunk(num_tokens, new_blocks, states))
            self._scheduled.add(sequence)
        return num_tokens

    def lacks_blocks(self, sequence: sdk.Sequence) -> bool:
        sequence = _own(sequence)
        if not self._could_advance(sequence):
            return False
        min_tokens = self._encoder_cache.min_chunk_size(sequence)
        if self._kv_cache.num_fitting_tokens(sequence, min_tokens) >= min_tokens:
            return False
        return not self._will_free_blocks(sequence, min_tokens)

    def preempt(self, sequence: sdk.Sequence) -> None:
        sequence = _own(sequence)
        self._batch()
        if not self._is_running(sequence):
            raise ValueError(f"request {sequence.request.request_id} is not running")
        self._preempt(sequence)

    def propose_drafts(self) -> None:
        batch = self._empty_batch("propose_drafts")
        if self._spec_decode:
            self._spec_decode.propose(self._running, batch.token_budget)

    def schedule_default(self, max_tokens: int | None = None) -> None:
        batch = self._empty_batch("schedule_default")
        batch.token_budget = self._limit(max_tokens)
        self._fill(batch)
        self._open_batch = None  # a later preemption could free a block that it has yet to copy

    def _build_step(self, schedule: Callable[[], None]) -> StepPlan | None:
        """Opens a batch for the calls that `schedule` makes, and puts it in flight."""
        batch = self._open_batch = self._new_batch()
        self._lacked_room = False
        try:
            schedule()
        finally:
            self._open_batch = None
            self._scheduled.clear()
        if self._lacked_room:  # only now, so that `running` does not change under the scheduler
            self._preempt_long_paused()
        return self._submit(batch)

    def _batch(self) -> Batch:
        if self._open_batch is None:
            raise ValueError("a step is built only in `schedule`, and `schedule_default` ends it")
        return self._open_batch

    def _empty_batch(self, method: str) -> Batch:
        batch = self._batch()
        if batch.chunks:
            raise ValueError(f"`{method}` must come before the step's first chunk")
        return batch

    def _limit(self, max_tokens: int | None) -> int:
        if max_tokens is None:
            return self.token_budget
        if not isinstance(max_tokens, int) or max_tokens < 0:
            raise ValueError(f"max_tokens must be a whole number from 0, not {max_tokens!r}")
        return min(max_tokens, self.token_budget)

    def _is_running(self, sequence: Sequence) -> bool:
        return sequence.row is not None and sequence not in self._draining

    def _could_advance(self, sequence: Sequence) -> bool:
        """Whether the open batch could take a chunk of it, given the tokens and the blocks."""
        if not self._is_running(sequence) or sequence in self._scheduled:
            return False
        if self._num_micro_batches > 1 and sequence.num_output_placeholders:
            return False
        return sequence.num_schedulable_tokens > 0


def _own(sequence: sdk.Sequence) -> Sequence:
    if not isinstance(sequence, Sequence):
        raise TypeError(f"a sequence is needed, not {type(sequence).__name__}")
    return sequence
