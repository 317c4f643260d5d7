"""Hashes a block by all that its keys and values depend on."""

import hashlib
from array import array
from collections.abc import Sequence
from functools import lru_cache

from manyrail.sdk.images import ImageSpan, overlapping


def hash_block(
    parent: bytes, token_ids: Sequence[int], salt: str, adapter: str = "", images: bytes = b""
) -> bytes:
    """SHA-256 over tagged, length-prefixed parts, so that no two inputs share an encoding."""
    tokens = array("q", token_ids).tobytes()
    message = _part(b"P", parent) + _part(b"T", tokens) + _request_parts(salt, adapter)
    if images:
        message += _part(b"I", images)
    return hashlib.sha256(message).digest()


def images_in_block(spans: Sequence[ImageSpan], start: int, end: int) -> bytes:
    """What a block's token ids do not tell of it, since every image has the same ones."""
    if not spans:
        return b""
    in_block = overlapping(spans, start, end)
    return b"".join(span.digest + span.start.to_bytes(8, "little") for span in in_block)


@lru_cache(maxsize=64)
def _request_parts(salt: str, adapter: str) -> bytes:
    return _part(b"S", salt.encode()) + _part(b"A", adapter.encode())


def _part(tag: bytes, content: bytes) -> bytes:
    return tag + len(content).to_bytes(8, "little") + content
