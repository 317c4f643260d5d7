"""Converts GBNF to Lark, with llguidance's converter."""

import re

_HAS_RULE = re.compile(r"^[ \t]*[\w-]+[ \t]*::=", re.MULTILINE)
_TOKEN = re.compile(
    r"""(?P<text>"(?:\\.|[^"\\])*+"?|\[(?:\\.|[^\]\\])*+\]?)|(?P<name>[\w-]+)|(?:\s|#.*)+"""
)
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
    if token.lastgroup:
        return token[0]
    return "\n" if _STARTS_RULE.match(token.string, token.end()) else " "
