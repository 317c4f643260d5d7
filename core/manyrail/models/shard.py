"""One rank's part of a model whose heads and MLPs are split across ranks."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from manyrail.checkpoints.projection import Projection
from manyrail.sdk import LinearWeights


@dataclass(frozen=True)
class Shard:
    """The default is the whole model."""

    rank: int = 0
    size: int = 1
    sum_over_ranks: Callable[[Tensor], Tensor] = lambda x: x

    def share_of(self, count: int) -> int:
        if count % self.size:
            raise ValueError(f"{count} cannot be split over {self.size} ranks")
        return count // self.size

    def split_outputs(self, layer: Projection) -> Projection:
        return layer.outputs(self._part(layer.shape[0]))

    def split_inputs(self, layer: Projection) -> Projection:
        """The ranks' results are summed, so only one of them adds the bias."""
        if self.size == 1:
            return layer
        if not isinstance(whole := layer.weights, LinearWeights):
            raise ValueError("quantized weights cannot be split over ranks")
        weight = whole.weight[:, self._part(layer.shape[1])]
        return Projection(LinearWeights(weight, None if self.rank else whole.bias))

    def _part(self, count: int) -> slice:
        length = self.share_of(count)
        return slice(self.rank * length, (self.rank + 1) * length)
