"""What passes between the scheduler and the workers in a step: plain data, ready to be sent.

What every step makes anew is a `Struct`, whose constructor runs no Python. Those that it makes
for each sequence are in no cycle, so they are hidden from the garbage collector.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from msgspec import Struct

from manyrail.sdk.images import EncoderPlan, ImageSpan

if TYPE_CHECKING:
    import numpy as np

ChunkMasks = dict[int, "np.ndarray"]
"""Grammar bitmasks by chunk index. A chunk's array has a row for each token that it samples."""

NO_TOKEN_LEFT = "no token could be sampled: the logits are not finite, or every token is ruled out"
GRAMMAR_FAILED = "the grammar failed: "
"""The prefix of `stop_reason` when a request fails in its grammar."""


@dataclass(frozen=True, slots=True, kw_only=True)
class SamplingSpec:
    """How one sequence samples: `SamplingParams`, checked and tokenized."""

    temperature: float = 0.0
    min_p: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    seed: int = 0
    sample_index: int = 0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: dict[int, float] = field(default_factory=dict)
    allowed_token_ids: list[int] | None = None
    bad_token_sequences: list[list[int]] = field(default_factory=list)
    eos_token_ids: frozenset[int] = frozenset()
    stop_token_ids: frozenset[int] = frozenset()
    min_tokens: int = 0
    num_logprobs: int | None = None
    num_prompt_logprobs: int | None = None
    grammar: str | None = None
    """In Lark's syntax, as llguidance reads it."""
    processors: list[tuple[str, str]] = field(default_factory=list)
    """Each logits processor's name, and its keyword arguments as JSON."""
    grammar_group_id: str = ""
    """Sequences with the same id, the samples of one request, share a time budget for masks."""
    grammar_compile_seconds: float = 0.0

    @property
    def has_penalties(self) -> bool:
        return bool(self.presence_penalty or self.frequency_penalty or self.repetition_penalty != 1)

    @property
    def needs_history(self) -> bool:
        """Whether each sampled token must reach the host before the next can be sampled."""
        return bool(self.bad_token_sequences or self.grammar or self.processors)


@dataclass(frozen=True, slots=True, kw_only=True)
class PoolingSpec:
    """How a pooling model reads one prompt."""

    num_second_segment_tokens: int = 0
    """So many of its last tokens have the token type 1: a pair's second text."""
    num_unpooled_tokens: int = 0
    """So many of its first tokens are left out of the pooling."""


@dataclass(frozen=True, slots=True)
class Adapter:
    """A LoRA adapter that has been found to fit the model."""

    name: str
    folder: str
    digest: str
    """A hash of its content. It identifies the adapter, since names are not unique."""


@dataclass(frozen=True, slots=True)
class NewSequence:
    """A sequence that starts to run, for the first time or after preemption."""

    row: int
    """Its index in the model runner's per-sequence state. Chunks name it by that."""
    token_ids: list[int]
    num_prompt_tokens: int
    sampling: SamplingSpec
    request_id: int = -1
    adapter: Adapter | None = None
    adapter_slot: int = -1
    """The LoRA slot to hold the adapter. No step in flight needs that slot's earlier contents."""
    image_spans: tuple[ImageSpan, ...] = ()
    pooling: PoolingSpec | None = None


class ChunkStates(Struct, frozen=True):
    """The state blocks that a chunk reads and writes. See `StateBatch`."""

    source: int
    targets: dict[int, int]
    """By position: the number of the sequence's tokens that the state has seen."""


class Chunk(Struct, frozen=True, gc=False):
    """The tokens of one sequence that a step computes: part of a prefill, or a decode.

    Chunks may share their lists, so nobody changes one.
    """

    row: int
    start: int
    """The position of its first token."""
    token_ids: list[int]
    """Empty if steps overlap and the input, the last sampled token, is still on the device."""
    new_blocks: list[list[int]]
    """For each cache group, the blocks to append to the row's table.

    Entries that a sliding window has passed stay in the table, but are no longer the row's own.
    """
    should_sample: bool
    """Whether the chunk reaches the sequence's end, so that its sampled token is kept."""
    prompt_logprob_token_ids: list[int]
    """The prompt tokens that follow the chunk's tokens, when their logprobs are wanted."""
    num_drafts: int = 0
    """This many of the last tokens are drafts. A token is sampled for each, and one more."""
    states: ChunkStates | None = None
    """None unless the model has recurrent layers."""

    @property
    def draft_token_ids(self) -> list[int]:
        return self.token_ids[len(self.token_ids) - self.num_drafts :]

    @property
    def num_tokens(self) -> int:
        return len(self.token_ids) or 1

    @property
    def end(self) -> int:
        return self.start + (len(self.token_ids) or 1)


@dataclass(frozen=True, slots=True)
class BlockSwap:
    """Copies one block of a cache group to a slot in host memory, or back."""

    group: int
    """Recurrent states come after the paged groups."""
    block: int
    slot: int
    to_host: bool


@dataclass(frozen=True, slots=True)
class BlockCopy:
    """Copies one block of a cache group to another, on the device."""

    group: int
    source: int
    target: int


class StepPlan(Struct, frozen=True):
    """The scheduler's output: one forward pass. Plans run in the order in which they were made."""

    new_sequences: list[NewSequence]
    chunks: list[Chunk]
    swaps: list[BlockSwap] = []
    """To be made in this order, before the pass."""
    copies: list[BlockCopy] = []
    """To be made after the swaps, and before the pass."""
    encoder: EncoderPlan | None = None


@dataclass(frozen=True, slots=True)
class DraftPlan:
    """Asks the MTP head for drafts, for sequences that have no step in flight."""

    rounds: list[list[Chunk]]
    """Each is like a step of decodes, and gives each of its sequences one draft more.

    The first has their last tokens. A later one takes the drafts of the one before, on the device,
    and has a prefix of that one's sequences.
    """
    swaps: list[BlockSwap]
    """To be made in this order, before the first round."""


@dataclass(frozen=True, slots=True)
class TokenLogprobs:
    """A token's logprob and rank, and the likeliest tokens at its position."""

    token_id: int
    logprob: float
    rank: int
    top_token_ids: list[int]
    top_logprobs: list[float]


class ChunkResult(Struct, gc=False):
    """The output of one chunk."""

    token_ids: list[int] = []
    """The accepted drafts and one token more. Empty in mid-prompt, or after an error."""
    logprobs: list[TokenLogprobs] = []
    prompt_logprobs: list[TokenLogprobs] = []
    error: str | None = None
    """Why there is no token. What the request put in the cache is then not trusted."""
    pooled: bytes = b""
    """A pooling model's float32 vector, in place of a token."""


class StepResult(Struct, frozen=True):
    """The results of a plan's chunks, in their order."""

    chunks: list[ChunkResult]
