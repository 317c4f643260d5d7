"""Follows each request's grammar, beside the scheduler."""

from __future__ import annotations

import logging
from collections.abc import Callable
from concurrent import futures
from functools import lru_cache
from typing import TYPE_CHECKING

from manyrail.checkpoints.description import ModelDescription
from manyrail.checkpoints.source import ModelSource
from manyrail.engine.assets import load_assets
from manyrail.engine.outputs import GRAMMAR_FAILED
from manyrail.engine.settings import EngineSettings
from manyrail.sdk.scheduling import Request, RequestUpdate
from manyrail.sdk.step import NO_TOKEN_LEFT, ChunkMasks, SamplingSpec, StepPlan

if TYPE_CHECKING:
    from llguidance import LLMatcher

    from manyrail.text.grammar.guide import Guide

logger = logging.getLogger(__name__)

_NUM_REMEMBERED = 16
_MOMENT_SECONDS = 0.02


class Guides:
    """A request with a grammar is held here while that compiles, off the step loop.

    Masks are computed on the caller's thread, between a forward pass and its sampling. By then a
    CPU's kernels are idle, and a GPU's are at work, so no thread competes with them.
    """

    def __init__(
        self, settings: EngineSettings, source: ModelSource, model: ModelDescription
    ) -> None:
        self._make_guide = _GuideMaker(settings, source, model)
        self._worker = futures.ThreadPoolExecutor(1, "manyrail-grammars")  # starts on first use
        self._compiling: dict[int, tuple[Request, futures.Future[Guide]]] = {}
        self._guides: dict[int, Guide] = {}
        self._request_of_row: dict[int, int] = {}

    @property
    def num_compiling(self) -> int:
        return len(self._compiling)

    def compile(self, request: Request) -> None:
        future = self._worker.submit(self._make_guide, request.sampling)
        self._compiling[request.request_id] = request, future

    def take_compiled(self, wait: bool) -> list[tuple[Request, str | None]]:
        """The requests that are ready, each with its error if any. `wait` is for a moment only."""
        ready: list[tuple[Request, str | None]] = []
        if wait:
            futures.wait([future for _, future in self._compiling.values()], _MOMENT_SECONDS)
        for request, future in self._compiling.values():
            if not future.done():
                break  # they finish in order
            if error := future.exception():
                logger.warning("Request %d's grammar failed: %r", request.request_id, error)
            else:
                self._guides[request.request_id] = future.result()
            ready.append((request, f"the grammar does not compile: {error}" if error else None))
        for request, _ in ready:
            del self._compiling[request.request_id]
        return ready

    def masks(self, plan: StepPlan) -> ChunkMasks:
        if not self._guides:
            return {}
        owners = self._request_of_row
        owners |= {admission.row: admission.request_id for admission in plan.admissions}
        return {
            index: guide.masks(chunk.draft_token_ids)
            for index, chunk in enumerate(plan.chunks)
            if chunk.samples and (guide := self._guides.get(owners.get(chunk.row, -1)))
        }

    def count_allowed(self, request_id: int, drafts: list[int]) -> int:
        """How many of these next tokens the request's grammar, if any, lets through."""
        guide = self._guides.get(request_id)
        return guide.count_allowed(drafts) if guide else len(drafts)

    def advance(self, updates: list[RequestUpdate]) -> None:
        """Follows the new tokens, and forgets the requests that have finished.

        Where a request had no token left because its grammar failed, its update is told the cause.
        """
        for update in updates if self._guides else ():
            if (guide := self._guides.get(update.request_id)) is None:
                continue
            if update.finish_reason is None:
                guide.advance(update.token_ids)
                continue
            if guide.fault and update.stop_reason == NO_TOKEN_LEFT:
                update.stop_reason = GRAMMAR_FAILED + guide.fault
            self.forget(update.request_id)

    def forget(self, request_id: int) -> None:
        if waiting := self._compiling.pop(request_id, None):
            waiting[1].cancel()
        if self._guides.pop(request_id, None) and not self._guides:
            self._request_of_row.clear()  # nobody keeps it up to date from here on

    def reset(self) -> None:
        """Forgets every request."""
        for request_id in [*self._compiling, *self._guides]:
            self.forget(request_id)

    def close(self) -> None:
        self.reset()
        self._worker.shutdown(wait=False)


class _GuideMaker:
    """Runs on the worker thread, which loads llguidance and the tokenizer for the first grammar."""

    def __init__(
        self, settings: EngineSettings, source: ModelSource, model: ModelDescription
    ) -> None:
        self._settings, self._source, self._vocab_size = settings, source, model.vocab_size
        self._compile: Callable[[str], LLMatcher] | None = None

    def __call__(self, sampling: SamplingSpec) -> Guide:
        from manyrail.text.grammar.guide import Guide
        from manyrail.text.grammar.matching import Compiler

        if self._compile is None:
            assets = load_assets(self._settings, self._source)
            compiler = Compiler(assets.vocabulary(), assets.tokenizer)
            self._compile = lru_cache(_NUM_REMEMBERED)(compiler)
        return Guide(self._compile(str(sampling.grammar)), sampling, self._vocab_size)
