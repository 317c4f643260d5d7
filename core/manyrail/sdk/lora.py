"""The contract for low-rank adapters."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from manyrail.sdk.op import Op, OpContext

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class LoraSpec:
    """The room for adapters beside one linear layer."""

    inputs: int
    outputs: tuple[int, ...]
    """Of each projection that the layer stacks, such as query, key and value."""
    max_rank: int
    num_slots: int


@dataclass(frozen=True)
class LoraWeights:
    """One projection's update, `x @ a.T @ b.T`, as float32 host tensors of any strides."""

    a: Tensor  # [rank, inputs]
    b: Tensor  # [outputs, rank], with the adapter's scale in it


class Lora(Op):
    """Adds to a linear layer's result, dense or quantized, the update of each token's adapter.

    If invariant, a token's bits depend neither on its adapter's slot nor on the other slots.
    """

    name = "lora"

    @abstractmethod
    def __init__(self, context: OpContext, spec: LoraSpec) -> None:
        """Takes all the memory that the slots will need, since the cache gets what is left."""

    @abstractmethod
    def load(self, slot: int, updates: Sequence[LoraWeights | None]) -> None:
        """Replaces all that a slot holds, for captured steps too. No step in flight uses it.

        There is one update for each projection, of any rank up to `max_rank`, or None.
        """

    @abstractmethod
    def __call__(self, x: Tensor, y: Tensor, slots: Tensor) -> Tensor:
        """Takes the layer's input and result, and each token's loaded slot. May overwrite `y`.

        A token whose slot is -1 keeps its bits. NaN in a slot reaches its own tokens, and no other.
        """
