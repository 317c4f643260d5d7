"""Ends the reasoning of sequences that have spent their `thinking_token_budget`."""

from __future__ import annotations

from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field

import numpy as np

from manyrail.engine.lazy_metadata import LazyModelMetadata
from manyrail.scheduling.scheduler import TokenBudgetScheduler
from manyrail.sdk.scheduling import Request, RequestUpdate, ThinkingBudget
from manyrail.sdk.step import ChunkMasks, StepPlan
from manyrail.text.tokenizer import Tokenizer
from manyrail.text.tools.thinking_budget import ThinkingBudgetTracker
from manyrail.utils.numbers import ceil_div


@dataclass
class _BudgetedSequence:
    budget: ThinkingBudget
    tracker: ThinkingBudgetTracker | None = None
    """None while the tokenizer loads."""
    untracked_token_ids: list[int] = field(default_factory=list)


class ThinkingBudgetManager:
    """Forces the tokens that end reasoning, each with a mask that allows no other.

    Until a sequence could have spent its budget, it has no mask, and its steps overlap and take
    drafts as usual. From there until its reasoning has ended, it samples one token at a time.
    """

    _scheduler: TokenBudgetScheduler  # set by `reset`

    def __init__(self, metadata: LazyModelMetadata, vocab_size: int) -> None:
        self._metadata = metadata
        self._num_mask_words = ceil_div(vocab_size, 32)
        self._tokenizer: Future[Tokenizer] | None = None
        self._sequences: dict[int, _BudgetedSequence] = {}  # by request id, as are the next two
        self._forced_token_ids: dict[int, int] = {}
        self._errors: dict[int, str] = {}

    def add_request(self, request: Request) -> None:
        """Registers a request with a budget. The scheduler must have the request already."""
        assert request.thinking_budget is not None
        if self._tokenizer is None:  # on a thread, so that other requests go on
            executor = ThreadPoolExecutor(1, thread_name_prefix="tokenizer")
            self._tokenizer = executor.submit(self._load_tokenizer)
            executor.shutdown(wait=False)
        self._sequences[request.request_id] = _BudgetedSequence(request.thinking_budget)
        self._scheduler.limit_lookahead(request.request_id, request.thinking_budget.max_tokens)
        self._track(request.request_id)

    def poll(self) -> dict[int, str]:
        """Returns, by request id, the errors of the requests whose budgets cannot be kept."""
        errors = self._errors
        self._errors = {}
        return errors

    def add_masks(self, plan: StepPlan, masks: ChunkMasks) -> None:
        """Narrows a step's masks to the forced tokens. A grammar that rules one out prevails."""
        if not self._forced_token_ids:
            return
        forced_by_row = {
            self._scheduler.row_of(request_id): token_id
            for request_id, token_id in self._forced_token_ids.items()
        }
        for index, chunk in enumerate(plan.chunks):
            if not chunk.should_sample or chunk.row not in forced_by_row:
                continue
            word, bit = divmod(forced_by_row[chunk.row], 32)
            mask = np.zeros((1, self._num_mask_words), np.int32)
            mask.view(np.uint32)[0, word] = 1 << bit
            if index not in masks or (masks[index] & mask).any():
                masks[index] = mask

    def update_from_output(self, updates: list[RequestUpdate]) -> None:
        """Records a step's sampled tokens, and removes the requests that have finished."""
        if not self._sequences:
            return
        for update in updates:
            if update.finish_reason is not None:
                self.remove_request(update.request_id)
            elif sequence := self._sequences.get(update.request_id):
                sequence.untracked_token_ids += update.token_ids
                self._track(update.request_id)

    def remove_request(self, request_id: int) -> None:
        """Removes a finished or aborted request. An unknown id is ignored."""
        self._sequences.pop(request_id, None)
        self._forced_token_ids.pop(request_id, None)
        self._errors.pop(request_id, None)

    def reset(self, scheduler: TokenBudgetScheduler) -> None:
        """Removes every request, and attaches to a new scheduler."""
        for request_id in list(self._sequences):
            self.remove_request(request_id)
        self._scheduler = scheduler

    def _load_tokenizer(self) -> Tokenizer:
        return self._metadata.load().require_tokenizer("the engine")

    def _track(self, request_id: int) -> None:
        """Finds whether a sequence's next token is forced, and how far it may run ahead."""
        assert self._tokenizer is not None
        sequence = self._sequences[request_id]
        if sequence.tracker is None:
            may_be_spent = len(sequence.untracked_token_ids) >= sequence.budget.max_tokens
            if not (may_be_spent or self._tokenizer.done()):
                return
            if error := self._tokenizer.exception():
                self._errors[request_id] = f"thinking_token_budget needs the tokenizer: {error}"
                return
            sequence.tracker = ThinkingBudgetTracker(sequence.budget, self._tokenizer.result())

        tracker = sequence.tracker
        for token_id in sequence.untracked_token_ids:
            tracker.add_token(token_id)
        sequence.untracked_token_ids.clear()
        self._scheduler.limit_lookahead(request_id, tracker.first_forcible_index)
        if tracker.forced_token_id is None:
            self._forced_token_ids.pop(request_id, None)
        else:
            self._forced_token_ids[request_id] = tracker.forced_token_id
