"""A model whose next token is a checksum, so that the right output is known for any request."""

import random
import zlib
from collections.abc import Iterable

from manyrail.scheduling.sequence import Sequence
from manyrail.scheduling.spec_decode.controller import Proposer
from manyrail.sdk.scheduling import FinishReason, Request

VOCAB_SIZE = 4
POISON = 99
"""A token that makes its slot, and every later one of its sequence, NaN."""


def next_token(token_ids: Iterable[int]) -> int:
    return zlib.crc32(repr(list(token_ids)).encode()) % VOCAB_SIZE


def expected_output(request: Request) -> tuple[list[int], FinishReason]:
    """What a request should get, whatever the traffic."""
    if POISON in request.prompt_token_ids:
        return [], "error"
    if request.pooling:
        return [], "stop"
    output: list[int] = []
    while len(output) < request.max_tokens:
        output.append(next_token(request.prompt_token_ids + output))
        if output[-1] in request.sampling.stop_token_ids:
            return output, "stop"
    return output, "length"


class RandomProposer(Proposer):
    """Each of its drafts is right with these odds, and now and then it gives fewer than wanted."""

    min_acceptance_rate = 0.2

    def __init__(self, odds: float) -> None:
        self._odds = odds
        self._random = random.Random(0)

    def propose(self, num_drafts: dict[Sequence, int]) -> dict[Sequence, list[int]]:
        return {sequence: self._drafts(sequence, count) for sequence, count in num_drafts.items()}

    def free(self, sequence: Sequence) -> None:
        pass

    def reset(self) -> None:
        pass

    def _drafts(self, sequence: Sequence, count: int) -> list[int]:
        drafts: list[int] = []
        for _ in range(count - (self._random.random() < 0.2)):
            is_wrong = self._random.random() >= self._odds
            drafts.append((next_token(sequence.token_ids + drafts) + is_wrong) % VOCAB_SIZE)
        return drafts
