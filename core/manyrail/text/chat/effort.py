"""Fits a reasoning effort to a template. Agents send one unasked, and templates know only some."""

from typing import Any

from manyrail.text.chat.template import ChatTemplate

_KEY = "reasoning_effort"
_EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")


def with_nearest_effort(template: ChatTemplate, template_kwargs: dict[str, Any]) -> dict[str, Any]:
    """Replaces an effort that the template rejects by the nearest that it takes, if there is one.

    Of two that are as near, it is the higher. Reasoning is never turned off unasked.
    """
    if template_kwargs[_KEY] not in _EFFORTS:
        return template_kwargs
    asked = _EFFORTS.index(template_kwargs[_KEY])
    levels = {asked, *range(1, len(_EFFORTS))}
    for level in sorted(levels, key=lambda level: (abs(level - asked), -level)):
        candidate = template_kwargs | {_KEY: _EFFORTS[level]}
        if template.accepts(candidate):
            return candidate
    return template_kwargs
