"""What the sampler has to know of each running sequence, and where a step samples."""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from msgspec import Struct

from manyrail.sdk.step import Chunk, NewSequence
from manyrail.utils.numbers import ceil_div
from manyrail.worker.shapes import pad

_UNSEEN = -1  # the count of a token that is in neither the prompt nor the output


class SamplePosition(Struct):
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
    for index, chunk in enumerate(chunks):
        first_position = chunk.end - chunk.num_drafts
        drafts = chunk.draft_token_ids
        for num_before in range(chunk.num_drafts + 1):
            position = first_position + num_before
            sample_positions.append(SamplePosition(chunk, index, position, drafts[:num_before]))
    return sample_positions


class SequenceEdits(NamedTuple):
    """One sample position's part of the sdk's `LogitEdits`."""

    token_ids: np.ndarray
    bias: np.ndarray
    repetition: np.ndarray
    penalty: np.ndarray


class SamplingState:
    """One sequence's sampling parameters, and its history if they depend on that."""

    def __init__(self, sequence: NewSequence, vocab_size: int) -> None:
        spec = sequence.sampling
        self.spec = spec
        self.needs_history = spec.needs_history
        self.has_bias_bans_or_penalties = bool(
            spec.logit_bias or spec.min_tokens or spec.has_penalties or spec.bad_token_sequences
        )
        self.allowed_mask = None
        if spec.allowed_token_ids is not None:
            self.allowed_mask = _bitmask(tuple(spec.allowed_token_ids), vocab_size)

        self._num_prompt_tokens = sequence.num_prompt_tokens
        prompt = sequence.token_ids[: sequence.num_prompt_tokens]
        self.prompt_token_ids = tuple(prompt) if spec.processors else ()
        self.output_token_ids: list[int] = []
        self._drafts: list[int] = []

        # How often each token is in the output. Biased tokens come first, in the order of `_bias`.
        self._counts = dict.fromkeys(spec.logit_bias, _UNSEEN)
        self._bias = list(spec.logit_bias.values())
        if spec.repetition_penalty != 1:  # the only penalty that also looks at the prompt
            self._counts |= dict.fromkeys(prompt, 0)
        if self.needs_history:
            self._extend_history(0, sequence.token_ids)

    def update(self, chunk: Chunk) -> None:
        """Follows the sequence's next chunk."""
        if not self.needs_history:
            return
        # If this chunk starts past the known tokens, the gap is the last chunk's accepted drafts.
        num_known = self._num_known_tokens
        num_accepted = max(0, chunk.start - num_known)
        self._extend_history(num_known, self._drafts[:num_accepted])

        num_real = len(chunk.token_ids) - chunk.num_drafts
        self._extend_history(chunk.start, chunk.token_ids[:num_real])
        self._drafts = chunk.draft_token_ids

    def logit_edits(self, sample_pos: SamplePosition) -> SequenceEdits | None:
        """The bias, bans and penalties that apply at a sample position, if any do."""
        spec = self.spec
        banned = list(self._banned_token_ids(sample_pos))
        count_of = dict(self._counts)
        for token_id in banned:
            count_of.setdefault(token_id, _UNSEEN)
        self._count(count_of, sample_pos.drafts)
        if not count_of:
            return None

        token_ids = np.fromiter(count_of.keys(), np.int32)
        counts = np.fromiter(count_of.values(), np.int32)
        bias = pad(self._bias, len(token_ids), np.float32)
        bias[np.isin(token_ids, banned)] = -np.inf
        repetition = np.where(counts == _UNSEEN, 1, spec.repetition_penalty)
        penalty = np.where(counts > 0, counts * spec.frequency_penalty + spec.presence_penalty, 0)
        return SequenceEdits(
            token_ids, bias, repetition.astype(np.float32), penalty.astype(np.float32)
        )

    @property
    def _num_known_tokens(self) -> int:
        return self._num_prompt_tokens + len(self.output_token_ids)

    def _extend_history(self, start: int, token_ids: list[int]) -> None:
        """Records those of the tokens, which begin at position `start`, that are new."""
        new_token_ids = token_ids[self._num_known_tokens - start :]
        self.output_token_ids += new_token_ids
        self._count(self._counts, new_token_ids)

    def _count(self, counts: dict[int, int], token_ids: list[int]) -> None:
        if self.spec.has_penalties:
            for token_id in token_ids:
                counts[token_id] = max(counts.get(token_id, 0), 0) + 1

    def _banned_token_ids(self, sample_pos: SamplePosition) -> Iterator[int]:
        """Those that would end the output before `min_tokens`, or complete a bad word."""
        spec = self.spec
        if sample_pos.position - self._num_prompt_tokens < spec.min_tokens:
            yield from spec.eos_token_ids | spec.stop_token_ids
        for *prefix, last in spec.bad_token_sequences:
            if not prefix:
                yield last
                continue
            recent = self.output_token_ids[-len(prefix) :] + sample_pos.drafts
            if recent[-len(prefix) :] == prefix:
                yield last


@lru_cache(maxsize=1)  # a request's samples arrive in a row, and share one mask
def _bitmask(token_ids: tuple[int, ...], vocab_size: int) -> np.ndarray:
    allowed = np.zeros(32 * ceil_div(vocab_size, 32), bool)
    allowed[list(token_ids)] = True
    return np.packbits(allowed, bitorder="little").view(np.int32)
