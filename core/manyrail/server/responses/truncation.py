"""`truncation: "auto"`: leaves out a conversation's oldest turns, until the rest fits."""

import json
from bisect import bisect_left
from collections.abc import Callable, Sequence
from itertools import takewhile

from manyrail.server.responses.conversation import Turn


def truncate(
    turns: Sequence[Turn], fits: Callable[[Sequence[Turn]], bool], step_chars: int
) -> Sequence[Turn]:
    """Returns the turns to keep or, if nothing fits, the fewest that make a conversation.

    Cuts lie about `step_chars` apart, counted from the start. So a growing conversation is cut at
    the same place for many requests, which then hit the prefix cache.
    """
    if fits(turns):
        return turns
    cuts = _find_cuts(turns, step_chars)
    if not cuts:
        return turns
    first_fit = bisect_left(cuts, True, key=lambda cut: fits(_keep_from(turns, cut)))
    return _keep_from(turns, cuts[min(first_fit, len(cuts) - 1)])


def _find_cuts(turns: Sequence[Turn], step_chars: int) -> list[int]:
    """Returns where the kept turns may begin, which is never between a call and its result."""
    cuts = []
    last_possible = None
    num_chars = 0
    for index, turn in enumerate(turns):
        if turn.role in ("user", "assistant"):
            last_possible = index
            if num_chars >= step_chars:
                cuts.append(index)
                num_chars = 0
        num_chars += len(json.dumps(turn.message, ensure_ascii=False))
    return cuts if last_possible is None else sorted({*cuts, last_possible})


def _keep_from(turns: Sequence[Turn], cut: int) -> list[Turn]:
    """Also keeps the opening instructions, and the user's message that is being answered."""
    dropped = turns[:cut]
    kept = list(takewhile(lambda turn: turn.role in ("system", "developer"), dropped))
    if turns[cut].role == "assistant":
        kept += [turn for turn in dropped if turn.role == "user"][-1:]
    return [*kept, *turns[cut:]]
