"""Selects and concatenates the rows of weights, treating each of their tensors alike."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch import Tensor

from manyrail.checkpoints.quantized.factors import carry_factors
from manyrail.sdk import LinearWeights, QuantizedWeights, SuperBlocks

WeightsT = TypeVar("WeightsT", bound=LinearWeights | QuantizedWeights)


def tensors_of(weights: LinearWeights | QuantizedWeights) -> dict[str, Tensor]:
    """Returns the tensors by field name, without any factors. Each has a row for each output."""
    return {name: value for name, value in vars(weights).items() if isinstance(value, Tensor)}


def select_rows(weights: WeightsT, rows: slice | Tensor) -> WeightsT:
    selected: WeightsT = _combine([weights], lambda tensors: tensors[0][rows])
    return selected


def concatenate_rows(parts: Sequence[WeightsT]) -> WeightsT:
    """Concatenates weights of one format."""
    return parts[0] if len(parts) == 1 else _combine(parts, torch.cat)


def collect_rows(
    template: QuantizedWeights, num_rows: int, parts: Iterable[QuantizedWeights]
) -> QuantizedWeights:
    """Like `concatenate_rows`, but holds one part at a time. They have `template`'s format."""
    whole: QuantizedWeights = _combine(
        [template], lambda tensors: tensors[0].new_empty(num_rows, *tensors[0].shape[1:])
    )
    start = 0
    for part in parts:
        stop = start + len(part.codes)
        for target, source in zip(_all_tensors(whole), _all_tensors(part), strict=True):
            target[start:stop] = source
        start = stop
    return whole


def _all_tensors(weights: QuantizedWeights) -> list[Tensor]:
    """Returns all the tensors, those of the factors included."""
    tensors = list(tensors_of(weights).values())
    for factors in filter(None, (weights.factored_scales, weights.factored_offsets)):
        tensors += [factors.coarse, factors.fine]
    return tensors


def _combine(parts: Sequence[Any], combine: Callable[[list[Tensor]], Tensor]) -> Any:
    names = tensors_of(parts[0])
    tensors = {name: combine([getattr(part, name) for part in parts]) for name in names}
    combined = replace(parts[0], **tensors)
    if isinstance(combined, LinearWeights):
        return combined

    def combine_factors(factors: list[SuperBlocks]) -> SuperBlocks:
        coarse = combine([each.coarse for each in factors])
        return SuperBlocks(coarse, combine([each.fine for each in factors]))

    return carry_factors(parts, combined, combine_factors)
