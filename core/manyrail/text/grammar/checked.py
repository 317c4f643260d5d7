"""A grammar that has passed its trial."""

from typing import NamedTuple


class CheckedGrammar(NamedTuple):
    lark: str
    parent_id: str
    """Names the user's request, whose sequences share one allowance of work."""
    compile_seconds: float
    """Of processor time, in the trial."""
