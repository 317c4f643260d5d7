"""Carries the factors of quantized weights through changes, where they still hold afterwards."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from manyrail.sdk import QuantizedWeights, SuperBlocks


def have_like_factors(all_weights: Sequence[QuantizedWeights]) -> bool:
    """Whether these weights, of one format, all have factors that mean the same, or all none."""
    kinds = {(weights.factored_scales is None, weights.code_shift) for weights in all_weights}
    return len(kinds) == 1


def carry_factors(
    sources: Sequence[QuantizedWeights],
    result: QuantizedWeights,
    change: Callable[[list[SuperBlocks]], SuperBlocks],
) -> QuantizedWeights:
    """Gives `result` the factors of the `sources` that it was made from, if they all have any.

    `change` does to the sources' factors what was done to their scales.
    """
    if sources[0].factored_scales is None or not have_like_factors(sources):
        return result
    scales = [weights.factored_scales for weights in sources if weights.factored_scales]
    offsets = [weights.factored_offsets for weights in sources if weights.factored_offsets]
    return result.with_factors(
        change(scales), change(offsets) if offsets else None, sources[0].code_shift
    )


def replace_options(weights: QuantizedWeights, **options: Any) -> QuantizedWeights:
    """Replaces `bias` or `round_inputs`. They change no weight, so the factors stay."""
    return carry_factors([weights], replace(weights, **options), lambda factors: factors[0])
