"""Quantizes a dense checkpoint while it loads."""

from torch import Tensor

from manyrail.checkpoints.model_config import ModelConfig
from manyrail.checkpoints.projection import Projection
from manyrail.checkpoints.quantized.int4_recipe import Int4Recipe
from manyrail.checkpoints.quantized.quantize import to_fp8, to_int8
from manyrail.checkpoints.weights import EMBEDDING_TABLES, Weights
from manyrail.sdk import LinearWeights, QuantizedWeights
from manyrail.sdk.errors import CheckpointError

_KEPT_DENSE = (
    "embed_positions",
    "embed_token_types",
    "gate",  # a router is tiny, and its errors change experts
    "router",
    "shared_expert_gate",
    "weights_proj",  # likewise, an indexer's errors change tokens
    "kv_b_proj",  # latent attention holds it dense anyway
    "o_a_proj",  # and so does a grouped output projection
)
_TABLES = (*EMBEDDING_TABLES, "lm_head")  # FP8, or plain int4, costs far more quality here
_KEPT_INT8 = (
    "in_proj_a",  # the delta rule's gates are tiny, and their errors build up in its state
    "in_proj_b",
    "in_proj_ba",
    "b_proj",
    "block_inject_weight",  # as tiny, and it scales a whole sublayer
)


class QuantizedOnLoad(Weights):
    """Wraps dense weights, and quantizes each linear layer to int8, int4 or FP8 as it is loaded.

    Without `model`, int4 treats all matrices alike, and leaves the tables in int8.
    """

    def __init__(
        self,
        dense: Weights,
        layout: str,
        model: ModelConfig | None = None,
        packs_narrow_codes: bool = False,
    ) -> None:
        self._dense = dense
        self.dtype = dense.dtype
        self.quantization = layout
        self._layout = layout
        self._int4 = Int4Recipe(dense, model, has_five_bits=packs_narrow_codes)

    def has(self, name: str) -> bool:
        return self._dense.has(name)

    def load(self, name: str, *shape: int) -> Tensor:
        return self._dense.load(name, *shape)

    def load_float32(self, name: str, *shape: int) -> Tensor:
        return self._dense.load_float32(name, *shape)

    def load_integers(self, name: str, *shape: int, limit: int) -> Tensor:
        return self._dense.load_integers(name, *shape, limit=limit)

    def load_projection(self, module: str, output_size: int, input_size: int) -> Projection:
        return self._quantize(module, self._dense.load_projection(module, output_size, input_size))

    def load_rows(self, module: str, output_size: int, input_size: int, rows: slice) -> Projection:
        return self._quantize(module, self._dense.load_rows(module, output_size, input_size, rows))

    def load_cache_scales(self, attention_module: str) -> tuple[float, float] | None:
        return self._dense.load_cache_scales(attention_module)

    def skip(self, module: str) -> None:
        self._dense.skip(module)

    def check_all_loaded(self) -> None:
        self._dense.check_all_loaded()

    def _quantize(self, module: str, projection: Projection) -> Projection:
        leaf_name = module.split(".")[-1]
        if leaf_name in _KEPT_DENSE or not isinstance(projection.weights, LinearWeights):
            return projection
        weights = self._quantize_matrix(module, leaf_name, projection.weights.weight)
        for values in (weights.scales, weights.offsets):
            if values is not None and not values.isfinite().all():
                raise CheckpointError(
                    f"cannot quantize {module}: it has NaN, infinite or huge weights"
                )
        return Projection(weights)

    def _quantize_matrix(self, module: str, leaf_name: str, weight: Tensor) -> QuantizedWeights:
        if leaf_name in _KEPT_INT8:
            return to_int8(weight)
        is_table = leaf_name in _TABLES
        if self._layout == "fp8" and not is_table:
            return to_fp8(weight)
        has_even_rows = weight.shape[1] % 2 == 0
        suits_int4 = has_even_rows and (not is_table or self._int4.takes_table(module))
        if self._layout == "int4" and suits_int4:
            return self._int4.quantize(module, weight)
        return to_int8(weight)
