"""Converts GBNF to Lark, with llguidance's converter."""

import re

_HAS_RULE = re.compile(r"^[ \t]*[\w-]+[ \t]*::=", re.MULTILINE)
_TOKEN = re.compile(
    r"""(?P<text>"(?:\\.|[^"\\])*+"?|\[(?:\\.|[^\]\\])*+\]?)|(?P<name>[\w-]+)|(?:\s|#.*)+"""
    r"|(?P<any>\.)"
)
_CHARACTER = r"\\x[0-9a-fA-F]{2}|\\u[0-9a-fA-F]{4}|\\U[0-9a-fA-F]{8}|\\[nrt\W]|[^\\]"
_LITERAL = re.compile(f'"((?:{_CHARACTER})*)"')
_CLASS = re.compile(rf"\[(\^?)((?:{_CHARACTER})*)\]")
_RANGE = re.compile(f"({_CHARACTER})(?:-({_CHARACTER}))?")
_ANY = "[\\x00-\U0010ffff]"
_STARTS_RULE = re.compile(r"[\w-]+\s*::=")
_MOST_WORK = 1 << 25  # the converter may pass over the whole text once for each rule


def is_gbnf(grammar: str) -> bool:
    return bool(_HAS_RULE.search(grammar))


def gbnf_to_lark(grammar: str) -> str:
    """Raises `ValueError`."""
    from llguidance import gbnf_to_lark as converter

    if grammar.count("::=") * len(grammar) > _MOST_WORK:
        raise ValueError("it is too large to convert; write it in Lark")
    # The converter makes a regex of each rule that is not recursive, except the root. Under a new
    # root, the old one can be a regex too, which is exact where a row of greedy ones is not.
    try:
        return converter.gbnf_to_lark("root ::= root-rule\n" + _TOKEN.sub(_tidy, grammar))
    except Exception as error:  # the library raises nothing more specific
        raise ValueError(str(error).replace("root-rule", "root")) from None


def _tidy(token: re.Match[str]) -> str:
    """Puts each rule on one line, and frees the two names that the converter needs."""
    if token.lastgroup == "name" and token[0].lower() in ("root", "start"):
        return f"{token[0]}-rule"
    if token.lastgroup == "text":
        return _respell(token[0])
    if token.lastgroup == "any":
        return _ANY  # the converter's would leave out the newline
    if token.lastgroup:
        return token[0]
    return "\n" if _STARTS_RULE.match(token.string, token.end()) else " "


def _respell(text: str) -> str:
    """The converter garbles some escapes, and lets `&&` or `~~` in a class pass for operators."""
    if literal := _LITERAL.fullmatch(text):
        return '"' + re.sub(_CHARACTER, lambda each: _safe(each[0]), literal[1]) + '"'
    if members := _CLASS.fullmatch(text):
        ranges = ("-".join(map(_safe, filter(None, ends))) for ends in _RANGE.findall(members[2]))
        return _ANY if text == "[^]" else f"[{members[1]}{''.join(ranges)}]"
    return text  # the converter will say what is wrong with it


def _safe(written: str) -> str:
    """One character, in a spelling that means the same in a string and in a class."""
    if len(written) > 2:
        code = int(written[2:], 16)
    else:
        code = ord({r"\n": "\n", r"\r": "\r", r"\t": "\t"}.get(written, written[-1]))
    if code > 0x10FFFF or 0xD800 <= code < 0xE000:
        raise ValueError(f"{written} is not a character")
    return chr(code) if code > 0x7F or chr(code).isalnum() else rf"\x{code:02x}"
