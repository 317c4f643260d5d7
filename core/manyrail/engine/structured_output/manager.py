"""Computes each step's grammar bitmasks for the requests with structured output."""

from __future__ import annotations

import logging
import threading
from collections import deque
from functools import partial
from typing import TYPE_CHECKING

from manyrail.config.engine import EngineSettings
from manyrail.engine.lazy_metadata import LazyModelMetadata
from manyrail.engine.structured_output.backend import GuidanceBackend
from manyrail.engine.structured_output.budget import GrammarBudget
from manyrail.engine.structured_output.grammar_cache import GrammarCache
from manyrail.engine.structured_output.request import GrammarGroup, GrammarSequence
from manyrail.scheduling.scheduler import TokenBudgetScheduler
from manyrail.sdk.scheduling import Request, RequestUpdate
from manyrail.sdk.step import GRAMMAR_FAILED, ChunkMasks, StepPlan
from manyrail.text.grammar.validated import ValidatedGrammar

if TYPE_CHECKING:
    import numpy as np

    from manyrail.text.grammar.matcher import GrammarMatcher
    from manyrail.text.grammar.subprocess_matcher import MaskResult

logger = logging.getLogger(__name__)

_IDLE_WAIT_SECONDS = 0.02


class StructuredOutputManager:
    """Gives each step its token masks, and pauses the sequences whose masks are not ready.

    Masks are normally computed in the step loop, between the forward pass and sampling. A CPU's
    kernels are idle by then and a GPU's run asynchronously, so no thread competes with them.

    A request that exceeds its `GrammarBudget` or hits any error there moves to a
    `SubprocessMatcher`, and only that can fail it. So other traffic can change where a request's
    masks are computed, but never its result.
    """

    _scheduler: TokenBudgetScheduler  # set by `reset`

    def __init__(self, settings: EngineSettings, metadata: LazyModelMetadata) -> None:
        self._backend = GuidanceBackend(settings, metadata)
        self._cache = GrammarCache(self._backend.compile_grammar, settings.grammar_memory_bytes)
        self._budget = GrammarBudget(self._cache, on_exceeded=self._move_to_subprocess)
        self._groups: dict[ValidatedGrammar, GrammarGroup] = {}
        self._sequences: dict[int, GrammarSequence] = {}
        self._row_to_request_id: dict[int, int] = {}  # rows of the worker's persistent batch
        self._compiling: dict[GrammarGroup, None] = {}  # a set, in order of arrival
        self._subprocess_results: deque[tuple[GrammarGroup, MaskResult]] = deque()
        self._result_ready = threading.Event()

    def add_request(self, request: Request) -> None:
        """Registers a request with a grammar. The scheduler must have the request already."""
        sampling = request.sampling
        assert sampling.grammar is not None
        grammar = ValidatedGrammar(
            sampling.grammar, sampling.grammar_group_id, sampling.grammar_compile_seconds
        )
        group = self._groups.get(grammar)
        if group is None:
            group = GrammarGroup(grammar, sampling)
            self._add_group(group)
        sequence = GrammarSequence(request.request_id, group)
        group.sequences[request.request_id] = sequence
        self._sequences[request.request_id] = sequence
        if group.subprocess_matcher:
            self._request_subprocess_mask(sequence)
        elif group in self._compiling:
            self._scheduler.pause(request.request_id)

    def poll(self) -> dict[int, str]:
        """Resumes the sequences whose grammar or mask is ready. Returns errors by request id."""
        errors: dict[int, str] = {}
        if self._compiling:
            self._poll_compiling()
        while self._subprocess_results:
            group, result = self._subprocess_results.popleft()
            is_for_group = result.request_id is None
            request_ids = list(group.sequences) if is_for_group else [result.request_id]
            for request_id in request_ids:
                if request_id not in self._sequences:  # finished or aborted meanwhile
                    continue
                if result.error:
                    errors[request_id] = GRAMMAR_FAILED + result.error
                else:
                    self._sequences[request_id].subprocess_mask = result.mask
                    self._scheduler.resume(request_id)
        return errors

    def wait_for_results(self) -> None:
        """Blocks briefly for a grammar or mask, so that an engine with no work does not spin."""
        if self._sequences:
            self._result_ready.wait(_IDLE_WAIT_SECONDS)
            self._result_ready.clear()

    def grammar_bitmasks(self, plan: StepPlan) -> tuple[ChunkMasks, list[int]]:
        """Returns the masks by chunk index, and the indices of chunks whose mask is not ready."""
        masks: ChunkMasks = {}
        not_ready: list[int] = []
        if not self._sequences:
            return masks, not_ready
        for new_sequence in plan.new_sequences:
            self._row_to_request_id[new_sequence.row] = new_sequence.request_id
        with self._budget.measure_step():
            for index, chunk in enumerate(plan.chunks):
                if not chunk.should_sample:
                    continue
                request_id = self._row_to_request_id.get(chunk.row, -1)
                sequence = self._sequences.get(request_id)
                if sequence is None:
                    continue
                sequence_masks = self._compute_masks(sequence, chunk.draft_token_ids)
                if sequence_masks is None:
                    not_ready.append(index)
                    self._request_subprocess_mask(sequence)
                else:
                    masks[index] = sequence_masks
        return masks, not_ready

    def count_valid_draft_tokens(self, request_id: int, draft_token_ids: list[int]) -> int:
        """Returns how many leading draft tokens the request's grammar, if it has one, allows."""
        sequence = self._sequences.get(request_id)
        if sequence is None:
            return len(draft_token_ids)
        if sequence.group.subprocess_matcher:
            return 0
        with self._budget.measure_time(sequence.group, num_masks=0):
            return self._advance_matcher(sequence).count_valid_tokens(draft_token_ids)

    def update_from_output(self, updates: list[RequestUpdate]) -> None:
        """Records a step's sampled tokens, and removes the requests that have finished."""
        if not self._sequences:
            return
        for update in updates:
            sequence = self._sequences.get(update.request_id)
            if sequence is None:
                continue
            if update.finish_reason is not None:
                self.remove_request(update.request_id)
                continue
            sequence.output_token_ids += update.token_ids
            if sequence.group.subprocess_matcher:
                self._request_subprocess_mask(sequence)

    def remove_request(self, request_id: int) -> None:
        """Removes a finished or aborted request. An unknown id is ignored."""
        sequence = self._sequences.pop(request_id, None)
        if sequence is None:
            return
        group = sequence.group
        del group.sequences[request_id]
        if not group.sequences:
            self._remove_group(group)
        elif group.subprocess_matcher:
            group.subprocess_matcher.remove_sequence(request_id)
        if not self._sequences:
            self._row_to_request_id.clear()  # it is not kept up to date without sequences

    def reset(self, scheduler: TokenBudgetScheduler) -> None:
        """Removes every request, and attaches to a new scheduler."""
        self._remove_all_requests()
        self._scheduler = scheduler

    def close(self) -> None:
        self._remove_all_requests()
        self._cache.close()
        self._backend.close()

    def _remove_all_requests(self) -> None:
        for request_id in list(self._sequences):
            self.remove_request(request_id)

    def _add_group(self, group: GrammarGroup) -> None:
        self._groups[group.grammar] = group
        if self._cache.can_hold(group.grammar):
            self._compiling[group] = None
        else:
            self._move_to_subprocess(group)

    def _remove_group(self, group: GrammarGroup) -> None:
        del self._groups[group.grammar]
        self._compiling.pop(group, None)
        if group.compiled:
            self._cache.release(group.compiled)
            group.compiled = None
        if group.subprocess_matcher:
            group.subprocess_matcher.stop()

    def _poll_compiling(self) -> None:
        """Starts the compilations that there is room for, and resumes the groups that are done."""
        for group in list(self._compiling):
            if group.compiled is None:
                group.compiled = self._cache.acquire(group.grammar)
                if group.compiled is None:
                    return  # later, smaller grammars must not starve it
                group.compiled.initial_matcher.add_done_callback(lambda _: self._result_ready.set())
            if not group.compiled.initial_matcher.done():
                continue
            del self._compiling[group]
            if group.compiled.initial_matcher.exception():
                self._move_to_subprocess(group)
            for sequence in group.sequences.values():
                if group.subprocess_matcher:
                    self._request_subprocess_mask(sequence)
                else:
                    self._scheduler.resume(sequence.request_id)

    def _compute_masks(
        self, sequence: GrammarSequence, draft_token_ids: list[int]
    ) -> np.ndarray | None:
        """Returns one mask per sampled position, or None if the subprocess has to be asked."""
        group = sequence.group
        if group.subprocess_matcher:
            return None if draft_token_ids else sequence.subprocess_mask
        with self._budget.measure_time(group, num_masks=1 + len(draft_token_ids)):
            matcher = self._advance_matcher(sequence)
            masks = matcher.compute_masks(draft_token_ids)
        if matcher.error:
            self._move_to_subprocess(group)
            return None
        return masks

    def _advance_matcher(self, sequence: GrammarSequence) -> GrammarMatcher:
        """Returns the sequence's matcher, created if need be, after all its output tokens."""
        if sequence.matcher is None:
            group = sequence.group
            assert group.compiled
            initial_matcher = group.compiled.initial_matcher.result()
            sequence.matcher = self._backend.new_matcher(initial_matcher, group.sampling)
        sequence.matcher.accept_tokens(sequence.take_new_tokens())
        return sequence.matcher

    def _move_to_subprocess(self, group: GrammarGroup) -> None:
        """Moves a group out of the step loop. Its sequences replay their tokens when next asked."""
        if group.subprocess_matcher:
            return
        logger.info("A request's grammar is slow or large, and moves out of the step loop")
        if group.compiled:
            self._cache.invalidate(group.compiled)  # a failed lexer fails all who share it
            self._cache.release(group.compiled)
            group.compiled = None
        for sequence in group.sequences.values():
            sequence.matcher = None
            sequence.num_accepted_tokens = 0
        group.subprocess_matcher = self._backend.new_subprocess_matcher(
            group.grammar.lark, group.sampling, on_result=partial(self._on_subprocess_result, group)
        )

    def _request_subprocess_mask(self, sequence: GrammarSequence) -> None:
        """Pauses a sequence until its next mask arrives from the subprocess."""
        subprocess_matcher = sequence.group.subprocess_matcher
        assert subprocess_matcher
        sequence.subprocess_mask = None
        self._scheduler.pause(sequence.request_id)
        subprocess_matcher.request_mask(sequence.request_id, sequence.take_new_tokens())

    def _on_subprocess_result(self, group: GrammarGroup, result: MaskResult) -> None:
        """Queues a result for the step loop. Runs on the `SubprocessMatcher`'s thread."""
        self._subprocess_results.append((group, result))
        self._result_ready.set()
