"""Keeps the items of a set apart, where no grammar can: when its values cannot be listed."""

import json
import re
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Literal

from manyrail.text.grammar.unions import identity

Event = Literal["open", "item", "comma", "close"]

# Without this prefix, llguidance drops a capture that equals the last of its name.
_PREFIX = "__LIST_APPEND:set:"
_DELIMITERS = (b",", b"]", b" ", b"\t", b"\n", b"\r")
_MAY_END_ITEM = re.compile(rb'["\]},]|^\s+$')
_LONGEST_GAP = 32  # from a comma to its item

REPEATED = "an item of an array with uniqueItems was repeated"


def capture_name(event: Event, label: str) -> str:
    """What a grammar calls this part of the set that has this label."""
    return f"{_PREFIX}{event}:{label}"


def needs_watching(lark: str) -> bool:
    return f'[capture="{_PREFIX}' in lark


def find_enders(tokens: list[bytes]) -> dict[int, bytes]:
    """The tokens that can complete an item."""
    return {token_id: token for token_id, token in enumerate(tokens) if _MAY_END_ITEM.search(token)}


@dataclass
class _OpenSet:
    spellings: dict[str, bytes] = field(default_factory=dict)
    """Of the items so far, by their `identity`."""
    awaits_item: bool = True


class RepeatWatch:
    """Follows one sequence's sets through a matcher's captures.

    It bans the tokens that would complete an item as it was spelt before. One that is spelt
    otherwise, as 1.0 after 1, is noticed once it is complete.
    """

    def __init__(self, tokens: list[bytes], enders: dict[int, bytes]) -> None:
        self._tokens = tokens
        self._enders = enders
        self._text = bytearray()
        self._num_captures = 0
        self._open: dict[str, list[_OpenSet]] = defaultdict(list)  # a stack for each label
        self.has_repeated = False

    def advance(self, token_ids: list[int], captures: list[tuple[str, bytes]]) -> None:
        self._text += b"".join(self._tokens[token_id] for token_id in token_ids)
        for name, text in captures[self._num_captures :]:
            if name.startswith(_PREFIX):
                event, _, label = name.removeprefix(_PREFIX).partition(":")
                self._note(event, self._open[label], text)
        self._num_captures = len(captures)

    def banned(self) -> list[int]:
        spellings = [
            spelling
            for stack in self._open.values()
            if stack and stack[-1].awaits_item
            for spelling in stack[-1].spellings.values()
        ]
        if not spellings:
            return []
        whole = [each for spelling in spellings for each in _ways_to_end(spelling)]
        tail = bytes(self._text[-max(map(len, whole)) - _LONGEST_GAP :])
        banned = []
        for comma in re.finditer(b",", tail):
            begun = tail[comma.end() :].lstrip()
            rests = tuple(each[len(begun) :] for each in whole if each[:-1].startswith(begun))
            for token_id, token in self._enders.items() if rests else ():
                if (token if begun else token.lstrip()).startswith(rests):
                    banned.append(token_id)
        return banned

    def _note(self, event: str, stack: list[_OpenSet], text: bytes) -> None:
        if event == "open":
            stack.append(_OpenSet())
        elif stack and event == "close":
            stack.pop()
        elif stack and event == "comma":
            stack[-1].awaits_item = True
        elif stack and stack[-1].awaits_item:  # an item that fits two branches is captured twice
            key = _identity_of(text)
            self.has_repeated |= key in stack[-1].spellings
            stack[-1].spellings[key] = text.strip()
            stack[-1].awaits_item = False


def _identity_of(text: bytes) -> str:
    try:
        return identity(json.loads(text))
    except (ValueError, RecursionError):  # too many digits or levels for Python
        return repr(text)


def _ways_to_end(spelling: bytes) -> list[bytes]:
    """A number is complete only at what follows it."""
    return [spelling + end for end in _DELIMITERS] if spelling[-1:].isdigit() else [spelling]
