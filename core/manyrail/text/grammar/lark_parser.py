"""Parses the Lark that custom tools are written in: rules, terminals, `%import` and `%ignore`.

llguidance's extensions are refused, since they could name special tokens or other grammars.
"""

import re
from typing import NamedTuple, NoReturn

from msgspec import Struct


class _Node(Struct, frozen=True):
    """Its hash covers its type. As dataclasses, `a`, `"a"` and `/a/` would collide in a dict."""


class Text(_Node, frozen=True):
    text: str


class Pattern(_Node, frozen=True):
    regex: str
    """In the syntax of Rust's regex crate."""


class Reference(_Node, frozen=True):
    name: str


class Concat(_Node, frozen=True):
    items: tuple["Node", ...]


class Choice(_Node, frozen=True):
    items: tuple["Node", ...]


class Repeat(_Node, frozen=True):
    item: "Node"
    minimum: int
    maximum: int | None


Node = Text | Pattern | Reference | Concat | Choice | Repeat
Rules = dict[str, Node]
"""Rules and terminals by name. A grammar begins at `START`."""

START = "%start"
EMPTY = Concat(())
NOTHING = Choice(())

_IGNORED = "%ignore"
_LEXEME = re.compile(
    r"""(?P<skip>[ \t\r]+|(?://|\#)[^\n]*|\\\r?\n)
    |(?P<text>"(?:\\.|[^"\\\n])*+"i?)
    |(?P<regex>/(?:\\.|[^/\\])++/[imslux]*)
    |(?P<name>[A-Za-z_](?:\w|-(?!>))*)
    |(?P<number>-?\d{1,9})
    |(?P<other>%\w+|<[^<>\s]{1,40}>|->|\.\.|(?s:.))""",
    re.VERBOSE | re.ASCII,
)
_TEXT_ESCAPE = re.compile(r"\\(x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8}|.)")
_ESCAPED_CHARS = dict(zip('bfnrt"\\/', '\b\f\n\r\t"\\/', strict=True))
_COUNTS_BY_OPERATOR = {"?": (0, 1), "*": (0, None), "+": (1, None)}

_DECIMAL = r"[0-9]+\.[0-9]*|\.[0-9]+"
_EXPONENT = "[eE][+-]?[0-9]+"
_FLOAT = f"[0-9]+{_EXPONENT}|({_DECIMAL})({_EXPONENT})?"
_COMMON_TERMINALS = {
    "DIGIT": "[0-9]",
    "HEXDIGIT": "[0-9a-fA-F]",
    "INT": "[0-9]+",
    "SIGNED_INT": "[+-]?[0-9]+",
    "DECIMAL": _DECIMAL,
    "FLOAT": _FLOAT,
    "SIGNED_FLOAT": f"[+-]?({_FLOAT})",
    "NUMBER": f"[0-9]+|{_FLOAT}",
    "SIGNED_NUMBER": f"[+-]?([0-9]+|{_FLOAT})",
    "ESCAPED_STRING": r'"([^"\\\n]|\\.)*"',
    "LCASE_LETTER": "[a-z]",
    "UCASE_LETTER": "[A-Z]",
    "LETTER": "[A-Za-z]",
    "WORD": "[A-Za-z]+",
    "CNAME": "[A-Za-z_][A-Za-z0-9_]*",
    "WS_INLINE": r"[ \t]+",
    "WS": r"[ \t\f\r\n]+",
    "CR": r"\r",
    "LF": r"\n",
    "NEWLINE": r"(\r?\n)+",
    "SH_COMMENT": "#.*",
    "CPP_COMMENT": "//.*",
    "C_COMMENT": r"/\*([^*]|\*+[^*/])*\*+/",
    "SQL_COMMENT": "--.*",
}


class _Lexeme(NamedTuple):
    kind: str
    text: str
    offset: int


def parse_lark(source: str) -> Rules:
    """Returns a grammar's rules, with `%ignore` written into them. Raises `ValueError`."""
    return _Parser(source.removeprefix("\ufeff")).parse()


class _Parser:
    def __init__(self, source: str) -> None:
        self._source = source
        self._upcoming = _split(source)[::-1]
        self._rules: Rules = {}
        self._ignored: list[Node] = []

    def parse(self) -> Rules:
        while self._upcoming:
            if not self._accept("\n"):
                self._statement()
                self._expect("\n")
        if "start" not in self._rules:
            raise ValueError("it has no rule named start")
        if not self._ignored:
            return self._rules | {START: Reference("start")}
        rules = {
            name: body if _is_terminal(name) else _skipping_ignored(body)
            for name, body in self._rules.items()
        }
        rules[_IGNORED] = Repeat(Choice(tuple(self._ignored)), 0, None)
        rules[START] = Concat((Reference("start"), Reference(_IGNORED)))
        return rules

    def _statement(self) -> None:
        if self._accept("%import"):
            self._import()
        elif self._accept("%ignore"):
            self._ignored.append(self._choice())
        else:
            # These marks and a priority only shape Lark's tree.
            self._accept("!")
            self._accept("?")
            name = self._take("name")
            if self._accept("."):
                self._take("number")
            self._expect(":")
            self._define(name, self._choice())

    def _import(self) -> None:
        self._expect("common")
        if self._accept("."):
            name = self._take("name")
            self._define(self._take("name") if self._accept("->") else name, _common(name))
            return
        self._expect("(")
        while not self._accept(")"):
            name = self._take("name")
            self._define(name, _common(name))
            self._accept(",")

    def _define(self, name: str, body: Node) -> None:
        if self._rules.setdefault(name, body) != body:
            raise ValueError(f"it defines {name:.80} twice")

    def _choice(self) -> Node:
        alternatives = [self._concat()]
        while self._accept("|"):
            alternatives.append(self._concat())
        return alternatives[0] if len(alternatives) == 1 else Choice(tuple(alternatives))

    def _concat(self) -> Node:
        items = []
        while self._upcoming[-1].text not in ("|", ")", "]", "->", "\n"):
            items.append(self._repeated(self._atom()))
        if self._accept("->"):  # an alias names a node of Lark's tree
            self._take("name")
        return items[0] if len(items) == 1 else Concat(tuple(items))

    def _repeated(self, item: Node) -> Node:
        for operator, counts in _COUNTS_BY_OPERATOR.items():
            if self._accept(operator):
                return Repeat(item, *counts)
        maximum: int | None
        if self._accept("~"):
            minimum = int(self._take("number"))
            maximum = int(self._take("number")) if self._accept("..") else minimum
        elif self._accept("{"):
            minimum = self._optional_number() or 0
            maximum = self._optional_number() if self._accept(",") else minimum
            self._expect("}")
        else:
            return item
        if minimum < 0 or (maximum is not None and maximum < minimum):
            raise ValueError(f"it repeats something from {minimum} to {maximum} times")
        return Repeat(item, minimum, maximum)

    def _atom(self) -> Node:
        if self._accept("("):
            group = self._choice()
            self._expect(")")
            return group
        if self._accept("["):
            group = self._choice()
            self._expect("]")
            return Repeat(group, 0, 1)
        match self._upcoming[-1].kind:
            case "text":
                return self._text_or_range()
            case "regex":
                regex, _, flags = self._take("regex")[1:].rpartition("/")
                return Pattern(f"(?{flags}){regex}" if flags else regex)
        return Reference(self._take("name"))

    def _text_or_range(self) -> Node:
        written = self._take("text")
        text = _decode_text(written)
        if self._accept(".."):
            last = _decode_text(self._take("text"))
            if len(text) != 1 or len(last) != 1 or last < text:
                raise ValueError(f"{text!r:.20}..{last!r:.20} is not a range of characters")
            return Pattern(f"[{_as_regex(text)}-{_as_regex(last)}]")
        return Pattern(f"(?i){_as_regex(text)}") if written.endswith("i") else Text(text)

    def _optional_number(self) -> int | None:
        return int(self._take("number")) if self._upcoming[-1].kind == "number" else None

    def _accept(self, text: str) -> bool:
        is_next = self._upcoming[-1].text == text
        if is_next:
            self._upcoming.pop()
        return is_next

    def _expect(self, text: str) -> None:
        if not self._accept(text):
            self._raise_unexpected()

    def _take(self, kind: str) -> str:
        if self._upcoming[-1].kind != kind:
            self._raise_unexpected()
        return self._upcoming.pop().text

    def _raise_unexpected(self) -> NoReturn:
        _, text, offset = self._upcoming[-1]
        line = self._source.count("\n", 0, offset) + 1
        if text == "\n":
            raise ValueError(f"line {line} ends too early")
        raise ValueError(f"{text!r:.60} is not supported where it stands in line {line}")


def _split(source: str) -> list[_Lexeme]:
    """The last lexeme is a newline. One before `|` is left out, since the rule goes on."""
    lexemes: list[_Lexeme] = []
    for match in _LEXEME.finditer(source):
        lexeme = _Lexeme(str(match.lastgroup), match[0], match.start())
        while lexeme.text == "|" and lexemes and lexemes[-1].text == "\n":
            lexemes.pop()
        if lexeme.kind != "skip":
            lexemes.append(lexeme)
        if lexeme.text in ('"', "/"):  # it is never closed, and searching on would be quadratic
            break
    return [*lexemes, _Lexeme("other", "\n", len(source))]


def _common(name: str) -> Node:
    if name not in _COMMON_TERMINALS:
        raise ValueError(f"there is no common.{name:.80} to import")
    return Pattern(_COMMON_TERMINALS[name])


def _is_terminal(name: str) -> bool:
    return name.lstrip("_")[:1].isupper()


def _skipping_ignored(node: Node) -> Node:
    """Allows ignored text before each terminal in a rule's body."""
    match node:
        case Concat(items) | Choice(items):
            return type(node)(tuple(map(_skipping_ignored, items)))
        case Repeat(item, minimum, maximum):
            return Repeat(_skipping_ignored(item), minimum, maximum)
        case Reference(name) if not _is_terminal(name):
            return node
    return Concat((Reference(_IGNORED), node))


def _decode_text(written: str) -> str:
    def decode(escape: re.Match[str]) -> str:
        if len(escape[1]) > 1:
            return chr(int(escape[1][1:], 16))
        return _ESCAPED_CHARS.get(escape[1], escape[0])

    text = _TEXT_ESCAPE.sub(decode, written.removesuffix("i")[1:-1])
    return text.encode("utf-16", "surrogatepass").decode("utf-16")  # joins escaped pairs


def _as_regex(text: str) -> str:
    return "".join(char if char.isalnum() else rf"\x{{{ord(char):x}}}" for char in text)
