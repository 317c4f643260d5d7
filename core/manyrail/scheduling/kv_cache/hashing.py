"""Hashes a block by all that its keys and values depend on."""

import hashlib
from array import array
from collections.abc import Sequence

from manyrail.sdk.images import ImageSpan, overlapping


def hash_block(
    parent: bytes, token_ids: Sequence[int], salt: str, adapter: str = "", images: bytes = b""
) -> bytes:
    """SHA-256 over tagged, length-prefixed parts, so that no two inputs share an encoding."""
    tokens = array("q", token_ids).tobytes()
    parts = {b"P": parent, b"T": tokens, b"S": salt.encode(), b"A": adapter.encode()}
    if images:
        parts[b"I"] = images
    digest = hashlib.sha256()
    for tag, part in parts.items():
        digest.update(tag + len(part).to_bytes(8, "little") + part)
    return digest.digest()


def images_in_block(spans: Sequence[ImageSpan], start: int, end: int) -> bytes:
    """What a block's token ids do not tell of it, since every image has the same ones."""
    if not spans:
        return b""
    in_block = overlapping(spans, start, end)
    return b"".join(span.digest + span.start.to_bytes(8, "little") for span in in_block)
