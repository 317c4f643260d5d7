"""Carries the factors of quantized weights through changes, where they still hold afterwards."""

from collections.abc import Callable, Sequence

from manyrail.sdk import QuantizedWeights, SuperBlocks


def have_like_factors(all_weights: Sequence[QuantizedWeights]) -> bool:
    """Whether all these weights, which are of one format, have factors that mean the same."""
    code_shift = all_weights[0].code_shift
    return all(
        weights.factored_scales is not None and weights.code_shift == code_shift
        for weights in all_weights
    )


def carry_factors(
    sources: Sequence[QuantizedWeights],
    result: QuantizedWeights,
    change: Callable[[list[SuperBlocks]], SuperBlocks],
) -> QuantizedWeights:
    """Gives `result` the factors of the `sources` that it was made from, if they all have any.

    `change` does to the sources' factors what was done to their scales.
    """
    if not have_like_factors(sources):
        return result
    scales = [weights.factored_scales for weights in sources if weights.factored_scales]
    offsets = [weights.factored_offsets for weights in sources if weights.factored_offsets]
    return result.with_factors(
        change(scales), change(offsets) if offsets else None, sources[0].code_shift
    )
