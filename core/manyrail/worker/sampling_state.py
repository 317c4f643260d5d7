"""What the sampler has to know of each running sequence, and where a step samples."""

from collections.abc import Mapping, Sequence
from functools import lru_cache

import numpy as np
from msgspec import Struct

from manyrail.sdk.step import Chunk, NewSequence, SamplingSpec
from manyrail.utils.numbers import ceil_div
from manyrail.worker.last_tokens import token_placeholder

RECORD = np.dtype(
    [
        ("temperature", np.float32),
        ("min_p", np.float32),
        ("top_k", np.int32),
        ("top_p", np.float32),
        ("stream", np.uint32, 4),  # Philox's key and counter, with the position left at 0
        ("num_logprobs", np.int32),  # -1 for none, here and below
        ("num_prompt_logprobs", np.int32),
        ("has_filter", bool),
        ("has_edits", bool),
        ("has_mask", bool),
        ("has_processors", bool),
    ]
)
"""A sequence's fixed parameters, packed so that a batch's are gathered without reading each."""


class SamplePosition(Struct, gc=False):
    """One token to sample. A chunk has one, and one more for each of its drafts."""

    chunk: Chunk
    chunk_index: int
    position: int
    """The sampled token's position in its sequence."""
    drafts: list[int]
    """The chunk's draft tokens that come before it."""

    @property
    def offset(self) -> int:
        """The index in the chunk of the token whose logits this is sampled from."""
        return self.position - 1 - self.chunk.start


def list_sample_positions(chunks: Sequence[Chunk]) -> list[SamplePosition]:
    sample_positions = []
    no_drafts: list[int] = []
    for index, chunk in enumerate(chunks):
        if not chunk.num_drafts:
            sample_positions.append(SamplePosition(chunk, index, chunk.end, no_drafts))
            continue
        first_position = chunk.end - chunk.num_drafts
        drafts = chunk.draft_token_ids
        for num_before in range(chunk.num_drafts + 1):
            position = first_position + num_before
            sample_positions.append(SamplePosition(chunk, index, position, drafts[:num_before]))
    return sample_positions


class OutputTracker:
    """Learns a sequence's output from its chunks.

    A sampled token may be discarded, and a draft rejected. Those that stand come back as inputs.
    """

    def __init__(self, sequence: NewSequence) -> None:
        self.num_tokens = len(sequence.token_ids)
        """Those that are known to stand, with the prompt."""
        self.drafts: list[int] = []
        """The last chunk's."""

    def advance(self, chunk: Chunk) -> list[int]:
        """The output tokens that the sequence's next chunk reveals. One may be a placeholder."""
        if not chunk.token_ids:
            self.num_tokens += 1
            return [token_placeholder(chunk.row)]
        # If this chunk starts past the known tokens, the gap is the last chunk's accepted drafts.
        num_accepted = max(0, chunk.start - self.num_tokens)
        num_repeated = max(0, self.num_tokens - chunk.start)
        num_real = len(chunk.token_ids) - chunk.num_drafts
        token_ids = self.drafts[:num_accepted] + chunk.token_ids[num_repeated:num_real]
        self.num_tokens += len(token_ids)
        self.drafts = chunk.token_ids[num_real:]
        return token_ids


class TokenBiases:
    """What to add to some of one row's logits. It equals only itself, which is quick to check."""

    def __init__(self, bias_of_token: Mapping[int, float]) -> None:
        self.token_ids = np.fromiter(bias_of_token.keys(), np.int32)
        self.values = np.fromiter(bias_of_token.values(), np.float32)


def join_biases(biases_of_row: Mapping[int, TokenBiases]) -> list[np.ndarray]:
    """The row, the token id and the value of each bias."""
    parts = biases_of_row.values()
    rows = np.fromiter(biases_of_row.keys(), np.int32)
    return [
        rows.repeat([len(part.token_ids) for part in parts]),
        np.concatenate([part.token_ids for part in parts]),
        np.concatenate([part.values for part in parts]),
    ]


class SamplingState:
    """One sequence's sampling parameters, and its history if the host needs that."""

    def __init__(self, sequence: NewSequence, vocab_size: int) -> None:
        spec = sequence.sampling
        self.spec = spec
        self.needs_history = spec.needs_history
        self.allowed_mask = None
        if spec.allowed_token_ids is not None:
            self.allowed_mask = _bitmask(tuple(spec.allowed_token_ids), vocab_size)

        num_prompt_tokens = sequence.num_prompt_tokens
        self.prompt_token_ids: tuple[int, ...] = ()
        if spec.processors:
            self.prompt_token_ids = tuple(sequence.token_ids[:num_prompt_tokens])
        self.output_token_ids = sequence.token_ids[num_prompt_tokens:] if self.needs_history else []
        self._tracker = OutputTracker(sequence)

        # A bias comes before the penalties, so `PenaltyStates` adds it where there are any.
        self._bias = {} if spec.has_penalties else spec.logit_bias
        self._first_stop_position = num_prompt_tokens + spec.min_tokens
        self._stop_token_ids = list(spec.eos_token_ids | spec.stop_token_ids)
        self._banned: list[int] = []
        self._edits = TokenBiases(self._bias) if self._bias else None
        has_edits = bool(self._bias or spec.min_tokens or spec.bad_token_sequences)
        self.record = pack_record(spec, has_edits)

    def update(self, chunk: Chunk) -> None:
        """Follows the sequence's next chunk."""
        if self.needs_history:
            self.output_token_ids += self._tracker.advance(chunk)

    def logit_edits(self, sample_pos: SamplePosition) -> TokenBiases | None:
        """The bias and bans at a sample position: the same object, until they change."""
        banned = self._stop_token_ids if sample_pos.position < self._first_stop_position else []
        if self.spec.bad_token_sequences:
            banned = banned + self._ends_of_bad_words(sample_pos.drafts)
        if banned != self._banned:
            bias_of_token = self._bias | dict.fromkeys(banned, -np.inf)
            self._edits = TokenBiases(bias_of_token) if bias_of_token else None
            self._banned = banned
        return self._edits

    def _ends_of_bad_words(self, drafts: list[int]) -> list[int]:
        """The tokens that would complete one."""
        token_ids = []
        for *prefix, last in self.spec.bad_token_sequences:
            if prefix:
                recent = self.output_token_ids[-len(prefix) :] + drafts
                if recent[-len(prefix) :] != prefix:
                    continue
            token_ids.append(last)
        return token_ids


def pack_record(spec: SamplingSpec, has_edits: bool = False) -> bytes:
    """One `RECORD`."""
    seed_high, seed_low = divmod(spec.seed, 2**32)
    fields = (
        spec.temperature,
        spec.min_p,
        spec.top_k,
        spec.top_p,
        (seed_low, seed_high, 0, spec.sample_index),
        -1 if spec.num_logprobs is None else spec.num_logprobs,
        -1 if spec.num_prompt_logprobs is None else spec.num_prompt_logprobs,
        spec.temperature > 0 and bool(spec.min_p or spec.top_k or spec.top_p < 1),
        has_edits,
        spec.allowed_token_ids is not None,
        bool(spec.processors),
    )
    return np.array(fields, RECORD).tobytes()


@lru_cache(maxsize=1)  # a request's samples arrive in a row, and share one mask
def _bitmask(token_ids: tuple[int, ...], vocab_size: int) -> np.ndarray:
    allowed = np.zeros(32 * ceil_div(vocab_size, 32), bool)
    allowed[list(token_ids)] = True
    return np.packbits(allowed, bitorder="little").view(np.int32)
