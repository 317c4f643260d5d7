"""Translates terminals to match text as it is spelled: raw, or escaped between quotes."""

import json
import re
import sys
from collections import defaultdict

from manyrail.text.grammar.lark import literal_expression, regex_expression

_CODE_POINT = r"\\[xuU]\{[0-9a-fA-F]{1,8}\}|\\x[0-9a-fA-F]{2}|\\u[0-9a-fA-F]{4}|\\U[0-9a-fA-F]{8}"
_LEXEME = re.compile(
    rf"""(?P<flags>\(\?(?P<on>[a-zA-Z]*)(?:-(?P<off>[a-zA-Z]*))?[:)])
    |(?P<open>\((?:\?P?<\w+>|(?!\?)))
    |(?P<close>\))
    |(?P<operator>[|*+?^$]|\{{[\d, ]+\}}|\\[Az])
    |(?P<set>\.|\\[dswDSW]|\\[pP](?:\{{[\w =:!&.-]+\}}|\w))
    |(?P<char>{_CODE_POINT}|\\[afnrtv]|\\[^\w<>]|\\_|[^\\(\[{{])""",
    re.VERBOSE | re.ASCII,
)
_CLASS_LEXEME = re.compile(rf"\[:\^?[a-z]+:\]|\[\^?\]?|{_CODE_POINT}|\\.|.", re.DOTALL)
_ESCAPED_CONTROLS = dict(zip("afnrtv", "\a\f\n\r\t\v", strict=True))
_MAX_SET_CHARS = 1 << 13  # sets are compiled in this process, and so outside the sandbox


class RawSpelling:
    """Text as it is. Each method returns an expression for a terminal."""

    def text(self, text: str) -> str:
        return literal_expression(text)

    def pattern(self, regex: str) -> str:
        """Raises `ValueError` for what no spelling supports, so that all models agree."""
        _split(regex)
        return regex_expression(regex)


class QuotedSpelling(RawSpelling):
    """Text inside a string of JSON's or Python's, without the quotes around it.

    Each character has one spelling, which is the one that chat templates write.
    """

    def __init__(self, quote: str) -> None:
        controls = map(chr, range(0x20))
        self._escapes = {char: json.dumps(char)[1:-1] for char in controls}
        self._escapes |= {char: f"\\{char}" for char in ("\\", quote)}
        self._escape_table = str.maketrans(self._escapes)
        self._unescaped = rf"[^\x00-\x1f\\{quote}]"
        self._spelled_sets: dict[str, str] = {}
        self._num_set_chars = 0

    def text(self, text: str) -> str:
        return literal_expression(text.translate(self._escape_table))

    def pattern(self, regex: str) -> str:
        parts = []
        for kind, written in _split(regex):
            if kind == "set":
                parts.append(self._spell_set(written))
            elif kind == "char" and _decode_char(written) in self._escapes:
                parts.append(f"(?:{self._spell_chars([_decode_char(written)])})")
            else:
                parts.append(written)
        return regex_expression("".join(parts))

    def _spell_set(self, written: str) -> str:
        """Matches a set's characters that need no escape, and the escapes of the others."""
        if written not in self._spelled_sets:
            self._num_set_chars += len(written)
            if self._num_set_chars > _MAX_SET_CHARS:
                raise ValueError(f"its character classes exceed {_MAX_SET_CHARS:,} characters")
            alternatives = [f"[{written}&&{self._unescaped}]"]
            if members := _members(written, "".join(self._escapes)):
                alternatives.append(self._spell_chars(members))
            self._spelled_sets[written] = f"(?:{'|'.join(alternatives)})"
        return self._spelled_sets[written]

    def _spell_chars(self, chars: list[str]) -> str:
        last_chars_by_prefix = defaultdict(list)
        for char in chars:
            escape = self._escapes[char]
            last_chars_by_prefix[escape[:-1]].append(escape[-1])
        alternatives = "|".join(
            f"{re.escape(prefix)}[{re.escape(''.join(last_chars))}]"
            for prefix, last_chars in last_chars_by_prefix.items()
        )
        return f"(?-i:{alternatives})"


def _split(regex: str) -> list[tuple[str, str]]:
    """Splits a regex into lexemes, each with its kind. A "set" can stand inside a class."""
    lexemes = []
    dot_matches_newline = [False]  # in each group that is open
    position = 0
    while position < len(regex):
        if regex[position] == "[":
            end = _class_end(regex, position)
            lexemes.append(("set", regex[position:end]))
            position = end
            continue
        lexeme = _LEXEME.match(regex, position)
        if lexeme is None:
            raise ValueError(
                f"a regex has {regex[position : position + 4]!r}, which is unsupported"
            )
        position = lexeme.end()
        written = lexeme[0]
        if lexeme["open"] or (lexeme["flags"] and written.endswith(":")):
            dot_matches_newline.append(dot_matches_newline[-1])
        if lexeme["flags"]:
            on = lexeme["on"]
            off = lexeme["off"] or ""
            if not set(on) <= set("imsuU") or "u" in off:
                raise ValueError(f"a regex has the flags {written!r:.20}, which are unsupported")
            dot_matches_newline[-1] = ("s" in on or dot_matches_newline[-1]) and "s" not in off
        elif lexeme["close"]:
            dot_matches_newline.pop()
            if not dot_matches_newline:
                raise ValueError("a regex closes a group that it never opened")
        elif written == ".":
            written = r"[\s\S]" if dot_matches_newline[-1] else r"[^\n]"
        lexemes.append((str(lexeme.lastgroup), written))
    return lexemes


def _class_end(regex: str, start: int) -> int:
    """Returns the index after the class that begins at `start`. Classes nest."""
    depth = 0
    for lexeme in _CLASS_LEXEME.finditer(regex, start):
        if lexeme[0] == "]":
            depth -= 1
        elif lexeme[0].startswith("[") and (depth == 0 or not lexeme[0].endswith(":]")):
            depth += 1
        if depth == 0:
            return lexeme.end()
    raise ValueError("a regex has a character class without an end")


def _decode_char(written: str) -> str:
    if len(written) > 2:
        code_point = int(written[2:].strip("{}"), 16)
        if code_point > sys.maxunicode:
            raise ValueError(f"{written} is not a character")
        return chr(code_point)
    return _ESCAPED_CONTROLS.get(written[1:], written[-1])


def _members(written: str, chars: str) -> list[str]:
    """Returns those of `chars` that are in a set. The regex package has Rust's set operators."""
    import regex

    def translate(lexeme: re.Match[str]) -> str:
        if lexeme[0] == "|" or re.fullmatch(_CODE_POINT, lexeme[0]):  # `||` is no operator in Rust
            return rf"\U{ord(_decode_char(lexeme[0])):08x}"
        return lexeme[0]

    try:
        pattern = regex.compile(
            _CLASS_LEXEME.sub(translate, written), regex.V1, cache_pattern=False
        )
    except regex.error as error:
        raise ValueError(f"{written:.80} is not a character class: {error.msg}") from None
    return [char for char in chars if pattern.fullmatch(char)]
