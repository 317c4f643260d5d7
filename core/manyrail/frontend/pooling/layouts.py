"""Puts segments between special tokens, and cuts them to fit, as a tokenizer does."""

from dataclasses import dataclass
from typing import NamedTuple, Self

from manyrail.frontend.pooling.segments import Segment
from manyrail.sdk.errors import RequestError
from manyrail.text.tokenizer import Tokenizer

_PROBE = "a"


class LengthLimit(NamedTuple):
    """The most tokens in a prompt, and whether a longer one is cut or refused."""

    max_tokens: int
    truncates: bool

    def room(self, num_fixed_tokens: int, *segments: Segment) -> int:
        """Returns how many tokens the segments may keep. Raises if they must not be cut."""
        room = self.max_tokens - num_fixed_tokens
        num_tokens = sum(segment.num_tokens for segment in segments)
        if num_tokens <= room:
            return room
        if not self.truncates:
            about = "about " if any(segment.is_estimate for segment in segments) else ""
            raise RequestError(
                f"has {about}{num_fixed_tokens + num_tokens} tokens, but the maximum context "
                f"length is {self.max_tokens} tokens; shorten it, or set truncate_prompt_tokens "
                "to -1 to cut it"
            )
        if room < len(segments):
            raise RequestError(
                f"cannot be cut to {self.max_tokens} tokens, as the model adds {num_fixed_tokens}"
            )
        return room


@dataclass(frozen=True)
class TextLayout:
    """The special tokens around one text."""

    prefix: list[int]
    suffix: list[int]

    @classmethod
    def of(cls, tokenizer: Tokenizer) -> Self:
        sample = tokenizer.backend.encode(_PROBE)
        start = sample.special_tokens_mask.index(0)
        end = start + sample.special_tokens_mask.count(0)
        return cls(sample.ids[:start], sample.ids[end:])

    def wrap(self, text: Segment, limit: LengthLimit) -> list[int]:
        room = limit.room(len(self.prefix) + len(self.suffix), text)
        return self.prefix + text.token_ids[:room] + self.suffix

    def fit(self, prompt: Segment, limit: LengthLimit) -> list[int]:
        """For token ids that may have their special tokens already: any suffix is kept."""
        num_tokens = prompt.num_tokens - len(self.suffix)
        if prompt.token_ids[num_tokens:] != self.suffix:
            return prompt.token_ids[: limit.room(0, prompt)]
        return TextLayout([], self.suffix).wrap(prompt.head(num_tokens), limit)


@dataclass(frozen=True)
class PairLayout:
    """The special tokens around two texts."""

    prefix: list[int]
    middle: list[int]
    suffix: list[int]
    num_second_segment_specials: int | None
    """How many of them have the token type 1. None if the second text has not either."""

    @classmethod
    def of(cls, tokenizer: Tokenizer) -> Self:
        sample = tokenizer.backend.encode(_PROBE, _PROBE)
        places = [index for index, special in enumerate(sample.special_tokens_mask) if not special]
        first = places[: len(places) // 2]
        second = places[len(places) // 2 :]
        is_typed = tokenizer.has_token_types and sample.type_ids[second[0]] == 1
        return cls(
            prefix=sample.ids[: first[0]],
            middle=sample.ids[first[-1] + 1 : second[0]],
            suffix=sample.ids[second[-1] + 1 :],
            num_second_segment_specials=sum(sample.type_ids) - len(second) if is_typed else None,
        )

    def wrap(self, first: Segment, second: Segment, limit: LengthLimit) -> tuple[list[int], int]:
        """Returns the pair's token ids, and how many of the last have the token type 1.

        The longer text is cut first. Once both are cut, it keeps the odd token.
        """
        room = limit.room(len(self.prefix) + len(self.middle) + len(self.suffix), first, second)
        if first.num_tokens <= second.num_tokens:
            first_ids = first.token_ids[: room // 2]
            second_ids = second.token_ids[: room - len(first_ids)]
        else:
            second_ids = second.token_ids[: room // 2]
            first_ids = first.token_ids[: room - len(second_ids)]
        token_ids = self.prefix + first_ids + self.middle + second_ids + self.suffix
        if self.num_second_segment_specials is None:
            return token_ids, 0
        return token_ids, self.num_second_segment_specials + len(second_ids)
