"""The interfaces of the scheduler and the block pool, and the data that they take and give."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from time import monotonic
from typing import Literal

import msgspec

from manyrail.sdk.images import ImageSpan, ImageTile
from manyrail.sdk.step import (
    Adapter,
    PoolingSpec,
    SamplingSpec,
    StepPlan,
    StepResult,
    TokenLogprobs,
)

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
    prompt_token_ids: list[int]
    max_tokens: int
    sampling: SamplingSpec = field(default_factory=SamplingSpec)
    priority: int = 0
    cache_salt: str | None = ""
    """Blocks are shared only among requests with the same salt. None shares nothing."""
    adapter: Adapter | None = None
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


class RequestUpdate(msgspec.Struct, array_like=True):
    """What a step added to a request."""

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


class Scheduler(ABC):
    """Decides which tokens each step computes."""

    @abstractmethod
    def add(self, request: Request) -> None: ...

    @abstractmethod
    def abort(self, request_id: int) -> None:
        """Ends a request, which gets no further update. Unknown ids are ignored."""

    @abstractmethod
    def schedule(self) -> StepPlan | None:
        """The next step, or None if nothing can run now. Earlier steps may still be in flight."""

    @abstractmethod
    def update(self, result: StepResult) -> list[RequestUpdate]:
        """Takes the result of the oldest step in flight."""

    @abstractmethod
    def has_work(self) -> bool:
        """Whether any request is unfinished, or any step in flight."""

    @abstractmethod
    def reset_prefix_cache(self) -> None: ...

    @abstractmethod
    def stats(self) -> SchedulerStats: ...


class BlockPool(ABC):
    """Hands out one cache group's block ids, and finds blocks by the hash of their content."""

    num_blocks: int

    @property
    @abstractmethod
    def num_free(self) -> int:
        """Blocks that no request holds, whether or not they are cached."""

    @abstractmethod
    def is_free(self, block: int) -> bool: ...

    @abstractmethod
    def allocate(self, count: int) -> list[int]:
        """Takes free blocks, evicting cached ones if need be."""

    @abstractmethod
    def acquire(self, blocks: Iterable[int]) -> None:
        """Adds a reference to each of these cached blocks."""

    @abstractmethod
    def release(self, blocks: Iterable[int]) -> None:
        """Drops a reference to each block. The first to be freed are the first to be evicted."""

    @abstractmethod
    def cache(self, block: int, block_hash: bytes) -> None:
        """Enters a full block in the prefix cache, unless another already has that hash."""

    @abstractmethod
    def find(self, block_hash: bytes) -> int | None: ...

    @abstractmethod
    def evict(self, blocks: Iterable[int] | None = None) -> None:
        """Drops these blocks, or all, from the prefix cache."""
