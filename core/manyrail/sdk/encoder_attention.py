"""The contract for an encoder's attention, which has no cache and no causal mask."""

from __future__ import annotations

from abc import abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from manyrail.sdk.op import Op, OpContext

if TYPE_CHECKING:
    import numpy as np
    from torch import Tensor


@dataclass(frozen=True)
class EncoderAttentionSpec:
    """Describes one layer. Its heads are those of this rank alone."""

    num_heads: int
    """The query heads."""
    num_kv_heads: int
    """Query head `h` reads KV head `h // (num_heads // num_kv_heads)`."""
    head_size: int
    """The features of a head.

    `Capabilities.head_sizes` does not apply, so decline a size that you lack: 72 and 80 are common.
    """
    scale: float
    """Multiplies `query @ key` before the softmax."""
    max_distance: int | None = None
    """A query sees the keys at most this far away, on either side. None is all of them."""


class PackedSequences(NamedTuple):
    """Where the sequences start that lie end to end in a batch, also known as `cu_seqlens`.

    The first starts at 0. A sequence may be empty. Any tokens after the last sequence are padding,
    which may hold anything, as may their output.
    """

    host: np.ndarray
    """`[sequences + 1]`, in the index dtype."""
    device: Tensor
    """`[sequences + 1]`, in the index dtype: the same, on the device."""


class EncoderAttention(Op):
    """Bidirectional attention within each sequence of a packed batch. It is never captured."""

    name = "encoder_attention"

    @abstractmethod
    def __init__(
        self, context: OpContext, spec: EncoderAttentionSpec, relative_bias: Tensor | None = None
    ) -> None:
        """Takes one layer's description.

        Args:
            relative_bias: `[num_heads, 2 * reach + 1]`, in float32. A scaled score gains its head's
                entry `reach + clamp(key_position - query_position, -reach, reach)`.
        """

    @abstractmethod
    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, sequences: PackedSequences
    ) -> Tensor:
        """Computes `softmax(query @ key.T * scale + bias) @ value` for each head and sequence.

        With `OpContext.allow_bfloat16`, both products may round their operands to bfloat16.

        Args:
            query: `[tokens, num_heads, head_size]`, in the activation dtype.
            key: `[tokens, num_kv_heads, head_size]`, in the activation dtype.
            value: `[tokens, num_kv_heads, head_size]`, in the activation dtype.

        Returns:
            `[tokens, num_heads * head_size]`, in the activation dtype.
        """
