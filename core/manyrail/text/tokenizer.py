"""The tokenizer: encodes text to token ids, and decodes token ids to text or bytes."""

import re
from functools import cache

import tokenizers

_BYTE_FALLBACK_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")


class Tokenizer:
    """Wraps a Hugging Face `tokenizers.Tokenizer`, the `backend`.

    `special_tokens` maps names such as "eos_token" to the text that the model's config gives them.
    `has_token_types` is whether the model is told which text of a pair each token is from.
    """

    def __init__(
        self,
        backend: tokenizers.Tokenizer,
        special_tokens: dict[str, str],
        has_token_types: bool = False,
    ) -> None:
        backend.no_truncation()  # some files carry these over from training
        backend.no_padding()
        self.backend = backend
        self.special_tokens = special_tokens
        self.has_token_types = has_token_types
        added_tokens = backend.get_added_tokens_decoder()
        # Probe the decoder instead of checking its type: ByteLevel may be one step of a Sequence.
        decoder = backend.decoder
        self._is_byte_level = decoder is not None and decoder.decode(["Ã©"]) == "é"
        self._token_bytes_cache: dict[int, bytes] = {}
        if self._is_byte_level:
            # Added tokens are plain text, which must not be read in the byte-level alphabet.
            for token_id, token in added_tokens.items():
                self._token_bytes_cache[token_id] = token.content.encode()
        named_ids = {name: backend.token_to_id(token) for name, token in special_tokens.items()}
        self.eos_token_id: int | None = named_ids.get("eos_token")
        special_ids = [token_id for token_id, token in added_tokens.items() if token.special]
        special_ids += [token_id for token_id in named_ids.values() if token_id is not None]
        self.special_ids = frozenset(special_ids)

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        # Unlike `encode` and `decode`, the batch methods release the GIL.
        (encoding,) = self.backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        return list(encoding.ids)

    def decode(self, token_ids: list[int]) -> str:
        (text,) = self.backend.decode_batch([token_ids], skip_special_tokens=False)
        return str(text)

    def token_bytes(self, token_id: int) -> bytes:
        """Returns the bytes that a token adds in mid-text, which may be part of a character."""
        if token_id not in self._token_bytes_cache:
            self._token_bytes_cache[token_id] = self._decode_token(token_id)
        return self._token_bytes_cache[token_id]

    def token_text(self, token_id: int) -> str:
        return self.token_bytes(token_id).decode(errors="replace")

    def _decode_token(self, token_id: int) -> bytes:
        token: str | None = self.backend.id_to_token(token_id)
        if token is None:  # models pad their vocabulary past the tokenizer's
            return b""
        if self._is_byte_level:
            alphabet = _byte_alphabet()
            return b"".join(alphabet.get(char) or char.encode() for char in token)
        if byte := _BYTE_FALLBACK_TOKEN.fullmatch(token):
            return bytes.fromhex(byte[1])
        # Decoders treat a text's first token specially, so decode this one in second place.
        once = self.decode([token_id])
        twice = self.decode([token_id, token_id])
        return twice.removeprefix(once).encode()


@cache
def _byte_alphabet() -> dict[str, bytes]:
    """Maps byte-level BPE's characters to bytes: the inverse of GPT-2's `bytes_to_unicode`.

    Visible Latin-1 bytes stand for themselves, and the others are numbered from U+0100 on.
    """
    visible = [byte for byte in range(256) if chr(byte).isprintable() and byte != ord(" ")]
    invisible = [byte for byte in range(256) if byte not in visible]
    alphabet = {chr(byte): bytes([byte]) for byte in visible}
    for code_point, byte in enumerate(invisible, start=256):
        alphabet[chr(code_point)] = bytes([byte])
    return alphabet
