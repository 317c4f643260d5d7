"""The contract for manifold-constrained hyper-connections (mHC): a residual of several streams."""

from __future__ import annotations

from abc import abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING

from manyrail.sdk.op import Op, OpContext

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class HyperConnectionSpec:
    """Describes how one sublayer reads and writes the streams."""

    num_streams: int
    """The residual streams, `n`."""
    norm_eps: float
    """Added to the mean square of a token's streams, under the root."""
    eps: float
    """Keeps `pre`, `mix` and Sinkhorn's divisors above zero."""
    num_iterations: int
    """Of Sinkhorn's normalization. At least 1."""


class HyperConnection(Op):
    """Mixes `n` streams into a sublayer's input, and its output back into them. All in float32:

        flat = a token's streams, end to end
        logits = (weight @ flat) / sqrt(mean(flat * flat) + norm_eps) * scale + bias
        pre = sigmoid(logits[:n]) + eps
        post = 2 * sigmoid(logits[n : 2 * n])
        mix = softmax of each row of logits[2 * n :], as an n by n matrix, + eps

    Then `mix` is normalized by columns, and `num_iterations - 1` times by rows and by columns: each
    row or column is divided by its sum plus `eps`.
    """

    name = "hyper_connection"

    @abstractmethod
    def __init__(
        self,
        context: OpContext,
        spec: HyperConnectionSpec,
        weight: Tensor,
        scale: Tensor,
        bias: Tensor,
    ) -> None:
        """Takes one sublayer's parameters.

        Args:
            weight: `[(2 + n) * n, n * features]`, in float32.
            scale: `[(2 + n) * n]`, in float32.
            bias: `[(2 + n) * n]`, in float32.
        """

    @abstractmethod
    def read(self, streams: Tensor) -> tuple[Tensor, Tensor]:
        """Computes the sublayer's input, `sum(pre[i] * streams[:, i])`, and the coefficients.

        Args:
            streams: Contiguous `[tokens, n, features]`, in the activation dtype.

        Returns:
            The input, `[tokens, features]` in the activation dtype, and the coefficients,
            contiguous `[tokens, 1 + n, n]` in float32: `post`, and then the rows of `mix`.
        """

    @abstractmethod
    def write(self, streams: Tensor, x: Tensor, coefficients: Tensor) -> Tensor:
        """Computes new streams, of which `j` is `post[j] * x + sum(mix[i, j] * streams[:, i])`.

        Args:
            streams: Contiguous `[tokens, n, features]`, in the activation dtype.
            x: `[tokens, features]`, in the activation dtype: the sublayer's output.
            coefficients: `[tokens, 1 + n, n]`, in float32, from `read`.

        Returns:
            Contiguous `[tokens, n, features]`, in the activation dtype.
        """
