"""The contract for LoRA adapters."""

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
    """The shape of the LoRA slots of one linear layer."""

    inputs: int
    """The layer's number of input features."""
    outputs: tuple[int, ...]
    """The output features of each projection merged in the layer, such as query, key and value."""
    max_rank: int
    """The largest LoRA rank that a slot must hold."""
    num_slots: int
    """The number of adapters that can be loaded at once."""


@dataclass(frozen=True)
class LoraWeights:
    """One projection's update, `x @ a.T @ b.T`, as host tensors of any strides."""

    a: Tensor
    """`[rank, inputs]`, in float32."""
    b: Tensor
    """`[outputs, rank]`, in float32, already multiplied by the adapter's scale."""


class Lora(Op):
    """Adds each token's LoRA update to the output of a dense or quantized linear layer.

    If invariant, a token's bits depend neither on its adapter's slot nor on the other slots.
    """

    name = "lora"

    @abstractmethod
    def __init__(self, context: OpContext, spec: LoraSpec) -> None:
        """Allocates all the memory that the slots will need: the KV cache gets what is left."""

    @abstractmethod
    def load(self, slot: int, updates: Sequence[LoraWeights | None]) -> None:
        """Replaces a slot's adapter. Captured graphs must see the new weights too.

        `updates` has an entry for each projection: weights of any rank up to `max_rank`, or None
        if the adapter leaves it alone. No step in flight uses the slot.
        """

    @abstractmethod
    def __call__(self, x: Tensor, y: Tensor, slots: Tensor) -> Tensor:
        """Adds each token's update to `y`, which it may overwrite.

        A token whose slot is -1 keeps its bits. NaN in a slot reaches its own tokens, and no other.

        Args:
            x: `[tokens, inputs]`, in the activation dtype: the base layer's input.
            y: `[tokens, sum(outputs)]`, in the activation dtype: its output, with the projections
                side by side.
            slots: `[tokens]`, in the index dtype: each token's loaded slot, or -1.

        Returns:
            The shape of `y`, in the activation dtype.
        """
