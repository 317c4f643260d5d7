"""The register spills that no launch config removes. Any other fails the lane."""

import re
from typing import NamedTuple


class KnownSpill(NamedTuple):
    target: str
    kernel: str
    cases: str
    """A pattern for the start of a case's dtype and name, such as `float32 head 512`."""
    max_bytes: int


KNOWN_SPILLS: tuple[KnownSpill, ...] = ()


def allowed_spill_bytes(target: str, kernel: str, case: str) -> int:
    """The bound of the first entry that matches."""
    for spill in KNOWN_SPILLS:
        if (spill.target, spill.kernel) == (target, kernel) and re.match(spill.cases, case):
            return spill.max_bytes
    return 0
