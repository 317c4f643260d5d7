"""Slices and merges streamed weights. Nothing is read until a kernel asks for rows."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from manyrail.checkpoints.quantized import sharding
from manyrail.checkpoints.quantized.factors import replace_options
from manyrail.checkpoints.rows import collect_rows, concatenate_rows, select_rows
from manyrail.sdk import QuantizedWeights, StreamedWeights

_VALUES_PER_READ = 1 << 21  # few enough for the temporaries to stay in the CPU's cache

Reader = Callable[[Sequence[range]], QuantizedWeights]


def range_by_range(read_range: Callable[[range], QuantizedWeights]) -> Reader:
    """Makes a `StreamedWeights.read` from a function that reads one range of rows."""
    return lambda ranges: concatenate_rows([read_range(rows) for rows in ranges])


def template_of(weights: QuantizedWeights | StreamedWeights) -> QuantizedWeights:
    """Weights that show the format of these, if not their values."""
    return weights.template if isinstance(weights, StreamedWeights) else weights


def read_whole(value: Any) -> Any:
    """Reads streamed weights, or those in a list, into `QuantizedWeights`. All else is kept."""
    if isinstance(value, list) and any(isinstance(item, StreamedWeights) for item in value):
        return [read_whole(item) for item in value]
    if not isinstance(value, StreamedWeights):
        return value
    output_size, input_size = value.shape
    step = max(1, _VALUES_PER_READ // input_size)
    rows = range(output_size)
    parts = (value.read([rows[start : start + step]]) for start in rows[::step])
    weights = collect_rows(value.template, output_size, parts)
    return replace_options(weights, bias=value.bias, round_inputs=value.round_inputs)


def select_outputs(stream: StreamedWeights, rows: slice | Tensor) -> StreamedWeights:
    source_rows = torch.arange(stream.output_size, device="cpu")[rows]

    def read_range(wanted: range) -> QuantizedWeights:
        # Rows are only ever reordered within a head, so few of those between are read in vain.
        sources = source_rows[wanted.start : wanted.stop]
        first, last = map(int, sources.aminmax())
        return select_rows(stream.read([range(first, last + 1)]), sources - first)

    bias = None if stream.bias is None else stream.bias[rows]
    return replace(stream, output_size=len(source_rows), read=range_by_range(read_range), bias=bias)


def slice_inputs(stream: StreamedWeights, inputs: slice) -> StreamedWeights:
    return replace(
        stream,
        read=lambda ranges: sharding.slice_inputs(stream.read(ranges), inputs),
        template=sharding.slice_inputs(stream.template, inputs),
    )


def concatenate(streams: Sequence[StreamedWeights]) -> StreamedWeights:
    """Concatenates the rows of streams that have one format, and like factors."""
    *starts, output_size = accumulate((stream.output_size for stream in streams), initial=0)

    def read(ranges: Sequence[range]) -> QuantizedWeights:
        parts = []
        for rows in ranges:
            for stream, start in zip(streams, starts, strict=True):
                own = range(max(rows.start - start, 0), min(rows.stop - start, stream.output_size))
                if own:
                    parts.append(stream.read([own]))
        return concatenate_rows(parts)

    biases = [stream.bias for stream in streams if stream.bias is not None]
    return replace(
        streams[0],
        output_size=output_size,
        read=read,
        code_values=sorted({code for stream in streams for code in stream.code_values}),
        bias=torch.cat(biases) if biases else None,
    )
