"""The contract that compresses each span of a sequence's tokens to one vector, its entry.

Span `i` is the tokens from position `i * span` up to the next span. It is complete at its last
token, so a query at position `p` has `(p + 1) // span` complete spans.

A paged cache keeps an entry in the block of the span's last token, at the index
`position % block_size // span`. Either of `span` and `block_size` may be the larger.
"""

from __future__ import annotations

from abc import abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING

from manyrail.sdk.op import OpContext
from manyrail.sdk.recurrent import StateCache, StateSpec

if TYPE_CHECKING:
    from torch import Tensor


def entries_per_block(block_size: int, span: int) -> int:
    """The most spans that can end in one block."""
    return -(-block_size // span)


@dataclass(frozen=True)
class GatedPoolSpec(StateSpec):
    """Describes layers that pool spans of tokens."""

    size: int
    """The features of an entry."""
    span: int
    """The tokens in a span."""
    overlaps: bool = False
    """Whether an entry also pools the span before its own."""

    @property
    def input_size(self) -> int:
        """The features of a token: `size`, or twice that with `overlaps`."""
        return 2 * self.size if self.overlaps else self.size

    @property
    def block_shape(self) -> tuple[int, ...]:
        """`(num_layers, 3, input_size)`: each feature's `peak`, `total` and `weighted`."""
        return (self.num_layers, 3, self.input_size)


class GatedPool(StateCache):
    """A mean over a span's tokens, weighted by a softmax for each feature. For each token, in turn:

        if position % span == 0: peak, total, weighted = -inf, 0, 0
        score = gate + bias[position % span]
        new_peak = max(peak, score)
        total = total * exp(peak - new_peak) + exp(score - new_peak)
        weighted = weighted * exp(peak - new_peak) + exp(score - new_peak) * x
        peak = new_peak
        output = (weighted / total)[-size:]

    With `overlaps`, the first `size` features are for the next span's entry. At the start of each
    span but a sequence's first, the last `size` are not reset: they take over the state of the
    first `size`, before those are reset.
    """

    name = "gated_pool"
    spec: GatedPoolSpec

    @abstractmethod
    def __init__(self, context: OpContext, spec: GatedPoolSpec) -> None:
        """Takes the group's description."""
        self.spec = spec

    @abstractmethod
    def load_weights(self, layer: int, bias: Tensor) -> None:
        """Takes one layer's parameters.

        Args:
            bias: `[span, input_size]`, in float32.
        """

    @abstractmethod
    def __call__(self, layer: int, x: Tensor, gate: Tensor, positions: Tensor) -> Tensor:
        """Runs one layer over the planned step.

        Args:
            x: `[tokens, input_size]`, in the activation dtype.
            gate: `[tokens, input_size]`, in the activation dtype.
            positions: `[tokens]`, in the index dtype.

        Returns:
            `[tokens, size]`, in the activation dtype. The row of a span's last token is the span's
            entry.
        """
