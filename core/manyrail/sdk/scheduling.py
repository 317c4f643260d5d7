"""The requests that a scheduler takes, and the updates that it gives."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from time import monotonic
from typing import Literal

import msgspec

from manyrail.sdk.images import ImageSpan, ImageTile
from manyrail.sdk.step import Adapter, PoolingSpec, SamplingSpec, TokenLogprobs

FinishReason = Literal["stop", "length", "abort", "error"]


@dataclass(frozen=True, slots=True, kw_only=True)
class ThinkingBudget:
    """A limit on a sequence's reasoning, and the tokens that are forced when it is reached."""

    max_tokens: int
    reasoning_parser: str
    """The name of the reasoning's format."""
    starts_in_reasoning: bool
    end_token_ids: tuple[int, ...]
    answer_header_token_ids: tuple[int, ...] = ()
    """Forced as well, if the model goes back to reasoning."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Request:
    """One sequence to generate. A user's request with `n` samples becomes `n` of these."""

    request_id: int
    """Unique among the engine's unfinished sequences."""
    prompt_token_ids: list[int]
    """The whole prompt."""
    max_tokens: int
    """The most tokens to generate."""
    sampling: SamplingSpec = field(default_factory=SamplingSpec)
    """Its sampling parameters, checked and tokenized."""
    priority: int = 0
    """The `priority` that the user gave. Under the policy of that name, lower runs first."""
    cache_salt: str | None = ""
    """Blocks are shared only among requests with the same salt. None shares nothing."""
    adapter: Adapter | None = None
    """Its LoRA adapter, or None for the base model."""
    cache_breakpoints: tuple[int, ...] = ()
    """The lengths of prefixes of the prompt that other requests are likely to share."""
    image_spans: tuple[ImageSpan, ...] = ()
    """Where the prompt has images, in order."""
    image_tiles: dict[bytes, ImageTile] = field(default_factory=dict)
    """Their pixels, by digest."""
    pooling: PoolingSpec | None = None
    """Set for a pooling model, which ends the request with a vector and samples nothing."""
    input_index: int = 0
    """Its place among the inputs of a pooling call. Calls of one priority take turns by it."""
    thinking_budget: ThinkingBudget | None = None
    """The limit on its reasoning, if it has one."""


class RequestUpdate(msgspec.Struct, array_like=True, gc=False):
    """What a step added to a request. Updates may share their lists, so nobody changes one."""

    request_id: int
    token_ids: list[int] = []
    logprobs: list[TokenLogprobs] = []
    prompt_logprobs: list[TokenLogprobs] = []
    """Sent whole, with the first token."""
    finish_reason: FinishReason | None = None
    stop_reason: int | str | None = None
    num_cached_tokens: int = 0
    scheduled_time: float = 0.0
    """When the request first ran, by `time.monotonic`."""
    time: float = msgspec.field(default_factory=monotonic)
    """When the step ended, which may be a moment before the frontend hears of it."""
    pooled: bytes = b""
    """A pooling model's float32 vector."""


class SchedulerStats(msgspec.Struct, frozen=True):
    """The scheduler's load now, and its counts since it started."""

    num_running: int = 0
    num_waiting: int = 0
    cache_usage: float = 0.0
    """The share of blocks that requests hold, in the fullest cache group."""
    num_queried_tokens: int = 0
    num_cached_tokens: int = 0
    num_preemptions: int = 0
    num_drafts: int = 0
    """Runs of draft tokens that were verified."""
    num_draft_tokens: int = 0
    num_accepted_tokens: int = 0
    num_restored_tokens: int = 0
    """Tokens whose blocks were swapped in from host memory."""
    num_accepted_tokens_per_pos: tuple[int, ...] = ()
    """`num_accepted_tokens` by position in the draft, up to the last position that has any."""


SchedulingPolicy = Callable[[Request], float]
"""A request's priority. Lower runs first and is preempted last; ties go by arrival."""
