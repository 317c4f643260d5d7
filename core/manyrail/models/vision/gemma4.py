"""Gemma 4's towers: a vision transformer, or in the unified models a mere embedding of patches."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

from manyrail import sdk
from manyrail.layers.grid_rope import MAX_GRID_SIDE
from manyrail.layers.linear import ColumnParallelLinear
from manyrail.layers.norm import Norm, NormConfig
from manyrail.layers.patches import NUM_CHANNELS, average_pool
from manyrail.layers.sharding import Replicated
from manyrail.models.vision.config import TowerConfig
from manyrail.models.vision.gemma4_encoder import Gemma4Encoder
from manyrail.models.vision.gemma4_processor import Gemma4Processor
from manyrail.models.vision.tower import Tower
from manyrail.sdk.errors import CheckpointError
from manyrail.sdk.images import ImageTile

if TYPE_CHECKING:
    from torch import Tensor

    from manyrail.layers.runtime.builder import LayerBuilder
    from manyrail.layers.runtime.uploader import Uploader


class GridEmbedding(sdk.Module):
    """Learned positions: a column's embedding plus a row's.

    Its path is that of its one parameter, which stacks the two tables along `stack_dim`.
    """

    def __init__(self, num_positions: int, size: int, max_grid_side: int, stack_dim: int) -> None:
        if max_grid_side > min(num_positions, MAX_GRID_SIDE):
            raise CheckpointError(
                f"by max_soft_tokens, an image may be {max_grid_side} patches long, "
                f"but there are only {min(num_positions, MAX_GRID_SIDE)} positions"
            )
        self.shape = [num_positions, size]
        self.shape.insert(stack_dim, 2)
        self.max_grid_side = max_grid_side
        self.stack_dim = stack_dim
        self.activation_size = 3 * size

    def load(self, builder: LayerBuilder, path: str) -> None:
        tables = builder.weights.load(path, *self.shape).unbind(self.stack_dim)
        self._by_column, self._by_row = (
            builder.build_op(sdk.Embedding, table[: self.max_grid_side].contiguous())
            for table in tables
        )

    def __call__(self, rows: Tensor, columns: Tensor) -> Tensor:
        return self._by_column(columns) + self._by_row(rows)


class Pooler(sdk.Module):
    """Averages squares of patches, scales them up, and may standardize them.

    It computes in float32, because the bias may cancel most of a large feature.
    """

    def __init__(self, size: int, kernel_size: int, standardizes: bool) -> None:
        self.size = size
        self.kernel_size = kernel_size
        self.standardizes = standardizes
        self.activation_size = 3 * size

    def load(self, builder: LayerBuilder, path: str) -> None:
        if self.standardizes:
            self._bias, self._scale = (
                builder.weights.load_float32(f"{path}.{name}", self.size).clone().to(builder.device)
                for name in ("std_bias", "std_scale")
            )

    def __call__(self, features: Tensor, num_columns: int) -> Tensor:
        pooled: Tensor = average_pool(features, num_columns, self.kernel_size) * self.size**0.5
        if self.standardizes:
            pooled = (pooled - self._bias) * self._scale
        return pooled.to(features.dtype)


class Gemma4Projector(sdk.Module):
    """An RMSNorm without a weight, and a linear layer into the language model's embeddings."""

    def __init__(self, norm: NormConfig, output_size: int) -> None:
        self.norm = Norm(replace(norm, weight="none"))
        self.embedding_projection = ColumnParallelLinear(norm.size, Replicated(output_size))

    def __call__(self, features: Tensor) -> Tensor:
        return self.embedding_projection(self.norm(features))


class Gemma4Tower(Tower):
    model_types = ("gemma4",)
    stored_prefixes = ("vision_tower", "embed_vision")
    renames = ((r"^vision_tower\.(patch_embedder\.)?", ""), (r"^std_", "pooler.std_"))
    option_names = ("max_soft_tokens",)
    processor: Gemma4Processor

    def __init__(self, config: TowerConfig) -> None:
        vision = config.vision
        processor = Gemma4Processor(config)
        self.processor = processor
        self.encoder = Gemma4Encoder(vision)
        norm = self.encoder.norm_config
        patch_features = NUM_CHANNELS * processor.patch_size**2
        self.input_proj = ColumnParallelLinear(patch_features, Replicated(norm.size))
        num_positions = vision.size("position_embedding_size", 10_240)
        self.position_embedding_table = GridEmbedding(
            num_positions, norm.size, processor.max_grid_side, stack_dim=0
        )
        self.pooler = Pooler(norm.size, processor.kernel_size, vision.flag("standardize"))
        self.embed_vision = Gemma4Projector(norm, config.text_hidden_size)
        self.activation_size = 3 * patch_features  # they are uploaded in float32

    def forward(self, tile: ImageTile, upload: Uploader) -> Tensor:
        patches = upload.activations(2 * (self.processor.patches(tile) - 0.5))
        rows, columns = map(upload.indices, self.processor.positions(tile))
        embeddings = self.input_proj(patches) + self.position_embedding_table(rows, columns)
        num_columns = tile.width // self.processor.patch_size
        features = self.encoder(embeddings, num_columns, upload)
        return self.embed_vision(self.pooler(features, num_columns))


class Gemma4UnifiedTower(Tower):
    """Embeds one large patch for each token, and leaves all attention to the language model."""

    model_types = ("gemma4_unified",)
    stored_prefixes = ("vision_embedder", "embed_vision")
    renames = (
        (r"^(vision_embedder|embed_vision)\.(multimodal_embedder\.)?", ""),
        (r"^embedding_projection\.", "embed_vision.embedding_projection."),
    )
    option_names = ("max_soft_tokens",)
    processor: Gemma4Processor

    def __init__(self, config: TowerConfig) -> None:
        vision = config.vision
        processor = Gemma4Processor(config, merges_patches=True)
        self.processor = processor
        size = vision.size("mm_embed_dim", 3840)
        vision.expect("output_proj_dims", size)
        patch_features = NUM_CHANNELS * processor.patch_size**2
        layer_norm = NormConfig(size, eps=1e-5, kind="layer")  # whatever rms_norm_eps is
        self.patch_ln1 = Norm(layer_norm.over(patch_features))
        self.patch_dense = ColumnParallelLinear(patch_features, Replicated(size), bias=True)
        self.patch_ln2 = Norm(layer_norm)
        num_positions = vision.size("mm_posemb_size", 1120)
        self.pos_embedding = GridEmbedding(
            num_positions, size, processor.max_grid_side, stack_dim=1
        )
        self.pos_norm = Norm(layer_norm)
        rms_norm = NormConfig(size, vision.number("rms_norm_eps", 1e-6))
        self.embed_vision = Gemma4Projector(rms_norm, config.text_hidden_size)
        self.activation_size = 3 * patch_features  # they are uploaded in float32

    def forward(self, tile: ImageTile, upload: Uploader) -> Tensor:
        patches = upload.activations(self.processor.patches(tile))
        rows, columns = map(upload.indices, self.processor.positions(tile))
        embeddings = self.patch_ln2(self.patch_dense(self.patch_ln1(patches)))
        return self.embed_vision(self.pos_norm(embeddings + self.pos_embedding(rows, columns)))
