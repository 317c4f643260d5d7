"""Estimates, from the weights alone, how large each input of a linear layer tends to be.

A weight's error costs in proportion to its input's mean square, and a few features of the residual
stream are far larger than the rest. Those are the ones that earlier layers have large rows for.

The estimates read only the checkpoint, so every rank and pipeline stage arrives at the same.
"""

from functools import cached_property

import torch
from torch import Tensor

from manyrail.checkpoints.model_config import ModelConfig, Sublayer
from manyrail.checkpoints.quantized.quantize import map_row_chunks
from manyrail.checkpoints.quantized.reduction import pairwise_sum_
from manyrail.checkpoints.weights import Weights

# Relative to the median. These bound the harm of a wrong estimate, and keep the fits well-posed.
_MIN_IMPORTANCE = 1 / 8
_MAX_IMPORTANCE = 1024


class InputImportance:
    """The relative mean square of each input feature, for the layers whose source is known."""

    def __init__(self, weights: Weights, model: ModelConfig) -> None:
        self._weights = weights
        self._sublayers = model.sublayers
        self._hidden_size = model.hidden_size

    def estimate(self, module: str, output_size: int, input_size: int) -> Tensor | None:
        """Returns `[input_size]` positive values, or None if nothing is known of these inputs."""
        path = module
        while path and path not in self._sublayers:
            path = path.rpartition(".")[0]
        if not path:
            return None
        parent, _, leaf_name = module.rpartition(".")
        if leaf_name == "down_proj" and output_size == self._hidden_size:
            return self._of_mlp_activations(parent, input_size, self._by_sublayer[path])
        is_output = module in self._sublayers[path].output_projections
        return None if is_output or input_size != self._hidden_size else self._by_sublayer[path]

    @cached_property
    def _by_sublayer(self) -> dict[str, Tensor]:
        """The importance of each sublayer's normalized input."""
        by_sublayer = {}
        written = torch.zeros(self._hidden_size, device="cpu")
        for path, sublayer in self._sublayers.items():
            # Large features build up over the layers, as noise would not: the cube fits them best.
            size = _relative(written)
            gain = self._norm_gain(sublayer)
            by_sublayer[path] = _bounded(gain * gain * size * size * size)
            for projection, input_size in sublayer.output_projections.items():
                if self._weights.has(f"{projection}.weight"):
                    written += self._output_variances(projection, self._hidden_size, input_size)
        return by_sublayer

    def _norm_gain(self, sublayer: Sublayer) -> Tensor:
        if sublayer.norm_weight is None or not self._weights.has(sublayer.norm_weight):
            return torch.ones(self._hidden_size, device="cpu")
        weight = self._weights.load_float32(sublayer.norm_weight, self._hidden_size)
        return weight + 1 if sublayer.is_zero_centered else weight

    def _of_mlp_activations(self, mlp: str, size: int, inputs: Tensor) -> Tensor | None:
        """The variance of `gate * up`. Without a gate, the estimate is no better than none."""

        def variances(name: str, output_size: int) -> Tensor:
            return self._output_variances(f"{mlp}.{name}", output_size, len(inputs), inputs)

        if self._weights.has(f"{mlp}.gate_proj.weight"):
            gate = variances("gate_proj", size)
            up = variances("up_proj", size)
        elif self._weights.has(f"{mlp}.gate_up_proj.weight"):
            gate, up = variances("gate_up_proj", 2 * size).chunk(2)
        else:
            return None
        return _bounded(gate * up)

    def _output_variances(
        self, module: str, output_size: int, input_size: int, inputs: Tensor | None = None
    ) -> Tensor:
        """The variance of each output, given independent inputs of these variances, or of 1."""

        def of_rows(rows: Tensor) -> tuple[Tensor]:
            terms = rows * rows
            if inputs is not None:
                terms *= inputs
            return (pairwise_sum_(terms.T),)

        weight = self._weights.load(f"{module}.weight", output_size, input_size)
        return map_row_chunks(weight, of_rows)[0]


def _relative(values: Tensor) -> Tensor:
    """Divides by the median. A damaged weight is reported when it loads, so here NaN becomes 1."""
    return (values / values.median()).nan_to_num_(nan=1)


def _bounded(values: Tensor) -> Tensor:
    return _relative(values).clamp_(_MIN_IMPORTANCE, _MAX_IMPORTANCE)
