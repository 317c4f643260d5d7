"""Slices a quantized weight along its input features, for row parallelism, without requantizing."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from manyrail.checkpoints.quantized.factors import carry_factors
from manyrail.checkpoints.quantized.packing import pack_nibbles, unpack
from manyrail.sdk import QuantizedWeights, SuperBlocks
from manyrail.sdk.errors import SettingsError
from manyrail.utils.numbers import ceil_div

_GROUP_SIZE_MULTIPLE = 16  # kernels take group sizes that are multiples of this


def slice_inputs(weights: QuantizedWeights, inputs: slice) -> QuantizedWeights:
    """Keeps a range of input features, whose ends must be even.

    A range that starts inside a group gets smaller groups, which repeat the original scales. One
    that cuts a super-block loses the factors.
    """
    if weights.layout in ("mxfp4", "nvfp4"):
        return _slice_whole_groups(weights, inputs)
    start = inputs.start
    stop = inputs.stop
    group_size = weights.group_size
    codes_per_byte = 2 if weights.layout == "int4" else 1
    in_one_group = start // group_size == (stop - 1) // group_size
    new_group_size = stop - start if in_one_group else math.gcd(group_size, start)
    source_groups = torch.arange(start, stop, new_group_size) // group_size
    sliced = replace(
        weights,
        codes=weights.codes[:, start // codes_per_byte : stop // codes_per_byte],
        group_size=new_group_size,
        scales=weights.scales[:, source_groups],
        offsets=None if weights.offsets is None else weights.offsets[:, source_groups],
    )
    size = SuperBlocks.SIZE
    cuts_super_block = start % size or (stop % size and stop < weights.shape[1])
    if cuts_super_block or new_group_size != group_size:
        return sliced

    def slice_factors(parts: list[SuperBlocks]) -> SuperBlocks:
        (whole,) = parts
        coarse = whole.coarse[:, start // size : ceil_div(stop, size)]
        return SuperBlocks(coarse, whole.fine[:, source_groups])

    return carry_factors([weights], sliced, slice_factors)


def _slice_whole_groups(weights: QuantizedWeights, inputs: slice) -> QuantizedWeights:
    """Slices a 4-bit float layout, whose group size is fixed."""
    group_size = weights.group_size
    if inputs.start % group_size or inputs.stop % group_size:
        raise SettingsError(
            f"this tensor_parallel_size gives a rank inputs {inputs.start} to {inputs.stop} of "
            f"{weights.shape[1]}, but {weights.layout} weights split only at multiples of "
            f"{group_size}; use fewer ranks"
        )
    return replace(
        weights,
        codes=weights.codes[:, inputs.start // 2 : inputs.stop // 2],
        scales=weights.scales[:, inputs.start // group_size : inputs.stop // group_size],
    )


def slice_permuted_inputs(
    weights: QuantizedWeights, order: Tensor, inputs: slice
) -> tuple[QuantizedWeights, Tensor]:
    """Keeps a range of input features of a weight with activation order.

    Every group keeps some of its columns, and is padded to the size of the fullest. Also returns
    the new input order, in which -1 marks the padding.
    """
    kept_columns = ((order >= inputs.start) & (order < inputs.stop)).nonzero()[:, 0]
    group_ids = kept_columns // weights.group_size
    num_groups = weights.scales.shape[1]
    kept_per_group = group_ids.bincount(minlength=num_groups)
    max_kept = int(kept_per_group.max())
    new_group_size = ceil_div(max_kept, _GROUP_SIZE_MULTIPLE) * _GROUP_SIZE_MULTIPLE

    group_starts = kept_per_group.cumsum(0) - kept_per_group
    index_in_group = torch.arange(len(kept_columns)) - group_starts[group_ids]
    new_columns = group_ids * new_group_size + index_in_group

    num_columns = num_groups * new_group_size
    source_columns = order.new_zeros(num_columns)
    source_columns[new_columns] = kept_columns
    new_order = order.new_full([num_columns], -1)
    new_order[new_columns] = order[kept_columns] - inputs.start

    if weights.layout == "int4":
        codes = pack_nibbles(unpack(weights.codes, 4)[:, source_columns])
    else:
        codes = weights.codes[:, source_columns]
    return replace(weights, codes=codes, group_size=new_group_size), new_order
