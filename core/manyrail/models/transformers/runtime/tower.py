"""Runs a transformers model's vision tower on the platform's kernels."""

import logging
from collections.abc import Collection, Iterator
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from manyrail import sdk
from manyrail.layers.runtime.builder import LayerBuilder
from manyrail.layers.runtime.uploader import Uploader
from manyrail.models.transformers.description import Description, path_pattern
from manyrail.models.transformers.runtime.attention import ENCODER, route_attention
from manyrail.models.transformers.runtime.errors import refuse_on_error
from manyrail.models.transformers.runtime.image_check import Sample
from manyrail.models.transformers.runtime.interception import run_up_to
from manyrail.models.transformers.runtime.kernels import KernelInstaller
from manyrail.models.transformers.runtime.processor import unpack
from manyrail.models.transformers.runtime.tower_attention import TowerAttention
from manyrail.models.transformers.runtime.weights import NamedTensors, PretrainedWeights
from manyrail.sdk.images import ImageTile

logger = logging.getLogger(__name__)

# Of the features' norm. Rounding to 16 bits at each of a deep tower's layers adds up.
_EXACT_TOLERANCE = 0.01
_ROUNDED_TOLERANCE = 0.25


class Tower:
    """Runs the model's own forward pass on an image's tokens, as far as the language model.

    So `get_image_features` gets the arguments that the model gives it, and any scale applies.
    """

    def __init__(
        self, weights: PretrainedWeights, description: Description, sample: Sample, upload: Uploader
    ) -> None:
        """Holds on to the tower's tensors, which the language model drops as it loads."""
        self._weights = weights
        self._language_model = weights.model.get_submodule(description.language_model)
        self._sample = sample
        self._uploader = upload
        self._roots = list(
            _subtrees(weights.model, "", sample.called_modules, description.called_modules)
        )
        modules = [module for root in self._roots for module in root.modules()]
        self._stored = {each: (dict(each._parameters), dict(each._buffers)) for each in modules}
        widths = [each.out_features for each in modules if isinstance(each, nn.Linear)]
        self.activation_size = 4 * max(widths, default=description.hidden_size)

    def load(self, builder: LayerBuilder) -> None:
        """Raises `Unsupported` unless the sample's features then are transformers' own."""
        modules = list(self._stored)
        for module in modules:
            parameters, buffers = self._stored.pop(module)
            module._parameters.update(parameters)
            module._buffers.update(buffers)
        # A tower is never quantized on load.
        builder = replace(builder, weights=NamedTensors({}, self._weights.dtype))
        installer = KernelInstaller(self._weights, self._sample.called_modules, builder)
        attention = TowerAttention(builder.build_op, self._uploader)
        try:
            with refuse_on_error("its vision tower fails on our kernels"):
                installer.install_tower(modules)
                for root in self._roots:
                    route_attention(root, ENCODER, attention)
                self._check(_ROUNDED_TOLERANCE if builder.round_inputs else _EXACT_TOLERANCE)
        except sdk.Unsupported:
            installer.drop(modules)
            raise

    def forward(self, tile: ImageTile) -> Tensor:
        """An image that the model's code fails on gets NaN, which fails its request alone."""
        try:
            with refuse_on_error("The vision tower fails on an image"):
                return self._encode(tile)
        except sdk.Unsupported as reason:
            logger.error("%s", reason)
            hidden_size = self._sample.features.shape[1]
            return self._uploader.activations(np.full((tile.num_tokens, hidden_size), np.nan))

    def _encode(self, tile: ImageTile) -> Tensor:
        upload = self._uploader
        arrays = {name: unpack(tensor) for name, tensor in tile.tensors.items()}
        inputs = {name: _upload(array, upload) for name, array in arrays.items()}
        embeddings = run_up_to(self._language_model, self._weights.model, inputs)["inputs_embeds"]
        rows = np.flatnonzero(arrays["input_ids"] == self._sample.image_token_id)
        features: Tensor = embeddings[0].index_select(0, upload.indices(rows))
        return features.to(upload.dtype)

    def _check(self, tolerance: float) -> None:
        expected = self._sample.features
        features = self._encode(self._sample.tile).cpu().float()
        if not (features - expected).norm() <= tolerance * expected.norm():
            raise sdk.Unsupported(
                "its image features differ from transformers' own, "
                "as when they overflow their dtype or depend on the prompt"
            )


def _subtrees(
    module: nn.Module, path: str, wanted: Collection[str], unwanted: Collection[str]
) -> Iterator[nn.Module]:
    """The largest that have a module whose `path_pattern` is wanted, and none that is unwanted."""
    patterns = {path_pattern(name) for name, _ in module.named_modules(prefix=path)}
    if patterns.isdisjoint(wanted):
        return
    if patterns.isdisjoint(unwanted):
        yield module
        return
    for name, child in module.named_children():
        yield from _subtrees(child, f"{path}.{name}" if path else name, wanted, unwanted)


def _upload(array: np.ndarray, upload: Uploader) -> Tensor:
    if array.dtype == np.float32:
        return upload.activations(array)
    return upload.indices(array).to(torch.from_numpy(array).dtype)
