"""Splits a docstring into its text and its `Args:` and `Returns:` sections."""

import re
from typing import NamedTuple

_SECTION = re.compile(r"^(Args|Returns):\n((?: {4}.*\n?)+)", re.MULTILINE)
_ARGUMENT = re.compile(r"^ {4}(\w+): (.*(?:\n {8}.*)*)", re.MULTILINE)


class Docstring(NamedTuple):
    """A docstring's parts, in Markdown. A part that it lacks is empty."""

    text: str
    arguments: dict[str, str]
    returns: str


def parse_docstring(docstring: str) -> Docstring:
    sections = dict(_SECTION.findall(docstring))
    arguments = _ARGUMENT.findall(sections.get("Args", ""))
    return Docstring(
        text=_SECTION.sub("", docstring).strip(),
        arguments={name: one_line(description) for name, description in arguments},
        returns=one_line(sections.get("Returns", "")),
    )


def one_line(text: str) -> str:
    return " ".join(text.split())
