"""Keeps system and developer messages where the client put them, whatever the template allows.

Agents add such a message in mid-conversation. A template that moves it to the top changes the start
of the prompt, so the turn misses the prefix cache. Others reject it or drop it.
"""

import functools
import itertools
import re
from collections.abc import Callable
from typing import Any

from manyrail.sdk.errors import RequestError
from manyrail.text.chat.messages import ChatMessages

_SYSTEM_ROLES = ("system", "developer")
_PROBE_TEXT = re.compile(r"probe(\d+)x", re.IGNORECASE)

_Roles = tuple[str, ...]


class SystemMessagePlacer:
    """Rewrites the system messages that a template would not show in place.

    Each choice depends on the template alone, so a later turn never changes an earlier one's text.
    `render` runs the template with a generation prompt, or raises `RequestError`.
    """

    def __init__(self, render: Callable[[ChatMessages], str]) -> None:
        self._render = render
        self._probe = functools.cache(self._text_after_probe)

    def place(self, conversation: ChatMessages) -> ChatMessages:
        leading = list(itertools.takewhile(_is_system, conversation))
        rest = conversation[len(leading) :]
        if len(leading) > 1 and not self._shows_several(leading):
            leading = [_merge(leading, leading[0]["role"])]
        if leading and rest and self._has_no_system_role(leading[0]["role"]):
            return _as_user_text([*leading, *rest])

        later_roles = {message["role"] for message in filter(_is_system, rest)}
        if all(map(self._shows_later, later_roles)):
            return [*leading, *rest]
        if self._shows_later("system"):
            return [*leading, *(m | {"role": "system"} if _is_system(m) else m for m in rest)]
        return [*leading, *_as_user_text(rest)]

    def _has_no_system_role(self, role: str) -> bool:
        return not (self._shows((role, "user")) or self._shows(("system", "user")))

    def _shows_several(self, leading: ChatMessages) -> bool:
        role_pairs = set(itertools.pairwise(message["role"] for message in leading))
        return all(self._shows((*pair, "user")) for pair in role_pairs)

    def _shows_later(self, role: str) -> bool:
        turns = ("user", role, "assistant", role, "user", "assistant", "user", role)
        return self._shows(turns) and self._shows(("system", *turns))

    def _shows(self, roles: _Roles) -> bool:
        """Whether messages of these roles appear in order, and the assistant is asked to reply."""
        after_question = self._probe(("user",))
        if after_question is None:  # it needs variables of its own, so it cannot be probed
            return True
        ending = self._probe(roles)
        return ending is not None and _last_word(ending) == _last_word(after_question)

    def _text_after_probe(self, roles: _Roles) -> str | None:
        """Returns what follows the last message, or None unless each appears once, in order."""
        messages = [{"role": role, "content": f"probe{i}x"} for i, role in enumerate(roles)]
        try:
            pieces = _PROBE_TEXT.split(self._render(messages))
        except RequestError:
            return None
        return pieces[-1] if list(map(int, pieces[1::2])) == list(range(len(roles))) else None


def _as_user_text(conversation: ChatMessages) -> ChatMessages:
    """Merges system messages with the user messages beside them, so that roles still alternate."""
    rewritten: ChatMessages = []
    groups = itertools.groupby(_after_tool_results(conversation), _is_system_or_user)
    for _, group in groups:
        messages = list(group)
        rewritten += [_merge(messages, "user")] if any(map(_is_system, messages)) else messages
    return rewritten


def _after_tool_results(conversation: ChatMessages) -> ChatMessages:
    """Moves a system message from between a call and its results to after them."""
    reordered: ChatMessages = []
    held: ChatMessages = []
    for message in conversation:
        if _is_system(message):
            held.append(message)
        elif message["role"] == "tool":
            reordered.append(message)
        else:
            reordered += [*held, message]
            held = []
    return reordered + held


def _merge(messages: ChatMessages, role: str) -> dict[str, Any]:
    content = "\n\n".join(message["content"] for message in messages if message["content"])
    return messages[0] | {"role": role, "content": content}


def _is_system(message: dict[str, Any]) -> bool:
    return message["role"] in _SYSTEM_ROLES


def _is_system_or_user(message: dict[str, Any]) -> bool:
    return _is_system(message) or message["role"] == "user"


def _last_word(text: str) -> list[str]:
    return re.findall(r"\w+", text)[-1:]
