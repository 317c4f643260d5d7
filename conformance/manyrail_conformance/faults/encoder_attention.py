"""Bugs in an encoder's attention."""

from dataclasses import replace

import torch
from torch import Tensor

from manyrail import sdk
from manyrail.reference.encoder_attention import EncoderAttention
from manyrail_conformance.faults.fault import Fault, make_caught_by

FAULTS: list[Fault] = []
caught_by = make_caught_by(FAULTS)

_CASES = "attention/encoder"


class _EditsBias(EncoderAttention):
    def __init__(
        self, context: sdk.OpContext, spec: sdk.EncoderAttentionSpec, bias: Tensor | None = None
    ) -> None:
        super().__init__(context, spec, None if bias is None else self.edit_bias(spec, bias))

    def edit_bias(self, spec: sdk.EncoderAttentionSpec, bias: Tensor) -> Tensor:
        raise NotImplementedError


class _EditsInputs(EncoderAttention):
    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, sequences: sdk.PackedSequences
    ) -> Tensor:
        query, key, value = self.edit_inputs(query, key, value)
        return super().__call__(query, key, value, sequences)

    def edit_inputs(self, query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
        raise NotImplementedError


class _EditsSequences(EncoderAttention):
    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, sequences: sdk.PackedSequences
    ) -> Tensor:
        starts = torch.tensor(self.edit_starts(sequences.host.tolist(), len(query)))
        return super().__call__(query, key, value, sdk.PackedSequences(starts.numpy(), starts))

    def edit_starts(self, starts: list[int], num_tokens: int) -> list[int]:
        raise NotImplementedError


@caught_by(f"{_CASES}/mixed/tiny/bfloat16")
class OneSequence(_EditsSequences):
    """An encoder's batch is taken for one sequence."""

    def edit_starts(self, starts: list[int], num_tokens: int) -> list[int]:
        return [0, starts[-1]]


@caught_by(f"{_CASES}/isolation/full/bfloat16")
class AttendsToPadding(_EditsSequences):
    """An encoder's last sequence runs to the end of the padding."""

    def edit_starts(self, starts: list[int], num_tokens: int) -> list[int]:
        return [*starts[:-1], num_tokens]


@caught_by(f"{_CASES}/empty/bfloat16")
class StopsAtEmptySequence(_EditsSequences):
    """An empty sequence is taken for the end of an encoder's batch."""

    def edit_starts(self, starts: list[int], num_tokens: int) -> list[int]:
        repeats = (index for index, start in enumerate(starts) if start in starts[:index])
        return starts[: next(repeats, None)]


@caught_by(f"{_CASES}/steps/bfloat16")
class KeepsFirstPlan(_EditsSequences):
    """An encoder's sequences are read again only if the number of tokens changes."""

    _starts: tuple[int, ...] = (0,)

    def edit_starts(self, starts: list[int], num_tokens: int) -> list[int]:
        if self._starts[-1] != starts[-1]:
            self._starts = tuple(starts)
        return list(self._starts)


@caught_by(f"{_CASES}/isolation/full/bfloat16")
class MasksNeighboursByMultiplying(_EditsInputs):
    """The value after a sequence's last is masked out by a weight of zero."""

    def edit_inputs(self, query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
        return [query, key, value + 0 * value.roll(-1, dims=0)]


@caught_by(f"{_CASES}/sizes/head72/bfloat16")
class WholeVectorsOfFeatures(_EditsInputs):
    """An encoder's scores leave out the features after the last whole 16."""

    def edit_inputs(self, query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
        end = self._spec.head_size // 16 * 16
        return [query[..., :end], key[..., :end], value]


@caught_by(f"{_CASES}/layouts/bfloat16")
class ValuesHaveKeysStride(_EditsInputs):
    """An encoder's values are read with the stride of its keys."""

    def edit_inputs(self, query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
        return [query, key, value.as_strided(value.shape, key.stride())]


@caught_by(f"{_CASES}/mixed/tiny/bfloat16")
class ScalesQueriesInPlace(_EditsInputs):
    """An encoder's queries are changed in place, though its output is right."""

    def edit_inputs(self, query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
        return [query.mul_(2), key / 2, value]


@caught_by(f"{_CASES}/scale/flat/float32")
class RoundsKeysUnasked(_EditsInputs):
    """An encoder's keys are rounded to bfloat16 without `allow_bfloat16`."""

    def edit_inputs(self, query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
        return [query, key.bfloat16(), value]


@caught_by(f"{_CASES}/invariance/full/float32")
class DependsOnBatchSize(_EditsInputs):
    """Declared invariant, but an encoder's last bits follow the size of its batch."""

    invariant = True

    def edit_inputs(self, query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
        return [query, key, value * (1 + 2**-23) if len(query) > 320 else value]


@caught_by(f"{_CASES}/max_distance/64/bfloat16")
class ExclusiveDistance(EncoderAttention):
    """A key exactly `max_distance` away is hidden."""

    def __init__(
        self, context: sdk.OpContext, spec: sdk.EncoderAttentionSpec, bias: Tensor | None = None
    ) -> None:
        distance = spec.max_distance and spec.max_distance - 1
        super().__init__(context, replace(spec, max_distance=distance), bias)


@caught_by(f"{_CASES}/scale/negative/float32")
class MaximumStartsAtZero(EncoderAttention):
    """An encoder's running maximum starts at zero, so that very low scores all underflow."""

    def _scores(self, query: Tensor, key: Tensor, first_distance: int) -> Tensor:
        scores = super()._scores(query, key, first_distance)
        return (scores - scores.amax(-1, keepdim=True).clamp(min=0)).exp().log()


@caught_by(f"{_CASES}/relative_bias/512/bfloat16")
class MirroredBias(_EditsBias):
    """The relative bias is indexed by the query's position less the key's."""

    def edit_bias(self, spec: sdk.EncoderAttentionSpec, bias: Tensor) -> Tensor:
        return bias.flip(1)


@caught_by(f"{_CASES}/relative_bias/5/bfloat16")
class NoBiasBeyondReach(_EditsBias):
    """Keys beyond the relative bias's reach get none."""

    def edit_bias(self, spec: sdk.EncoderAttentionSpec, bias: Tensor) -> Tensor:
        return torch.nn.functional.pad(bias, (1, 1))


@caught_by(f"{_CASES}/relative_bias/128/bfloat16")
class BiasByKVHead(_EditsBias):
    """A query head gets the relative bias at its KV head's index."""

    def edit_bias(self, spec: sdk.EncoderAttentionSpec, bias: Tensor) -> Tensor:
        return bias[torch.arange(spec.num_heads) * spec.num_kv_heads // spec.num_heads]
