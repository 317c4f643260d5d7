"""A GGUF file's tokens, and the roles that some of them have."""

from gguf import TokenType

from manyrail.checkpoints.gguf.file import GgufFile

# A file has room for one end token of each role, so chat models' others are known by name.
_ENDINGS = {
    "<|endoftext|>",
    "<|end_of_text|>",
    "<|im_end|>",
    "<|eot_id|>",
    "<|eom_id|>",
    "<|end|>",
    "<end_of_turn>",
}
_SENTENCEPIECE_IDS = {"unknown": 0, "bos": 1, "eos": 2}


class Vocabulary:
    def __init__(self, file: GgufFile) -> None:
        self._file = file
        self.kind = file.get("tokenizer.ggml.model", str, "none")
        self.tokens = file.get_list("tokenizer.ggml.tokens", str)

    def id_of(self, role: str) -> int | None:
        default = _SENTENCEPIECE_IDS.get(role, -1) if self.kind == "llama" else -1
        token_id = self._file.get(f"tokenizer.ggml.{role}_token_id", int, default)
        return token_id if 0 <= token_id < len(self.tokens) else None

    def end_ids(self) -> list[int]:
        by_role = {self.id_of(role) for role in ("eos", "eot", "eom")}
        return [i for i, token in enumerate(self.tokens) if token in _ENDINGS or i in by_role]

    def added_tokens(self) -> dict[str, bool]:
        """Those that are found in a text before it is split, and whether each is special."""
        types = self._file.get_list("tokenizer.ggml.token_type", int)
        special = {TokenType.CONTROL: True, TokenType.UNKNOWN: True, TokenType.USER_DEFINED: False}
        return {
            token: token in _ENDINGS or special[TokenType(kind)]
            for token, kind in zip(self.tokens, types, strict=False)
            if kind in special or token in _ENDINGS
        }
