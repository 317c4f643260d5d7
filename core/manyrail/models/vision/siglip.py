"""SigLIP's vision transformer: square images of one size, with learned positions."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from manyrail import sdk
from manyrail.checkpoints.config_reader import ConfigReader
from manyrail.layers.attention import AttentionConfig
from manyrail.layers.embedding import Embedding
from manyrail.layers.encoder import EncoderSelfAttention, PreNormEncoderLayer, run_pre_norm_layers
from manyrail.layers.mlp import Mlp, MlpConfig
from manyrail.layers.norm import AddNorm, NormConfig
from manyrail.layers.patches import NUM_CHANNELS, PatchEmbedding, cut_patches

if TYPE_CHECKING:
    from torch import Tensor

    from manyrail.layers.runtime.builder import LayerBuilder
    from manyrail.layers.runtime.uploader import Uploader

SIGLIP_NAMES = (
    (r"\.embeddings\.", "."),
    (r"\.encoder\.layers\.", ".layers."),
    (r"\.layer_norm1\.", ".input_layernorm."),
    (r"\.layer_norm2\.", ".post_attention_layernorm."),
    (r"\.out_proj\.", ".o_proj."),
    (r"\.mlp\.fc1\.", ".mlp.up_proj."),
    (r"\.mlp\.fc2\.", ".mlp.down_proj."),
)
_DEFAULTS = {
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
    "image_size": 224,
    "patch_size": 16,
}


class Siglip(sdk.Module):
    def __init__(self, config: ConfigReader) -> None:
        config = config.with_defaults(**_DEFAULTS)
        config.expect("num_channels", NUM_CHANNELS)
        self.hidden_size = config.size("hidden_size")
        self.image_size = config.size("image_size")
        self.patch_size = config.size("patch_size")
        self.grid_size = self.image_size // self.patch_size

        norm = NormConfig(self.hidden_size, config.number("layer_norm_eps", 1e-6), kind="layer")
        attention = AttentionConfig.multi_head(self.hidden_size, config.size("num_attention_heads"))
        activation = config.activation("hidden_act", "gelu_pytorch_tanh")
        mlp = MlpConfig(
            self.hidden_size, config.size("intermediate_size"), activation, gated=False, bias=True
        )
        self.patch_embedding = PatchEmbedding(self.patch_size, self.hidden_size, bias=True)
        self.position_embedding = Embedding(self.grid_size**2, self.hidden_size)
        self.layers = [
            PreNormEncoderLayer(EncoderSelfAttention(attention), Mlp(mlp), norm)
            for _ in range(config.num_layers)
        ]
        self.post_layernorm = AddNorm(norm)
        self.activation_size = 4 * self.hidden_size

    def load(self, builder: LayerBuilder, path: str) -> None:
        super().load(builder, path)
        builder.weights.skip(f"{path}.head")  # which pools an image to one vector

    def __call__(self, pixels: np.ndarray, upload: Uploader) -> Tensor:
        """Takes normalized pixels, and returns `[grid_size * grid_size, hidden_size]`."""
        num_patches = self.grid_size**2
        patches = upload.activations(cut_patches(pixels, self.patch_size).reshape(num_patches, -1))
        positions = upload.indices(np.arange(num_patches))
        embeddings = self.patch_embedding(patches) + self.position_embedding(positions)
        streams = run_pre_norm_layers(self.layers, embeddings, upload.one_sequence(num_patches))
        return self.post_layernorm(*streams)[0]
