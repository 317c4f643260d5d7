"""Text to token ids, and token ids to bytes."""

import re
from functools import cache

import tokenizers

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")


class Tokenizer:
    """A `tokenizers` pipeline, with the special tokens that the model's configuration names."""

    def __init__(self, backend: tokenizers.Tokenizer, special_tokens: dict[str, str]) -> None:
        backend.no_truncation()  # some files carry these over from training
        backend.no_padding()
        self.backend = backend
        self.special_tokens = special_tokens
        added = backend.get_added_tokens_decoder()
        decoder = backend.decoder  # tried out, since it may be one step of several
        self._byte_level = decoder is not None and decoder.decode(["Ã©"]) == "é"
        # Added tokens are plain text, which must not be read in the byte-level alphabet.
        plain = added.items() if self._byte_level else ()
        self._bytes: dict[int, bytes] = {i: token.content.encode() for i, token in plain}
        named = {role: backend.token_to_id(token) for role, token in special_tokens.items()}
        self.eos_token_id: int | None = named.get("eos_token")
        self.special_ids = frozenset(
            [token_id for token_id, token in added.items() if token.special]
            + [token_id for token_id in named.values() if token_id is not None]
        )

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        # Unlike `encode` and `decode`, the batch methods let other threads run meanwhile.
        (encoding,) = self.backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        return list(encoding.ids)

    def decode(self, token_ids: list[int]) -> str:
        (text,) = self.backend.decode_batch([token_ids], skip_special_tokens=False)
        return str(text)

    def token_bytes(self, token_id: int) -> bytes:
        """What a token adds to running text, which may be part of a character."""
        if token_id not in self._bytes:
            self._bytes[token_id] = self._spell(token_id)
        return self._bytes[token_id]

    def token_text(self, token_id: int) -> str:
        return self.token_bytes(token_id).decode(errors="replace")

    def _spell(self, token_id: int) -> bytes:
        token: str | None = self.backend.id_to_token(token_id)
        if token is None:  # models pad their vocabulary past the tokenizer's
            return b""
        if self._byte_level:
            alphabet = _byte_alphabet()
            return b"".join(alphabet.get(char) or char.encode() for char in token)
        if byte := _BYTE_TOKEN.fullmatch(token):
            return bytes.fromhex(byte[1])
        # Decoders treat a text's first token specially, so this one is read as a second.
        return self.decode([token_id] * 2).removeprefix(self.decode([token_id])).encode()


@cache
def _byte_alphabet() -> dict[str, bytes]:
    """Byte-level BPE writes visible Latin-1 bytes as themselves, and the rest from U+0100 on."""
    visible = [byte for byte in range(256) if chr(byte).isprintable() and byte != ord(" ")]
    moved = [byte for byte in range(256) if byte not in visible]
    code_points = {byte: byte for byte in visible} | dict(enumerate(moved, 256))
    return {chr(code_point): bytes([byte]) for code_point, byte in code_points.items()}
