"""The scheduler's state for one request."""

from __future__ import annotations

import sys
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from manyrail.sdk.scheduling import Request, RequestUpdate
from manyrail.sdk.step import Chunk, ChunkResult, ChunkStates, NewSequence, TokenLogprobs

# Shared, since a step would otherwise make these anew for every sequence.
_NO_TOKENS: list[int] = []
_NO_LOGPROBS: list[TokenLogprobs] = []


class SortKey(NamedTuple):
    """A sequence's place in line. The lowest runs first, and is preempted last."""

    priority: float
    turn: int
    arrival: int


@dataclass(eq=False, slots=True, weakref_slot=True)
class Sequence:
    """A request's tokens, its blocks, and how far it has been computed.

    There is no prefill or decode phase, only a count of computed tokens that moves forward.
    """

    request: Request
    sort_key: SortKey
    token_ids: list[int]
    """The prompt, and the output that has reached the host."""
    max_num_tokens: int = field(init=False)
    """The prompt's length, plus `max_tokens`."""
    ending_token_ids: frozenset[int] = field(init=False)
    """Its end-of-sequence and stop tokens."""
    row: int | None = None
    """Its index in the model runner's per-sequence state, for as long as it holds blocks."""
    finished: bool = False

    num_computed_tokens: int = 0
    """Tokens whose keys and values are in the cache, or will be after the steps in flight."""
    num_committed_tokens: int = 0
    """Those of them whose steps have finished."""
    num_steps_in_flight: int = 0
    num_output_placeholders: int = 0
    """Tokens that the steps in flight will sample."""
    needs_last_token_on_host: bool = False
    """Its next chunk is not scheduled until the last sampled token has reached the host."""
    lookahead_end: int = sys.maxsize
    """From this position on, a token is sampled only once those before it are on the host."""
    paused_time: float | None = None
    """When it was paused, by `time.monotonic`. None unless it is."""

    block_tables: list[list[int]] = field(default_factory=list)
    """One for each cache group."""
    block_hashes: list[bytes] = field(default_factory=list)
    num_blocks_in_prefix_cache: int = 0
    """Its leading blocks that are in the prefix cache."""

    draft_token_ids: list[int] = field(default_factory=list)
    """For the next chunk to verify."""
    is_verifying_drafts: bool = False
    """Its last chunk had drafts, so where the next begins depends on that chunk's result."""

    num_cached_tokens: int = 0
    """The prefix cache hit that it had when it was first scheduled."""
    scheduled_time: float | None = None
    prompt_logprobs: list[TokenLogprobs] = field(default_factory=list)
    """Gathered chunk by chunk, and sent with the first token."""

    def __post_init__(self) -> None:
        self.max_num_tokens = len(self.request.prompt_token_ids) + self.request.max_tokens
        self.ending_token_ids = self.request.sampling.eos_token_ids
        if stop_token_ids := self.request.sampling.stop_token_ids:
            self.ending_token_ids |= stop_token_ids

    def __lt__(self, other: Sequence) -> bool:
        return self.sort_key < other.sort_key

    @property
    def num_tokens(self) -> int:
        return len(self.token_ids)

    @property
    def num_output_tokens(self) -> int:
        return len(self.token_ids) - len(self.request.prompt_token_ids)

    @property
    def needs_prompt_logprobs(self) -> bool:
        """Whether it still needs every position's logits, which rules the prefix cache out."""
        return self.request.sampling.num_prompt_logprobs is not None and not self.num_output_tokens

    @property
    def num_schedulable_tokens(self) -> int:
        """How many tokens the next step could compute."""
        if self.paused_time is not None:
            return 0
        if not self.num_output_placeholders:
            return len(self.token_ids) + len(self.draft_token_ids) - self.num_computed_tokens
        # Its next token is still on the device, from where the next step can take it.
        if self.needs_last_token_on_host or self.is_verifying_drafts:
            return 0
        num_tokens = len(self.token_ids) + self.num_output_placeholders
        return 1 if num_tokens < self.max_num_tokens and num_tokens < self.lookahead_end else 0

    @property
    def first_rollback_position(self) -> int | None:
        """The fewest computed tokens that its next chunk's result could leave it with.

        None if the chunk will stand whole.
        """
        if self.request.sampling.grammar is not None:  # its mask may come too late
            return len(self.token_ids) - 1
        return len(self.token_ids) if self.draft_token_ids else None

    def as_new(self, adapter_slot: int = -1) -> NewSequence:
        """What the workers need to start it."""
        assert self.row is not None
        request = self.request
        return NewSequence(
            row=self.row,
            token_ids=list(self.token_ids),
            num_prompt_tokens=len(request.prompt_token_ids),
            sampling=request.sampling,
            request_id=request.request_id,
            adapter=request.adapter,
            adapter_slot=adapter_slot,
            image_spans=request.image_spans,
            pooling=request.pooling,
        )

    def schedule_chunk(
        self, num_tokens: int, new_blocks: list[list[int]], states: ChunkStates | None = None
    ) -> Chunk:
        """Puts its next tokens in flight."""
        assert self.row is not None
        start = self.num_computed_tokens
        end = start + num_tokens
        drafts = self.draft_token_ids[: max(0, end - len(self.token_ids))]
        next_token_ids = self.token_ids[start + 1 : end + 1] if self.needs_prompt_logprobs else []
        chunk = Chunk(
            row=self.row,
            start=start,
            token_ids=self.token_ids[start:end] + drafts,
            new_blocks=new_blocks,
            should_sample=end >= len(self.token_ids),
            prompt_logprob_token_ids=next_token_ids,
            num_drafts=len(drafts),
            states=states,
        )
        self.num_computed_tokens = end
        self.num_steps_in_flight += 1
        if chunk.should_sample:
            self.num_output_placeholders += 1
        self.draft_token_ids = []
        self.is_verifying_drafts = bool(drafts)
        return chunk

    def schedule_decode(self, block_size: int, no_new_blocks: list[list[int]]) -> Chunk | None:
        """`schedule_chunk`, if all that is left is one text token, in a block that it holds."""
        start = self.num_computed_tokens
        if not start % block_size or self.num_schedulable_tokens != 1 or self.request.image_spans:
            return None
        assert self.row is not None
        self.num_computed_tokens = start + 1
        self.num_steps_in_flight += 1
        self.num_output_placeholders += 1
        self.is_verifying_drafts = False
        token_ids = self.token_ids[start:] if start < len(self.token_ids) else _NO_TOKENS
        return Chunk(self.row, start, token_ids, no_new_blocks, True, _NO_TOKENS)

    def update(self, chunk: Chunk, result: ChunkResult, end_time: float) -> RequestUpdate | None:
        """Applies a chunk's result. Returns what the frontend should hear of it, if anything."""
        self.num_steps_in_flight -= 1
        if chunk.should_sample:
            self.num_output_placeholders -= 1
        if self.finished:  # the step ran past a stop or an abort
            return None

        if result.prompt_logprobs:
            self.prompt_logprobs += result.prompt_logprobs
        if result.error:
            return self._finish_without_tokens(finish_reason="error", stop_reason=result.error)
        if not chunk.should_sample:
            return None
        if result.pooled:
            return self._finish_without_tokens(finish_reason="stop", pooled=result.pooled)
        token_ids = result.token_ids
        if not token_ids:
            return None

        update = RequestUpdate(
            self.request.request_id,
            token_ids,
            result.logprobs,
            _NO_LOGPROBS,
            num_cached_tokens=self.num_cached_tokens,
            scheduled_time=self.scheduled_time or 0.0,
            time=end_time,
        )
        if self.prompt_logprobs:
            update.prompt_logprobs = self.prompt_logprobs
            self.prompt_logprobs = []
        has_room = len(self.token_ids) + len(token_ids) < self.max_num_tokens
        if has_room and self.ending_token_ids.isdisjoint(token_ids):
            self.token_ids += token_ids
        else:
            self._append_last_tokens(update)
        return update

    def _append_last_tokens(self, update: RequestUpdate) -> None:
        """Ends the output, and the update, at the first stop token or at `max_tokens`."""
        sampling = self.request.sampling
        self.finished = True
        update.finish_reason = "length"
        kept = []
        for token_id in update.token_ids[: self.max_num_tokens - len(self.token_ids)]:
            kept.append(token_id)
            if token_id in sampling.eos_token_ids:
                update.finish_reason = "stop"
                break
            if token_id in sampling.stop_token_ids:
                update.finish_reason = "stop"
                update.stop_reason = token_id
                break
        self.token_ids += kept
        update.token_ids = kept
        update.logprobs = update.logprobs[: len(kept)]

    def _finish_without_tokens(self, **outcome: Any) -> RequestUpdate:
        self.finished = True
        return RequestUpdate(
            self.request.request_id,
            num_cached_tokens=self.num_cached_tokens,
            scheduled_time=self.scheduled_time or 0.0,
            **outcome,
        )
