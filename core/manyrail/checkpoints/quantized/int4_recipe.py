"""What `quantization="int4"` does with each matrix: 4 bits for most, 5 where errors cost most.

The extra bits add up to no more than those of llama.cpp's Q4_K_M. A platform that would hold five
bits in a byte gets none.
"""

import re

from torch import Tensor

from manyrail.checkpoints.model_config import ModelConfig
from manyrail.checkpoints.quantized.affine import to_affine
from manyrail.checkpoints.quantized.importance import InputImportance
from manyrail.checkpoints.weights import Weights
from manyrail.sdk import QuantizedWeights, SuperBlocks

_VOCABULARY_TABLES = ("embed_tokens", "lm_head")
_LAYER_INDEX = re.compile(r"layers\.(\d+)\.")
# All of a merged projection's parts, so that it stays one matmul.
_ATTENTION_INPUT = re.compile(r"\.(self_attn\.(?!o_)\w+|(q|k|v|qkv)_proj)$")
_MAX_SMALL_HIDDEN_SIZE = 2048


class Int4Recipe:
    """Chooses each matrix's format and the importance of its inputs, and quantizes it."""

    def __init__(self, dense: Weights, model: ModelConfig | None, has_five_bits: bool) -> None:
        self._has_five_bits = has_five_bits
        self._model = model
        self._importance = None if model is None else InputImportance(dense, model)

    def takes_table(self, module: str) -> bool:
        """An LM head needs five bits, and survives them only if the norm before it is known."""
        model = self._model
        if model is None or "lm_head" not in model.sublayers or module not in _VOCABULARY_TABLES:
            return False
        return self._has_five_bits or not _is_head(model, module)

    def quantize(self, module: str, weight: Tensor) -> QuantizedWeights:
        if self._model is None or self._importance is None:
            return to_affine(weight, bits=4)
        importance = self._importance.estimate(module, *weight.shape)
        bits = choose_bits(self._model, module) if self._has_five_bits else 4
        return to_affine(weight, bits, importance)


def choose_bits(model: ModelConfig, module: str) -> int:
    """The width of one linear layer's or table's codes. A layer's experts all get the same."""
    is_sensitive = (
        _is_head(model, module) or _ATTENTION_INPUT.search(module) or _is_outer_mlp(model, module)
    )
    return 5 if is_sensitive or _is_small_and_unaligned(model.hidden_size) else 4


def _is_head(model: ModelConfig, module: str) -> bool:
    return module in _VOCABULARY_TABLES and module in model.sublayers


def _is_small_and_unaligned(hidden_size: int) -> bool:
    """Small models lose much at 4 bits, and at these widths Q4_K_M gives them 5 or more too."""
    is_small = SuperBlocks.SIZE < hidden_size < _MAX_SMALL_HIDDEN_SIZE
    return is_small and hidden_size % SuperBlocks.SIZE != 0


def _is_outer_mlp(model: ModelConfig, module: str) -> bool:
    """The first MLPs write the residual stream's largest features, and the last cancel them."""
    layer = _LAYER_INDEX.match(module)
    if layer is None:
        return False
    depth = (int(layer[1]) + 0.5) / model.num_layers
    if module.endswith(".down_proj"):
        return not 1 / 16 < depth < 15 / 16
    return module.endswith((".gate_proj", ".up_proj", ".gate_up_proj")) and depth >= 31 / 32
