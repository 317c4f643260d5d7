"""Linear layers, the gated MLP and embeddings, on dense or quantized weights."""

from torch import Tensor

from manyrail import sdk
from manyrail_kernels_cpu.activation import ACTIVATION_FEATURES
from manyrail_kernels_cpu.matrix import LAYOUT_FEATURES, PackedLayerArray, PackedMatrix, Weights
from manyrail_kernels_cpu.native import empty_float32, get_runtime, strided_heads


class Embedding(sdk.Embedding):
    """An embedding lookup."""

    invariant = capturable = True

    def __init__(self, context: sdk.OpContext, table: Tensor) -> None:
        self._table = PackedMatrix(context, sdk.LinearWeights(table))

    def __call__(self, ids: Tensor) -> Tensor:
        return self._table.embedding_lookup(ids)


class Linear(sdk.Linear, sdk.QuantizedLinear):
    """A GEMM, with its bias added in the epilogue."""

    invariant = capturable = True
    features = LAYOUT_FEATURES
    streams_weights = True

    def __init__(self, context: sdk.OpContext, weights: Weights) -> None:
        self._matrix = PackedMatrix(context, weights, allow_int16=context.allow_int16)

    def __call__(self, x: Tensor) -> Tensor:
        return self._matrix.multiply(x)


class BatchedLinear(sdk.BatchedLinear):
    """A GEMM for each head, in one kernel."""

    invariant = capturable = True

    def __init__(self, context: sdk.OpContext, weight: Tensor) -> None:
        self._runtime = get_runtime(context)
        self._num_heads, self._out_features, self._in_features = weight.shape
        matrices = [PackedMatrix(context, sdk.LinearWeights(head)) for head in weight]
        self._layers = PackedLayerArray(matrices, self._out_features, self._in_features)

    def __call__(self, x: Tensor) -> Tensor:
        num_tokens = len(x)
        out = empty_float32(num_tokens, self._num_heads, self._out_features)
        self._runtime.library.batched_linear(
            self._runtime.num_threads,
            self._layers.data_ptr,
            self._num_heads,
            *strided_heads(x, self._num_heads, self._in_features),
            num_tokens,
            out.data_ptr(),
        )
        return out


# The two contracts differ in `required_features`, which core calls only on a contract itself.
class GatedMlp(sdk.GatedMlp, sdk.QuantizedGatedMlp):  # type: ignore[misc]
    """Two GEMMs, with the activation fused into the first one's epilogue."""

    invariant = capturable = True
    features = (*LAYOUT_FEATURES, *ACTIVATION_FEATURES, "ungated")
    streams_weights = True

    def __init__(
        self,
        context: sdk.OpContext,
        gate_up: Weights,
        down: Weights,
        activation: sdk.ActivationSpec | sdk.Ungated,
    ) -> None:
        self._gate_up = PackedMatrix(context, gate_up, activation, context.allow_int16)
        self._down = PackedMatrix(context, down, allow_int16=context.allow_int16)

    def __call__(self, x: Tensor) -> Tensor:
        return self._down.multiply(self._gate_up.multiply(x))


class TiedEmbedding(sdk.TiedEmbedding, sdk.QuantizedTable):
    """An embedding and an LM head that share one packed table."""

    invariant = capturable = True
    features = LAYOUT_FEATURES
    streams_weights = True

    def __init__(self, context: sdk.OpContext, table: Tensor | Weights) -> None:
        weights = sdk.LinearWeights(table) if isinstance(table, Tensor) else table
        self._table = PackedMatrix(context, weights)

    def embed(self, ids: Tensor) -> Tensor:
        return self._table.embedding_lookup(ids)

    def project(self, x: Tensor) -> Tensor:
        return self._table.multiply(x)
