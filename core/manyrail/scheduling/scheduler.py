"""The scheduler: continuous batching under one token budget a step."""

import bisect
import time
from collections import Counter, deque

from msgspec import Struct

from manyrail.scheduling.encoder_cache import EncoderCache, ImageLimits
from manyrail.scheduling.interface import EngineScheduler
from manyrail.scheduling.kv_cache.fork import find_fork_source
from manyrail.scheduling.kv_cache.manager import KVCacheManager
from manyrail.scheduling.lora_slots import LoraSlots
from manyrail.scheduling.policies import RequestOrder
from manyrail.scheduling.request_queue import RequestQueue
from manyrail.scheduling.sequence import Sequence
from manyrail.scheduling.spec_decode.controller import SpecDecodeController
from manyrail.sdk.scheduling import Request, RequestUpdate, SchedulerStats, SchedulingPolicy
from manyrail.sdk.step import BlockCopy, Chunk, ChunkResult, NewSequence, StepPlan, StepResult
from manyrail.utils.numbers import ceil_div

_MAX_PAUSE_SECONDS = 0.25  # after this, a paused sequence gives way to waiting ones


class Batch(Struct):
    """The sequences of one step, each with its chunk."""

    token_budget: int
    """What is left of it."""
    max_num_seqs: int
    sequences: list[Sequence] = []
    chunks: list[Chunk] = []
    new_sequences: list[NewSequence] = []
    copies: list[BlockCopy] = []

    @property
    def is_full(self) -> bool:
        return not self.token_budget or len(self.sequences) >= self.max_num_seqs

    def add(self, sequence: Sequence, chunk: Chunk) -> None:
        self.sequences.append(sequence)
        self.chunks.append(chunk)
        self.token_budget -= len(chunk.token_ids) or 1


class TokenBudgetScheduler(EngineScheduler):
    """Schedules running sequences first, and admits waiting ones with the rest of the budget.

    When blocks run out, the sequence of lowest priority is preempted, so the highest can always
    advance. It is later recomputed, or swapped back in. Several steps may be in flight: a sequence
    that finishes or is preempted *drains*, keeping its row and blocks until no step uses them.

    With pipeline parallelism, the sequences are spread over `num_micro_batches` steps in flight,
    which keeps every stage busy.
    """

    def __init__(
        self,
        kv_cache: KVCacheManager,
        policy: SchedulingPolicy,
        max_num_seqs: int,
        max_num_batched_tokens: int,
        *,
        max_loras: int = 0,
        num_micro_batches: int = 1,
        spec_decode: SpecDecodeController | None = None,
        image_limits: ImageLimits | None = None,
    ) -> None:
        self._kv_cache = kv_cache
        self._order = RequestOrder(policy)
        self._max_num_batched_tokens = max_num_batched_tokens
        self._num_micro_batches = num_micro_batches
        self._spec_decode = spec_decode
        self._lora_slots = LoraSlots(max_loras)
        self._encoder_cache = EncoderCache(image_limits or ImageLimits())
        self._free_rows = list(reversed(range(max_num_seqs)))

        self._unfinished: dict[int, Sequence] = {}  # by request id
        self._waiting = RequestQueue()
        self._running: list[Sequence] = []  # sorted
        self._draining: set[Sequence] = set()
        self._in_flight: deque[Batch] = deque()

        self._num_queried_tokens = 0
        self._num_cached_tokens = 0
        self._num_preemptions = 0
        self._num_drafts = 0
        self._num_draft_tokens = 0
        self._num_accepted_by_position: Counter[int] = Counter()

    def add(self, request: Request) -> None:
        sequence = Sequence(
            request,
            self._order.sort_key(request),
            list(request.prompt_token_ids),
            needs_last_token_on_host=request.sampling.needs_history,
        )
        # The last sampled token is never computed, so it needs no slot.
        num_slots = len(request.prompt_token_ids) + max(request.max_tokens - 1, 0)
        if not self._kv_cache.could_fit(
            num_slots, self._encoder_cache.max_unsplit_tokens(sequence)
        ):
            raise ValueError(f"request {request.request_id} could never fit the cache")
        if not self._encoder_cache.could_fit(sequence):
            raise ValueError(f"request {request.request_id} has an image too large to encode")
        self._unfinished[request.request_id] = sequence
        self._enqueue(sequence)

    def abort(self, request_id: int) -> None:
        sequence = self._unfinished.pop(request_id, None)
        if sequence is None:
            return
        sequence.finished = True
        if sequence.row is None:
            self._waiting.remove(sequence)
            self._kv_cache.remove_waiting(sequence)
        else:
            self._stop_running(sequence)

    def pause(self, request_id: int) -> None:
        """Schedules no chunk of a request until `resume`, as while its grammar compiles."""
        sequence = self._unfinished[request_id]
        sequence.paused_time = time.monotonic()
        self._release_claims(sequence)  # nobody should wait for its blocks

    def resume(self, request_id: int) -> None:
        sequence = self._unfinished[request_id]
        sequence.paused_time = None
        self._waiting.resume(sequence)

    def limit_lookahead(self, request_id: int, output_index: int) -> None:
        """From that output token on, a request's steps neither overlap nor take drafts."""
        sequence = self._unfinished[request_id]
        sequence.lookahead_end = len(sequence.request.prompt_token_ids) + output_index

    def sequence_of(self, request_id: int) -> Sequence:
        return self._unfinished[request_id]

    def row_of(self, request_id: int) -> int | None:
        """The row by which chunks name a request. None while it waits."""
        return self._unfinished[request_id].row

    def schedule(self) -> StepPlan | None:
        batch = self._new_batch()
        self._fill(batch)
        return self._submit(batch)

    def update(self, result: StepResult) -> list[RequestUpdate]:
        batch = self._in_flight.popleft()
        end_time = time.monotonic()
        updates = []
        for sequence, chunk, chunk_result in zip(
            batch.sequences, batch.chunks, result.chunks, strict=True
        ):
            was_finished = sequence.finished
            if update := sequence.update(chunk, chunk_result, end_time):
                updates.append(update)
            if chunk_result.error:  # its blocks may hold NaN
                self._kv_cache.evict(sequence)
            elif not was_finished:
                num_valid_tokens = chunk.end
                if chunk.num_drafts or (chunk.should_sample and not update):
                    num_valid_tokens = self._roll_back(sequence, chunk, chunk_result)
                if newly_cached := self._kv_cache.commit(sequence, num_valid_tokens):
                    self._waiting.release_claims(sequence, newly_cached)
            if sequence.finished or sequence in self._draining:
                self._stop_running(sequence)
            if sequence.finished:
                self._unfinished.pop(sequence.request.request_id, None)
        return updates

    def has_work(self) -> bool:
        return bool(self._unfinished or self._in_flight)

    def reset_prefix_cache(self) -> None:
        self._kv_cache.reset_prefix_cache()
        self._encoder_cache.reset()

    def stats(self) -> SchedulerStats:
        return SchedulerStats(
            num_running=len(self._running),
            num_waiting=len(self._unfinished) - len(self._running),
            cache_usage=self._kv_cache.usage,
            num_queried_tokens=self._num_queried_tokens,
            num_cached_tokens=self._num_cached_tokens,
            num_preemptions=self._num_preemptions,
            num_drafts=self._num_drafts,
            num_draft_tokens=self._num_draft_tokens,
            num_accepted_tokens=self._num_accepted_by_position.total(),
            num_restored_tokens=self._kv_cache.num_restored_tokens,
            num_accepted_tokens_per_pos=tuple(self._num_accepted_by_position.values()),
        )

    def _enqueue(self, sequence: Sequence) -> None:
        self._waiting.push(sequence)
        self._kv_cache.add_waiting(sequence)

    def _new_batch(self) -> Batch:
        num_rows = len(self._running) + len(self._free_rows)
        num_runnable = min(len(self._unfinished), num_rows)
        return Batch(
            token_budget=self._max_num_batched_tokens,
            max_num_seqs=ceil_div(num_runnable, self._num_micro_batches),
        )

    def _fill(self, batch: Batch) -> None:
        if self._spec_decode:
            self._spec_decode.propose(self._running, batch.token_budget)
        if self._schedule_running(batch):
            self._schedule_waiting(batch)

    def _submit(self, batch: Batch) -> StepPlan | None:
        """Puts a batch in flight, unless it is empty."""
        encoder_plan = self._encoder_cache.take_plan()
        if not batch.chunks:
            return None
        self._in_flight.append(batch)
        swaps = self._kv_cache.take_swaps()
        return StepPlan(batch.new_sequences, batch.chunks, swaps, batch.copies, encoder_plan)

    def _schedule_running(self, batch: Batch) -> bool:
        """Adds the running sequences to the batch. Returns whether others may be admitted.

        They may not if a sequence got no room at all, or one was preempted.
        """
        num_preemptions_before = self._num_preemptions
        is_pipelined = self._num_micro_batches > 1
        kv_cache = self._kv_cache
        for sequence in self._running:  # preemption only shortens the part yet to be visited
            # A pipeline samples on one device and embeds on another, so it waits for each token.
            if is_pipelined and (sequence.num_output_placeholders or batch.is_full):
                continue
            # Most chunks are decodes that allocate nothing, and need none of the checks below.
            if batch.token_budget and not kv_cache.has_states:
                chunk = sequence.schedule_decode(kv_cache.block_size, kv_cache.no_new_blocks)
                if chunk is not None:
                    batch.add(sequence, chunk)
                    continue
            num_tokens = min(sequence.num_schedulable_tokens, batch.token_budget)
            min_tokens = self._encoder_cache.min_chunk_size(sequence)
            if num_tokens < min_tokens:
                continue
            num_tokens = self._fit_or_preempt(sequence, num_tokens, min_tokens)
            if not num_tokens:
                return False
            num_tokens = self._encoder_cache.schedule(sequence, num_tokens)
            if not num_tokens:
                continue
            new_blocks = kv_cache.allocate_slots(sequence, num_tokens)
            states = kv_cache.allocate_states(sequence, num_tokens)
            batch.add(sequence, sequence.schedule_chunk(num_tokens, new_blocks, states))
        return self._num_preemptions == num_preemptions_before

    def _fit_or_preempt(self, sequence: Sequence, num_tokens: int, min_tokens: int) -> int:
        """Returns how many of those tokens fit the cache. It preempts only to fit `min_tokens`."""
        while True:
            num_fitting = self._kv_cache.num_fitting_tokens(sequence, num_tokens)
            if num_fitting >= min_tokens:
                return num_fitting
            if self._will_free_blocks(sequence, min_tokens):
                return 0
            victim = self._running[-1]
            self._preempt(victim)
            if victim is sequence:
                return 0

    def _will_free_blocks(self, needy: Sequence, num_tokens: int) -> bool:
        """Whether the steps in flight will free some of the blocks that a sequence lacks."""
        if self._draining:
            return True
        return self._kv_cache.will_free_blocks(self._running, needy, num_tokens)

    def _schedule_waiting(self, batch: Batch) -> None:
        """Admits waiting sequences in order, until the batch is full or one does not fit."""
        while not batch.is_full:
            sequence = self._waiting.peek()
            if sequence is None:
                return
            if self._has_row_and_lora_slot(sequence):
                hashes = self._kv_cache.prefix_lookup_hashes(sequence)
                num_hits = self._kv_cache.longest_cache_hit(hashes)
                if self._waiting.defer_if_prefix_claimed(sequence, hashes[num_hits:]):
                    continue
                position = num_hits * self._kv_cache.block_size
                if not self._encoder_cache.can_start(sequence, position, batch.token_budget):
                    return
                if self._kv_cache.admit(sequence, hashes[:num_hits], self._max_num_batched_tokens):
                    self._start_running(sequence, batch, batch.token_budget, self._running)
                    continue
            if not self._preempt_long_paused():
                return

    def _has_row_and_lora_slot(self, sequence: Sequence) -> bool:
        # Sequences that are waiting for a shared prefix arrived earlier, so rows are kept for them.
        has_row = len(self._free_rows) > self._waiting.num_waiting_for_prefix
        return has_row and self._lora_slots.has_room_for(sequence.request.adapter)

    def _start_running(
        self, sequence: Sequence, batch: Batch, max_tokens: int, fork_sources: list[Sequence]
    ) -> None:
        """Takes a waiting sequence, which has its cached blocks, into the batch."""
        request = sequence.request
        self._waiting.take(sequence)
        self._waiting.claim(sequence, self._kv_cache.uncomputed_hashes(sequence))
        sequence.row = self._free_rows.pop()
        sequence.prompt_logprobs = []
        if sequence.scheduled_time is None:
            self._record_first_run(sequence)
        if source := find_fork_source(sequence, fork_sources):
            batch.copies += self._kv_cache.fork(sequence, source)
        bisect.insort(self._running, sequence)

        batch.new_sequences.append(sequence.as_new(self._lora_slots.acquire(request.adapter)))
        num_tokens = min(sequence.num_schedulable_tokens, max_tokens)
        num_tokens = self._kv_cache.num_fitting_tokens(sequence, num_tokens)
        num_tokens = self._encoder_cache.schedule(sequence, num_tokens)
        self._kv_cache.allocate_slots(sequence, num_tokens)
        states = self._kv_cache.allocate_states(sequence, num_tokens)
        # The model runner has yet to see any of its blocks.
        new_blocks = [list(table) for table in sequence.block_tables]
        batch.add(sequence, sequence.schedule_chunk(num_tokens, new_blocks, states))

    def _record_first_run(self, sequence: Sequence) -> None:
        self._order.record_start(sequence.sort_key)
        sequence.scheduled_time = time.monotonic()
        sequence.num_cached_tokens = sequence.num_computed_tokens
        if sequence.request.cache_salt is not None:
            self._num_queried_tokens += len(sequence.token_ids)
            self._num_cached_tokens += sequence.num_cached_tokens

    def _roll_back(self, sequence: Sequence, chunk: Chunk, result: ChunkResult) -> int:
        """Returns to the last token that stands, and so to that many computed tokens.

        The chunk had drafts, or the engine dropped its token, as its grammar's mask came too late.
        """
        if result.token_ids:
            self._record_acceptance(sequence, chunk.num_drafts, len(result.token_ids) - 1)
        sequence.num_computed_tokens = len(sequence.token_ids) - 1
        return sequence.num_computed_tokens

    def _record_acceptance(self, sequence: Sequence, num_drafts: int, num_accepted: int) -> None:
        self._num_drafts += 1
        self._num_draft_tokens += num_drafts
        self._num_accepted_by_position.update(range(num_accepted))
        if self._spec_decode:
            self._spec_decode.record_acceptance(sequence, num_drafts, num_accepted)

    def _preempt(self, sequence: Sequence) -> None:
        self._num_preemptions += 1
        self._stop_running(sequence)

    def _preempt_long_paused(self) -> bool:
        """Preempts the last running sequence that has been paused too long, if there is one."""
        cutoff = time.monotonic() - _MAX_PAUSE_SECONDS
        for sequence in reversed(self._running):
            is_overdue = sequence.paused_time is not None and sequence.paused_time <= cutoff
            if is_overdue and not sequence.num_steps_in_flight:
                self._preempt(sequence)
                return True
        return False

    def _stop_running(self, sequence: Sequence) -> None:
        """Drains a sequence. Once no step uses it, frees it, and requeues it if unfinished."""
        if sequence not in self._draining:
            del self._running[bisect.bisect_left(self._running, sequence)]
            self._draining.add(sequence)
        if sequence.num_steps_in_flight:
            return
        self._draining.remove(sequence)
        self._free(sequence)
        if not sequence.finished:
            self._enqueue(sequence)

    def _free(self, sequence: Sequence) -> None:
        assert sequence.row is not None
        self._release_claims(sequence)
        self._kv_cache.free(sequence)
        self._lora_slots.release(sequence.request.adapter)
        if self._spec_decode:
            self._spec_decode.free(sequence)
        self._free_rows.append(sequence.row)
        sequence.row = None

    def _release_claims(self, sequence: Sequence) -> None:
        self._waiting.release_claims(
            sequence, sequence.block_hashes[sequence.num_blocks_in_prefix_cache :]
        )
