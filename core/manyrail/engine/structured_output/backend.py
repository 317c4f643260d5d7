"""The llguidance backend. It imports llguidance and loads the tokenizer on first use."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import TYPE_CHECKING

from manyrail.config.engine import EngineSettings
from manyrail.engine.lazy_metadata import LazyModelMetadata
from manyrail.sdk.step import SamplingSpec

if TYPE_CHECKING:
    import tokenizers
    from llguidance import LLMatcher

    from manyrail.text.grammar.compiler import GrammarCompiler, Vocabulary
    from manyrail.text.grammar.matcher import GrammarMatcher
    from manyrail.text.grammar.subprocess_matcher import (
        MaskResult,
        MatcherProcessPool,
        SubprocessMatcher,
    )


class GuidanceBackend:
    """Compiles grammars and creates matchers for one model's vocabulary."""

    def __init__(self, settings: EngineSettings, metadata: LazyModelMetadata) -> None:
        self._settings = settings
        self._metadata = metadata
        self._tokenizer_lock = threading.Lock()
        self._vocabulary_and_tokenizer: tuple[Vocabulary, tokenizers.Tokenizer] | None = None
        self._compiler: GrammarCompiler | None = None
        self._pool: MatcherProcessPool | None = None

    def compile_grammar(self, lark: str) -> LLMatcher:
        """Compiles a grammar for use in the step loop. Runs on `GrammarCache`'s thread only."""
        from manyrail.text.grammar.compiler import STEP_LOOP_LIMITS, GrammarCompiler

        if self._compiler is None:
            vocabulary, tokenizer = self._load_tokenizer()
            self._compiler = GrammarCompiler(vocabulary, tokenizer, STEP_LOOP_LIMITS)
        return self._compiler.compile(lark)

    def new_matcher(self, initial_matcher: LLMatcher, sampling: SamplingSpec) -> GrammarMatcher:
        """Creates one sequence's matcher from a result of `compile_grammar`."""
        from manyrail.text.grammar.matcher import GrammarMatcher

        assert self._compiler
        return GrammarMatcher(initial_matcher, sampling, self._compiler)

    def new_subprocess_matcher(
        self, lark: str, sampling: SamplingSpec, on_result: Callable[[MaskResult], None]
    ) -> SubprocessMatcher:
        from manyrail.text.grammar.subprocess_matcher import MatcherProcessPool, SubprocessMatcher

        if self._pool is None:
            timeout = self._settings.grammar_mask_timeout
            self._pool = MatcherProcessPool(self._load_tokenizer, timeout)
        return SubprocessMatcher(self._pool, lark, sampling, on_result)

    def close(self) -> None:
        if self._pool is not None:
            self._pool.close()

    def _load_tokenizer(self) -> tuple[Vocabulary, tokenizers.Tokenizer]:
        with self._tokenizer_lock:
            if self._vocabulary_and_tokenizer is None:
                model_metadata = self._metadata.load()
                vocabulary = model_metadata.vocabulary()
                tokenizer = model_metadata.require_tokenizer("a grammar").backend
                self._vocabulary_and_tokenizer = (vocabulary, tokenizer)
            return self._vocabulary_and_tokenizer
