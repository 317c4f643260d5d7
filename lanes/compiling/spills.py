"""The register spills that no launch config removes. Any other fails the lane."""

import re
from typing import NamedTuple


class KnownSpill(NamedTuple):
    targets: str
    """A pattern for their names."""
    kernel: str
    cases: str
    """A pattern for the start of a case's dtype and name, such as `float32 head 512`."""
    max_bytes: int


KNOWN_SPILLS = (
    # Their table converts FP8 with integer ops, for both products.
    KnownSpill(
        "sm_8.|sm_120", "attend_latent", "bfloat16 latent 512, 128 heads, sparse, float8", 56
    ),
)


def allowed_spill_bytes(target: str, kernel: str, case: str) -> int:
    """The bound of the first entry that matches."""
    for spill in KNOWN_SPILLS:
        is_subject = spill.kernel == kernel and re.fullmatch(spill.targets, target)
        if is_subject and re.match(spill.cases, case):
            return spill.max_bytes
    return 0
