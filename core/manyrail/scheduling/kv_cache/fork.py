"""Lets the `n` samples of a request share their prompt's last, partial block.

They share its full blocks through the prefix cache. Each writes to the last block, so it needs a
copy of that, from a sample that has computed it. Samples that start in the same step have no such
source, and each computes the block: waiting a step for less than a block would not pay.
"""

from collections.abc import Iterable

from manyrail.scheduling.sequence import Sequence


def find_fork_source(sequence: Sequence, running: Iterable[Sequence]) -> Sequence | None:
    """A running sequence that has computed the prompt which this sample is about to start on."""
    request = sequence.request
    if not request.sampling.sample_index or request.cache_salt is None:
        return None
    if sequence.num_output_tokens or sequence.needs_prompt_logprobs:
        return None
    for other in running:
        if (
            other.num_committed_tokens >= len(request.prompt_token_ids)
            and other.paused_time is None  # or it could lose its blocks before the copy is made
            and other.request.cache_salt == request.cache_salt
            and other.request.adapter == request.adapter
            and other.request.prompt_token_ids == request.prompt_token_ids
            and other.request.image_spans == request.image_spans
        ):
            return other
    return None
