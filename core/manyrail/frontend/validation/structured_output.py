"""Turns a request's `structured_outputs` into a grammar that is known to compile."""

import re
import secrets
import threading
from collections.abc import Callable
from functools import lru_cache
from typing import TYPE_CHECKING

from manyrail.config.engine import EngineSettings
from manyrail.frontend.params import SamplingParams
from manyrail.sdk.errors import RequestError
from manyrail.text.grammar.lark import PARAM, constraint_kind, to_lark
from manyrail.text.grammar.validated import ValidatedGrammar
from manyrail.text.model_metadata import ModelMetadata

if TYPE_CHECKING:
    from manyrail.text.grammar.sandbox import CompileResult

_CACHE_SIZE = 64
LARK_POSITION = re.compile(r"(^|at )\d+\(\d+\): ")
# By default, llguidance allows text that a grammar forces only in its canonical tokenization.
_ALLOW_ANY_TOKENIZATION = '\n%llguidance {"no_forcing": true}'


class StructuredOutputValidator:
    """Converts `structured_outputs` to a Lark grammar, and compiles it in a sandbox process.

    It is thread-safe, and starts no process until the first grammar arrives.
    """

    def __init__(self, settings: EngineSettings, model_metadata: ModelMetadata) -> None:
        self._settings = settings
        self._model_metadata = model_metadata
        self._cached_sandbox: Callable[[str], CompileResult] | None = None
        self._sandbox_lock = threading.Lock()

    def __call__(self, params: SamplingParams) -> ValidatedGrammar | None:
        """Returns the request's grammar, if any. `params` has passed `check_sampling_params`."""
        structured_outputs = params.structured_outputs
        if structured_outputs is None:
            return None
        kind = constraint_kind(structured_outputs)
        self._check_eos_is_possible(params)

        # The length is checked before converting too, so that no time goes into a huge input.
        self._check_length(kind, getattr(structured_outputs, kind))
        grammar = to_lark(structured_outputs)
        self._check_length(kind, grammar)
        if params.allowed_token_ids is not None:
            grammar += _ALLOW_ANY_TOKENIZATION

        error, compile_seconds = self._compile_in_sandbox(grammar)
        if error:
            if kind != "grammar":  # a position in generated Lark means nothing to the user
                error = LARK_POSITION.sub("", error)
            raise RequestError(f"{PARAM}.{kind} does not compile: {error}", PARAM)
        group_id = secrets.token_hex(8)
        return ValidatedGrammar(grammar, group_id, compile_seconds)

    def close(self) -> None:
        """Drops the sandbox, which stops its processes."""
        self._cached_sandbox = None

    def _check_eos_is_possible(self, params: SamplingParams) -> None:
        """Rejects whatever could mask EOS, the only token that may follow a complete grammar."""
        for name in ("ignore_eos", "min_tokens"):
            if getattr(params, name):
                raise RequestError(
                    f"{name} cannot be used with {PARAM}: the grammar decides when to end",
                    name,
                )
        self._model_metadata.require_tokenizer(PARAM)
        if not self._model_metadata.eos_token_ids:
            raise RequestError(f"{PARAM} needs an EOS token, and this model has none", PARAM)

    def _check_length(self, kind: str, text: object) -> None:
        limit = self._settings.max_grammar_length
        if isinstance(text, str) and len(text) > limit:
            raise RequestError(
                f"{PARAM}.{kind} comes to {len(text):,} characters; "
                f"max_grammar_length is {limit:,}",
                PARAM,
            )

    def _compile_in_sandbox(self, grammar: str) -> "CompileResult":
        from manyrail.text.grammar.compiler import GrammarError
        from manyrail.text.grammar.sandbox import CompileResult, GrammarSandbox

        with self._sandbox_lock:
            if self._cached_sandbox is None:
                sandbox = GrammarSandbox(
                    self._model_metadata.vocabulary(), self._settings.grammar_timeout
                )
                self._cached_sandbox = lru_cache(_CACHE_SIZE)(sandbox)
            compile_grammar = self._cached_sandbox
        try:
            return compile_grammar(grammar)
        except GrammarError as error:  # not cached: the cause may be a passing lack of memory
            return CompileResult(str(error), 0)


def error_under_field(error: RequestError, field: str) -> RequestError:
    """Rewrites an error about `structured_outputs` to name the field that the user sent.

    Tools, `response_format` and `guided_*` are all validated as `structured_outputs`.
    """
    if error.param != PARAM and PARAM not in str(error):
        return error
    message = re.sub(rf"{PARAM}(\.\w+)?", lambda _: field, str(error), count=1)
    top_level_field = field.partition(".")[0]
    return RequestError(message, top_level_field if error.param == PARAM else error.param)
