"""Linear layers and tables. Quantized weights are decoded a tile at a time, inside the product."""

from torch import Tensor

from manyrail import sdk
from manyrail_kernels_triton.matrix import Matrix, Weights


class _Layer:
    invariant = capturable = True

    def __init__(self, context: sdk.OpContext, weights: Weights) -> None:
        self._matrix = Matrix(context, [weights])

    def __call__(self, x: Tensor) -> Tensor:
        return self._matrix.multiply(x)


class _Table:
    invariant = capturable = True

    def __init__(self, context: sdk.OpContext, table: Tensor | sdk.QuantizedWeights) -> None:
        weights = sdk.LinearWeights(table) if isinstance(table, Tensor) else table
        self._matrix = Matrix(context, [weights])

    def embed(self, ids: Tensor) -> Tensor:
        return self._matrix.rows(ids)

    def project(self, x: Tensor) -> Tensor:
        return self._matrix.multiply(x)


class Linear(_Layer, sdk.Linear):
    pass


class QuantizedLinear(_Layer, sdk.QuantizedLinear):
    pass


class TiedEmbedding(_Table, sdk.TiedEmbedding):
    pass


class QuantizedTable(_Table, sdk.QuantizedTable):
    pass
