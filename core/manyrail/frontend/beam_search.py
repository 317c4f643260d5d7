"""Beam search, as a series of one-token requests that share their prefixes in the KV cache."""

import heapq
import secrets
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from manyrail.frontend.input_processor import InputProcessor
from manyrail.frontend.output_processor import RequestState
from manyrail.frontend.outputs import (
    BeamSearchOutput,
    BeamSearchSequence,
    PositionLogprobs,
    RequestOutput,
)
from manyrail.frontend.params import BeamSearchParams, SamplingParams
from manyrail.frontend.validation.fields import (
    check_bool,
    check_integer,
    check_number,
    raise_invalid,
)
from manyrail.sdk.errors import EngineError, RequestError
from manyrail.text.model_metadata import ModelMetadata

_CANDIDATES_PER_BEAM = 2  # times the width, so that enough are left when some are EOS
_MAX_LENGTH_PENALTY = 32  # a length to this power is still a finite float


@dataclass(frozen=True, slots=True)
class _Beam:
    """The tokens after the prompt, and the top logprobs that each was chosen from."""

    token_ids: tuple[int, ...] = ()
    logprobs: tuple[PositionLogprobs, ...] = ()
    cum_logprob: float = 0.0

    def extended(self, token_id: int, position: PositionLogprobs) -> "_Beam":
        cum_logprob = self.cum_logprob + position[token_id].logprob
        return _Beam((*self.token_ids, token_id), (*self.logprobs, position), cum_logprob)


def check_beam_search_params(params: object) -> BeamSearchParams:
    """Returns a validated copy."""
    if not isinstance(params, BeamSearchParams):
        raise_invalid("params", "a BeamSearchParams", params)
    return BeamSearchParams(
        beam_width=check_integer("beam_width", params.beam_width, low=1),
        max_tokens=check_integer("max_tokens", params.max_tokens, low=1),
        ignore_eos=check_bool("ignore_eos", params.ignore_eos),
        length_penalty=check_number(
            "length_penalty", params.length_penalty, -_MAX_LENGTH_PENALTY, _MAX_LENGTH_PENALTY
        ),
        skip_special_tokens=check_bool("skip_special_tokens", params.skip_special_tokens),
    )


def step_params(beam_width: int, vocab_size: int, max_logprobs: int) -> SamplingParams:
    """Returns the parameters of a request that scores one beam's next tokens."""
    num_logprobs = min(_CANDIDATES_PER_BEAM * beam_width, vocab_size)
    if num_logprobs > max_logprobs:
        raise RequestError(
            f"a beam_width of {beam_width} needs max_logprobs to be {num_logprobs}, "
            f"but it is {max_logprobs}",
            "beam_width",
        )
    return SamplingParams(temperature=0, max_tokens=1, logprobs=num_logprobs, detokenize=False)


class BeamSearch:
    """The search for one prompt. `prompt` is its request with `step_params`, which never runs."""

    def __init__(
        self,
        prompt: RequestState,
        params: BeamSearchParams,
        model_metadata: ModelMetadata,
        max_model_len: int,
    ) -> None:
        (request,) = prompt.requests
        if request.cache_salt is None:  # without prefix caching, beams still share with each other
            prompt.requests = [replace(request, cache_salt=secrets.token_hex(16))]
        self.prompt = prompt
        self.beams = [_Beam()]
        """The unfinished beams, likeliest first. None are left once the search has ended."""
        self._finished: list[_Beam] = []  # best first
        self._params = params
        self._tokenizer = model_metadata.tokenizer
        self._eos_token_ids = frozenset() if params.ignore_eos else model_metadata.eos_token_ids
        self._max_tokens = min(params.max_tokens, max_model_len - len(request.prompt_token_ids))

    def advance(self, positions: Sequence[PositionLogprobs]) -> None:
        """Extends the beams by a token, given the top logprobs after each."""
        finished = list(self._finished)
        candidates = []
        for beam, position in zip(self.beams, positions, strict=True):
            for token_id, entry in position.items():
                if token_id in self._eos_token_ids:
                    finished.append(beam.extended(token_id, position))
                else:
                    candidates.append((beam.cum_logprob + entry.logprob, beam, token_id, position))

        width = self._params.beam_width
        best = heapq.nlargest(width, candidates, key=lambda candidate: candidate[0])
        self.beams = [beam.extended(token_id, position) for _, beam, token_id, position in best]
        if self.beams and len(self.beams[0].token_ids) == self._max_tokens:
            finished += self.beams
            self.beams = []
        self._finished = heapq.nlargest(width, finished, key=self._score)
        if self.beams and not self._may_improve(self.beams[0]):
            self.beams = []

    def output(self) -> BeamSearchOutput:
        return BeamSearchOutput([self._to_sequence(beam) for beam in self._finished])

    def _score(self, beam: _Beam, length: int | None = None) -> float:
        length = length or len(beam.token_ids)
        return float(beam.cum_logprob / length**self._params.length_penalty)

    def _may_improve(self, beam: _Beam) -> bool:
        """Whether the beam could enter the results, if all its further tokens were certain."""
        if len(self._finished) < self._params.beam_width:
            return True
        best_score = max(self._score(beam), self._score(beam, self._max_tokens))
        return best_score > self._score(self._finished[-1])

    def _to_sequence(self, beam: _Beam) -> BeamSearchSequence:
        tokens = [*self.prompt.output.prompt_token_ids, *beam.token_ids]
        text = None
        if self._tokenizer is not None:
            text = self._tokenizer.backend.decode(tokens, self._params.skip_special_tokens)
        finish_reason = "stop" if tokens[-1] in self._eos_token_ids else "length"
        return BeamSearchSequence(
            tokens, list(beam.logprobs), beam.cum_logprob, text, finish_reason
        )


def run_beam_searches(
    searches: Sequence[BeamSearch],
    input_processor: InputProcessor,
    run_requests: Callable[[list[RequestState]], object],
) -> Iterator[int]:
    """Steps the searches to their end, with all their beams in one batch.

    After each step it yields how many have just ended.
    """
    while searches:
        states_by_search = [
            [
                input_processor.continue_prompt(search.prompt, beam.token_ids)
                for beam in search.beams
            ]
            for search in searches
        ]
        run_requests([state for states in states_by_search for state in states])
        for search, states in zip(searches, states_by_search, strict=True):
            search.advance([_next_logprobs(state.output) for state in states])
        unfinished = [search for search in searches if search.beams]
        yield len(searches) - len(unfinished)
        searches = unfinished


def _next_logprobs(output: RequestOutput) -> PositionLogprobs:
    (completion,) = output.outputs
    if not completion.logprobs:
        raise EngineError(f"a beam failed: {completion.stop_reason}")
    return completion.logprobs[0]
