"""Proposes draft tokens with a smaller model, which samples with the same noise as the target."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field, replace

from manyrail.scheduling.kv_cache.manager import KVCacheManager
from manyrail.scheduling.sequence import Sequence
from manyrail.scheduling.spec_decode.controller import Proposer
from manyrail.sdk.step import Chunk, NewSequence, StepPlan, StepResult


class DraftRunner(ABC):
    """The draft model, loaded."""

    max_model_len: int
    max_num_seqs: int
    max_num_batched_tokens: int

    @abstractmethod
    def new_kv_cache_manager(self) -> KVCacheManager: ...

    @abstractmethod
    def run(self, plan: StepPlan) -> StepResult: ...

    @abstractmethod
    def close(self) -> None: ...


@dataclass(eq=False, slots=True)
class _DraftSequence(Sequence):
    """A target's tokens, and then the drafts for it."""

    target: Sequence = field(kw_only=True)
    num_blocks_sent: int = 0
    """Of its block tables, to the runner."""

    @property
    def first_rollback_position(self) -> int:
        """Any draft may be rejected, and the target's last token may have to run again."""
        return len(self.target.token_ids) - 1


class DraftModelProposer(Proposer):
    """Runs a *draft sequence* for each target sequence, in the draft model's own KV cache.

    A draft sequence catches up with its target only when drafts are asked for, so a busy engine
    pays nothing for the model.
    """

    min_acceptance_rate = 0.5

    def __init__(self, runner: DraftRunner) -> None:
        self._runner = runner
        self.reset()

    def propose(self, num_drafts: dict[Sequence, int]) -> dict[Sequence, list[int]]:
        self._new_sequences: list[NewSequence] = []
        final_lengths = {}
        for target, count in num_drafts.items():
            length = len(target.token_ids) + count
            if length <= self._runner.max_model_len and self._sync_with(target):
                final_lengths[target] = length

        unfinished = list(final_lengths)
        while unfinished:
            self._step(unfinished)
            unfinished = [
                target
                for target in unfinished
                if target in self._draft_of
                and len(self._draft_of[target].token_ids) < final_lengths[target]
            ]
        return {
            target: self._draft_of[target].token_ids[len(target.token_ids) :]
            for target in final_lengths
            if target in self._draft_of
        }

    def free(self, sequence: Sequence) -> None:
        if draft := self._draft_of.pop(sequence, None):
            assert draft.row is not None
            self._kv_cache.free(draft)
            self._free_rows.append(draft.row)

    def reset(self) -> None:
        self._kv_cache = self._runner.new_kv_cache_manager()
        self._draft_of: dict[Sequence, _DraftSequence] = {}
        self._free_rows = list(range(self._runner.max_num_seqs))

    def close(self) -> None:
        self._runner.close()

    def _sync_with(self, target: Sequence) -> bool:
        """Gives the draft sequence its target's tokens. Returns False if it does not fit."""
        is_new = target not in self._draft_of
        draft = self._admit(target) if is_new else self._draft_of[target]
        if draft is None:
            return False

        # What it computed for drafts that were accepted is still valid.
        num_kept = draft.num_committed_tokens
        max_kept = min(draft.num_computed_tokens, len(target.token_ids) - 1)
        while num_kept < max_kept and draft.token_ids[num_kept] == target.token_ids[num_kept]:
            num_kept += 1
        draft.token_ids[num_kept:] = target.token_ids[num_kept:]
        draft.num_computed_tokens = num_kept
        self._kv_cache.commit(draft, num_kept)

        request = draft.request
        # Its history holds the rejected drafts too, so a row that reads it starts afresh.
        if is_new or request.sampling.has_penalties or request.sampling.needs_history:
            assert draft.row is not None
            num_prompt_tokens = len(request.prompt_token_ids)
            self._new_sequences.append(
                NewSequence(draft.row, list(target.token_ids), num_prompt_tokens, request.sampling)
            )
        return True

    def _admit(self, target: Sequence) -> _DraftSequence | None:
        if not self._free_rows:
            return None
        sampling = replace(
            target.request.sampling,
            num_logprobs=None,
            num_prompt_logprobs=None,
            grammar=None,
            processors=[],
        )
        request = replace(target.request, sampling=sampling, adapter=None)
        draft = _DraftSequence(request, target.sort_key, list(target.token_ids), target=target)
        hashes = self._kv_cache.prefix_lookup_hashes(draft)
        num_hits = self._kv_cache.longest_cache_hit(hashes)
        if not self._kv_cache.admit(draft, hashes[:num_hits], self._runner.max_num_batched_tokens):
            return None
        draft.row = self._free_rows.pop()
        self._draft_of[target] = draft
        return draft

    def _step(self, targets: list[Sequence]) -> None:
        """Runs one step of the draft model. Drafts that get no block or no token are dropped."""
        chunks: dict[Sequence, Chunk] = {}
        token_budget = self._runner.max_num_batched_tokens
        for target in targets:
            draft = self._draft_of[target]
            num_tokens = min(draft.num_schedulable_tokens, token_budget)
            num_tokens = self._kv_cache.num_fitting_tokens(draft, num_tokens)
            if num_tokens:
                chunks[target] = self._schedule_chunk(draft, num_tokens)
                token_budget -= num_tokens
            elif token_budget:
                self.free(target)
        if not chunks:
            return

        results = self._runner.run(StepPlan(self._new_sequences, list(chunks.values()))).chunks
        self._new_sequences = []
        for (target, chunk), result in zip(chunks.items(), results, strict=True):
            if result.error:
                self.free(target)
                continue
            draft = self._draft_of[target]
            draft.token_ids += result.token_ids
            self._kv_cache.commit(draft, min(chunk.end, draft.first_rollback_position))

    def _schedule_chunk(self, draft: _DraftSequence, num_tokens: int) -> Chunk:
        assert draft.row is not None
        self._kv_cache.allocate_slots(draft, num_tokens)
        states = self._kv_cache.allocate_states(draft, num_tokens)
        new_blocks = [table[draft.num_blocks_sent :] for table in draft.block_tables]
        draft.num_blocks_sent = max(map(len, draft.block_tables), default=0)
        start = draft.num_computed_tokens
        end = start + num_tokens
        draft.num_computed_tokens = end
        return Chunk(
            row=draft.row,
            start=start,
            token_ids=draft.token_ids[start:end],
            new_blocks=new_blocks,
            should_sample=end == len(draft.token_ids),
            prompt_logprob_token_ids=[],
            states=states,
        )
