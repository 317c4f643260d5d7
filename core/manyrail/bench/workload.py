"""The requests that a benchmark sends."""

import itertools
import logging
import random
import re
import string
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Protocol

from manyrail.bench.settings import WorkloadSettings
from manyrail.bench.sharegpt import read_exchanges
from manyrail.sdk.errors import SettingsError
from manyrail.text.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

_WORD_TOKEN = re.compile("[Ġ▁][a-z]{2,}")  # the marks stand for a space
_ENOUGH_WORDS = 100
# The customary bounds for ShareGPT, which keep figures comparable between tools.
_MIN_TOKENS, _MAX_PROMPT_TOKENS, _MAX_TOTAL_TOKENS = 4, 1024, 2048


@dataclass(frozen=True)
class Job:
    text: str
    token_ids: list[int]
    max_tokens: int


class Workload(Protocol):
    def draw(self, count: int) -> list[Job]:
        """New jobs each time, so that one run does not warm the prefix cache for the next."""


def open_workload(settings: WorkloadSettings, tokenizer: Tokenizer, seed: int) -> Workload:
    kind = _RandomWords if settings.dataset_name == "random" else _Conversations
    return kind(settings, tokenizer, random.Random(seed))


def seed_or_fresh(seed: int | None) -> int:
    return random.SystemRandom().getrandbits(32) if seed is None else seed


class _RandomWords:
    """Not every server takes token ids, and random ids change in number on their way through text.
    Words that are one token each do not.
    """

    def __init__(self, settings: WorkloadSettings, tokenizer: Tokenizer, rng: random.Random):
        self._settings, self._tokenizer, self._rng = settings, tokenizer, rng
        tokens = sorted(filter(_WORD_TOKEN.fullmatch, tokenizer.backend.get_vocab()))
        words = [f" {token[1:]}" for token in tokens]
        self._words = words if len(words) >= _ENOUGH_WORDS else list(string.ascii_letters)
        num_special = len(tokenizer.encode(""))
        self._length = max(1, settings.random_prefix_len + settings.random_input_len - num_special)

    def draw(self, count: int) -> list[Job]:
        prefix = self._text(self._settings.random_prefix_len)
        return [
            self._job(prefix + self._text(self._settings.random_input_len)) for _ in range(count)
        ]

    def _text(self, num_words: int) -> str:
        return "".join(self._rng.choices(self._words, k=num_words))

    def _job(self, text: str) -> Job:
        tokenizer = self._tokenizer
        text = tokenizer.decode(tokenizer.encode(text, add_special_tokens=False)[: self._length])
        return Job(text, tokenizer.encode(text), self._settings.random_output_len)


class _Conversations:
    def __init__(self, settings: WorkloadSettings, tokenizer: Tokenizer, rng: random.Random):
        self._settings, self._tokenizer = settings, tokenizer
        self._exchanges = read_exchanges(str(settings.dataset_path))
        rng.shuffle(self._exchanges)
        self._jobs = self._endless_jobs()

    def draw(self, count: int) -> list[Job]:
        return list(itertools.islice(self._jobs, count))

    def _endless_jobs(self) -> Iterator[Job]:
        usable = []
        for job in filter(None, itertools.starmap(self._job, self._exchanges)):
            usable.append(job)
            yield job
        if not usable:
            raise SettingsError(
                f"no conversation in {self._settings.dataset_path} has a question of {_MIN_TOKENS} "
                f"to {_MAX_PROMPT_TOKENS} tokens, an answer of {_MIN_TOKENS} or more, "
                f"and at most {_MAX_TOTAL_TOKENS} in all"
            )
        logger.warning("Only %d usable conversations; repeats may hit the cache", len(usable))
        yield from itertools.cycle(usable)

    def _job(self, question: str, answer: str) -> Job | None:
        token_ids, max_tokens = self._tokenizer.encode(question), self._settings.sharegpt_output_len
        if max_tokens is None:
            max_tokens = len(self._tokenizer.encode(answer, add_special_tokens=False))
            if max_tokens < _MIN_TOKENS:
                return None
        longest = min(_MAX_PROMPT_TOKENS, _MAX_TOTAL_TOKENS - max_tokens)
        fits = _MIN_TOKENS <= len(token_ids) <= longest
        return Job(question, token_ids, max_tokens) if fits else None
