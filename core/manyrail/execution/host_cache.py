"""The cache's tier in host memory."""

from collections.abc import Sequence

from manyrail import sdk
from manyrail.sdk.step import BlockMove


class HostCache:
    def __init__(self, caches: Sequence[sdk.Attention], num_slots: Sequence[int]) -> None:
        """Both by cache group."""

    def move(self, moves: list[BlockMove]) -> None:
        raise NotImplementedError
