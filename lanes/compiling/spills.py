"""The register spills that the launch configs still have. Any other fails the lane."""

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
    # An Intel sub-group holds its operands at their whole width, and no tile is under 16 x 16.
    KnownSpill("pvc", "attend_pages", "float32 head 128", 512),
    KnownSpill("pvc|dg2", "attend_pages", r"\w+ head 128", 8192),
    KnownSpill("pvc", "attend_pages", "bfloat16 head 256", 32768),
    KnownSpill("pvc", "attend_pages", "bfloat16 head 512", 131072),
    KnownSpill("pvc", "attend_packed", "bfloat16 encoder 256", 32768),
    KnownSpill("pvc", "attend_packed", "bfloat16 encoder 512", 131072),
    KnownSpill("pvc", "attend_latent", "bfloat16 latent 512", 131072),
    KnownSpill("pvc|dg2", "score_tokens", "bfloat16 token indexer", 16384),
    KnownSpill("pvc", "score_spans", "bfloat16 block indexer", 32768),
    KnownSpill("pvc", "matmul", "float16 8 quantized experts", 1024),
    KnownSpill("dg2", "attend_pages", "float32 head 64, group 4, float8", 64),
    KnownSpill("dg2", "attend_pages", r"\w+ head 256", 16384),
    KnownSpill("dg2", "attend_pages", "bfloat16 head 512", 65536),
    KnownSpill("dg2", "attend_packed", "bfloat16 encoder 72", 4096),
    KnownSpill("dg2", "attend_latent", "bfloat16 latent 512", 65536),
    KnownSpill("dg2", "reduce_segments", "bfloat16 latent 512", 64),
    KnownSpill("dg2", "score_spans", "bfloat16 block indexer", 16384),
    KnownSpill("dg2", "select_top_k", "bfloat16 block indexer", 1024),
    KnownSpill("dg2", "matmul", "float32 gated layer", 512),
    # The row-wise tile that keeps DG2's other kernels from spilling costs this one a little.
    KnownSpill("dg2", "write_cache", "bfloat16 head 128, group 4, int8", 256),
    # These two have one tile for every GPU, and DG2's registers are half as wide.
    KnownSpill("dg2", "causal_conv", "bfloat16 (delta rule|mamba2)", 8192),
    KnownSpill("dg2", "group_by_expert", "bfloat16 8 experts", 4096),
)


def allowed_spill_bytes(target: str, kernel: str, case: str) -> int:
    """The bound of the first entry that matches."""
    for spill in KNOWN_SPILLS:
        is_subject = spill.kernel == kernel and re.fullmatch(spill.targets, target)
        if is_subject and re.match(spill.cases, case):
            return spill.max_bytes
    return 0
