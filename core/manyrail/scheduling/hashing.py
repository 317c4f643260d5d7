"""Names a block by all that its keys and values depend on."""

import hashlib
from array import array
from collections.abc import Sequence


def hash_block(parent: bytes, token_ids: Sequence[int], salt: str) -> bytes:
    """SHA-256 over tagged, length-prefixed parts, so that no two inputs share an encoding."""
    parts = {b"P": parent, b"T": array("q", token_ids).tobytes(), b"S": salt.encode()}
    digest = hashlib.sha256()
    for tag, part in parts.items():
        digest.update(tag + len(part).to_bytes(8, "little") + part)
    return digest.digest()
