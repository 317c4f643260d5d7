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
    num_kv_heads: int
    """Query head `h` reads KV head `h // (num_heads // num_kv_heads)`."""
    head_size: int
    scale: float
    """Multiplies `query @ key` before the softmax."""
    max_distance: int | None = None
    """A query sees the keys at most this far away, on either side. None is all of them."""


class PackedSequences(NamedTuple):
    """Where the sequences start that lie end to end in a batch: `[sequences + 1]`, or `cu_seqlens`.

    Both are in the index dtype, and start at 0. A sequence may be empty. Any tokens after the last
    sequence are padding, which may hold anything, as may their output.
    """

    host: np.ndarray
    device: Tensor


class EncoderAttention(Op):
    """Bidirectional attention within each sequence of a packed batch. It is never captured."""

    name = "encoder_attention"

    @abstractmethod
    def __init__(
        self, context: OpContext, spec: EncoderAttentionSpec, relative_bias: Tensor | None = None
    ) -> None:
        """`relative_bias` is a float32 host tensor, `[num_heads, 2 * reach + 1]`.

        A scaled score gains its entry `reach + clamp(key position - query position, ±reach)`.
        """

    @abstractmethod
    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, sequences: PackedSequences
    ) -> Tensor:
        """Takes `[tokens, heads, head_size]` each. Returns `[tokens, num_heads * head_size]`.

        With `OpContext.allow_bfloat16`, both products may round their operands to bfloat16.
        """
