"""How a plugin decides what each step computes."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import ClassVar, Literal, Protocol

from manyrail.sdk.scheduling import Request

SchedulerFeature = Literal[
    "speculation",
    "lora",
    "images",
    "pooling",
    "sliding_window",
    "recurrent_state",
    "host_cache",
    "steps_in_flight",
    "pipeline_parallel",
]
"""What an engine may need of a scheduler. The `SequenceManager` does the work; a scheduler that
lists a feature promises to allow for it:

- `speculation`: it calls `propose_drafts`, and a decode may then have several tokens.
- `lora`: `admit` may fail for want of an adapter slot, which only the end of others will free.
- `images`: a chunk may stop short of an image, or be empty, until a later step has room for it.
- `pooling`: a request ends with its prompt, and has no output tokens.
- `sliding_window`: a sequence frees blocks as it advances, and may be longer than the cache.
- `recurrent_state`: `admit` may fail for want of a state block.
- `host_cache`: a preempted sequence may resume where it stopped.
- `steps_in_flight`: `schedule` is called before earlier steps have finished. Without this feature
  the engine waits for each step. It refuses to start if it needs any other that is not listed.
- `pipeline_parallel`: a sequence gets no chunk until its last sampled token has left the pipeline.
"""


class Sequence(Protocol):
    """A request in the engine. It is hashable, and only the engine changes it."""

    @property
    def request(self) -> Request:
        """What was asked for."""

    @property
    def num_tokens(self) -> int:
        """The length of its prompt, plus `num_output_tokens`."""

    @property
    def num_output_tokens(self) -> int:
        """The tokens that finished steps have generated."""

    @property
    def num_schedulable_tokens(self) -> int:
        """While it runs, the most tokens that its next chunk could have.

        That is the rest of its prompt, or one token and any drafts. It is 0 while the sequence
        waits for a step in flight, or for its grammar.
        """


class SequenceManager(ABC):
    """The engine's KV cache manager, with the rows, LoRA slots and image cache that go with it.

    A scheduler builds a step by calling it. A sequence is *waiting* until `admit`, and *running*
    until it ends or is preempted. The manager allocates, shares and frees blocks, applies each
    step's results, and keeps every step within the engine's limits, so that no order of calls can
    change a request's output.

    `admit`, `extend`, `preempt`, `propose_drafts` and `schedule_default` may be called only from
    `Scheduler.schedule`.
    """

    @property
    @abstractmethod
    def token_budget(self) -> int:
        """The tokens that the step being built still has room for."""

    @property
    @abstractmethod
    def cache_usage(self) -> float:
        """The share of blocks that sequences hold, from 0 to 1, in the fullest cache group."""

    @abstractmethod
    def running(self) -> list[Sequence]:
        """A new list of the running sequences, by the scheduling policy and then by arrival."""

    @abstractmethod
    def waiting(self) -> list[Sequence]:
        """A new list of the sequences that may be admitted, in the same order.

        It leaves out those that wait for their grammar or for a shared prefix, and preempted ones
        that a step in flight still uses.
        """

    @abstractmethod
    def num_cached_tokens(self, sequence: Sequence) -> int:
        """How many leading tokens the prefix cache would spare a waiting sequence now."""

    @abstractmethod
    def admit(self, sequence: Sequence, max_tokens: int | None = None) -> int:
        """Starts a waiting sequence, and adds its first chunk to the step. Returns its length.

        The chunk begins after the cached prefix, and is cut to `max_tokens` and `token_budget`.
        Returns 0, and starts nothing, unless there is a row for the sequence and room in the cache
        for all of its tokens. It also returns 0 if a running sequence is computing the same prefix;
        this one is then left out of `waiting` until that is cached. One that is left out gets 0,
        and one that is running or has ended is a ValueError.
        """

    @abstractmethod
    def extend(self, sequence: Sequence, max_tokens: int | None = None) -> int:
        """Adds a running sequence's next chunk to the step, and returns its length.

        The chunk is cut to `max_tokens`, `token_budget` and the free blocks. Returns 0 if that
        leaves nothing, if the sequence has a chunk in this step already, or if it is not running.
        """

    @abstractmethod
    def lacks_blocks(self, sequence: Sequence) -> bool:
        """Whether a running sequence cannot advance until some sequence is preempted or ends.

        It is False while a step in flight will free blocks, and for one that is not running.
        """

    @abstractmethod
    def preempt(self, sequence: Sequence) -> None:
        """Stops a running sequence. Once no step uses it, it frees its blocks and waits again.

        It keeps its output. What has left the prefix cache by its next `admit` is computed again.
        """

    @abstractmethod
    def propose_drafts(self) -> None:
        """Gives decoding sequences their draft tokens, if speculative decoding is on.

        Call it before the step's first chunk is added.
        """

    @abstractmethod
    def schedule_default(self, max_tokens: int | None = None) -> None:
        """Builds the whole step as the default scheduler does, with at most `max_tokens`.

        That proposes drafts, extends the running sequences in order, preempts from the end of that
        order, and admits with the budget that is left. The step must have no chunk yet,
        though `preempt` may come first. Nothing can be added or preempted afterwards.
        """


class Scheduler:
    """Decides which tokens each step computes. As it stands, it is the default scheduler.

    A subclass overrides `schedule`, to build each step itself or to wrap the default. Each replica
    makes one in its engine's process, and a new one after an interrupted step. Its methods are
    called from one thread, and every request waits for them.

    Every request must end in time, even while others of its priority keep arriving.
    """

    features: ClassVar[frozenset[SchedulerFeature]] = frozenset()
    """What it supports. One that only wraps the default may list them all."""

    manager: SequenceManager
    """The sequences and the cache that it schedules."""

    def __init__(self, manager: SequenceManager) -> None:
        """Keeps `manager` as `self.manager`."""
        self.manager = manager

    def add(self, sequence: Sequence) -> None:
        """Hears of a new sequence, which is waiting. An exception ends only it, with `error`."""

    def remove(self, sequence: Sequence) -> None:
        """Hears, once, that a sequence which `add` accepted has finished or was aborted."""

    def schedule(self) -> None:
        """Builds the next step, by calling the manager. The engine runs it if it has any chunk.

        It may leave the step empty while another is in flight. An exception stops the engine, with
        a `PlatformError`. So do 100 empty steps in a row while nothing else could end the wait, and
        10,000 preemptions without a new token.
        """
        self.manager.schedule_default()
