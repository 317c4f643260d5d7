"""The outputs of a request, as `LLM` and `AsyncLLM` return them."""

from dataclasses import dataclass, field

from manyrail.sdk.scheduling import FinishReason
from manyrail.text.tools.output_parser import ToolCall


@dataclass(frozen=True, slots=True)
class Logprob:
    """The log probability of one token at one position."""

    logprob: float
    rank: int
    """1 for the most likely token."""
    decoded_token: str | None


PositionLogprobs = dict[int, Logprob]
"""The logprobs at one position, by token id: the actual token first, then the top tokens."""


@dataclass
class CompletionOutput:
    """One of a request's `n` completions."""

    index: int
    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    cumulative_logprob: float | None = None
    logprobs: list[PositionLogprobs] | None = None
    finish_reason: FinishReason | None = None
    stop_reason: int | str | None = None
    """The stop string or stop token that ended it, or the message if `finish_reason` is "error"."""
    reasoning: str | None = None
    """The reasoning content, which `text` omits. Set in chat, where a reasoning parser applies."""
    tool_calls: list[ToolCall] = field(default_factory=list)
    """The parsed tool calls, which `text` omits. Set in chat with a `tool_choice`."""

    def finished(self) -> bool:
        return self.finish_reason is not None


@dataclass
class RequestMetrics:
    """A request's timestamps, from `time.monotonic`."""

    arrival_time: float
    first_scheduled_time: float | None = None
    first_token_time: float | None = None
    last_token_time: float | None = None
    finished_time: float | None = None


@dataclass
class RequestOutput:
    """The output of one request: its prompt and its `n` completions."""

    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    prompt_logprobs: list[PositionLogprobs | None] | None
    """The first entry is None: nothing predicts the first token."""
    outputs: list[CompletionOutput]
    finished: bool
    metrics: RequestMetrics
    num_cached_tokens: int


@dataclass
class BeamSearchSequence:
    """One result of a beam search."""

    tokens: list[int]
    """The prompt's token ids and then the new ones, with any EOS."""
    logprobs: list[PositionLogprobs]
    """The top tokens at each new position."""
    cum_logprob: float
    text: str | None
    """The text of `tokens`, if there is a tokenizer."""
    finish_reason: str


@dataclass
class BeamSearchOutput:
    """The best sequences for one prompt, best first."""

    sequences: list[BeamSearchSequence]
