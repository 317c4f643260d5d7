"""Logprobs that wait to be sent."""

from collections.abc import Iterable, Iterator

import msgspec

from manyrail.sdk.step import TokenScore

_DECODER = msgspec.msgpack.Decoder(TokenScore)


class PackedScores:
    """A list of scores, each kept as bytes.

    As objects, the millions that one reply may hold would stop the whole process for seconds in
    every pass of the garbage collector.
    """

    def __init__(self, packed: Iterable[bytes] = ()) -> None:
        self._packed = list(packed)

    def __iter__(self) -> Iterator[TokenScore]:
        return map(_DECODER.decode, self._packed)

    def extend(self, scores: Iterable[TokenScore]) -> None:
        self._packed += map(msgspec.msgpack.encode, scores)

    def since(self, start: int) -> "PackedScores":
        """A copy, which does not grow."""
        return PackedScores(self._packed[start:])
