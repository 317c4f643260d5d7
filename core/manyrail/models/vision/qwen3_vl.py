"""The tower of Qwen3-VL and Qwen3.5: a vision transformer over a whole image, in its own shape."""

from __future__ import annotations

import math
from dataclasses import replace
from itertools import product
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image

from manyrail import sdk
from manyrail.checkpoints.config_reader import ConfigReader
from manyrail.layers.attention import AttentionConfig
from manyrail.layers.embedding import Embedding
from manyrail.layers.encoder import EncoderSelfAttention, PreNormEncoderLayer
from manyrail.layers.grid_rope import MAX_GRID_SIDE, AxialRope
from manyrail.layers.mlp import Mlp, MlpConfig
from manyrail.layers.norm import Norm, NormConfig
from manyrail.layers.patches import (
    NUM_CHANNELS,
    PatchEmbedding,
    cut_patches,
    group_neighbours,
)
from manyrail.models.vision.config import (
    CLIP_STATISTICS,
    PixelNormalizer,
    TowerConfig,
    new_tile,
    read_axial_theta,
    read_resampling,
)
from manyrail.models.vision.projector import MlpProjector
from manyrail.models.vision.tower import Tower
from manyrail.sdk.errors import CheckpointError, RequestError
from manyrail.sdk.images import ImageTile
from manyrail.sdk.vision import ImageProcessor, ProcessedImage

if TYPE_CHECKING:
    from torch import Tensor

    from manyrail.layers.runtime.builder import LayerBuilder
    from manyrail.layers.runtime.uploader import Uploader

_MAX_ASPECT_RATIO = 200
_NORM_EPS = 1e-6
_DEFAULTS = {
    "depth": 27,
    "hidden_size": 1152,
    "intermediate_size": 4304,
    "num_heads": 16,
    "patch_size": 16,
    "spatial_merge_size": 2,
    "temporal_patch_size": 2,
    "num_position_embeddings": 2304,
    "deepstack_visual_indexes": [8, 16, 24],
}


class Qwen3VlProcessor(ImageProcessor):
    """Resizes an image to whole tokens, between `min_pixels` and `max_pixels`."""

    placeholder = "<|image_pad|>"

    def __init__(
        self, config: TowerConfig, image_token_id: int, patch_size: int, merge_size: int
    ) -> None:
        processor = config.processor
        processor.expect("do_resize", True)
        processor.expect("patch_size", patch_size)
        processor.expect("merge_size", merge_size)
        self._min_pixels = _read_pixels(config, "min_pixels", "shortest_edge", 56 * 56)
        self._max_pixels = _read_pixels(config, "max_pixels", "longest_edge", 28 * 28 * 1280)
        self._resampling = read_resampling(processor, Image.Resampling.BICUBIC)
        self._patch_size = patch_size
        self._token_size = patch_size * merge_size
        self.image_token_id = image_token_id
        self.max_tile_tokens = self._most_tokens()
        self.max_tile_patches = self.max_tile_tokens * merge_size**2

    def __call__(self, image: Image.Image) -> ProcessedImage:
        described = f"an image of {image.width} x {image.height} pixels"
        if max(image.size) > _MAX_ASPECT_RATIO * min(image.size):
            raise RequestError(
                f"{described} is too narrow: this model takes aspect ratios "
                f"up to {_MAX_ASPECT_RATIO}"
            )
        num_columns, num_rows = self._smart_resize(image)
        size = (num_columns * self._token_size, num_rows * self._token_size)
        if max(size) > MAX_GRID_SIDE * self._patch_size:
            raise RequestError(f"{described} would be over {MAX_GRID_SIDE} patches long")
        num_tokens = num_rows * num_columns
        resized = image.resize(size, self._resampling)
        tile = new_tile(resized, self._patch_size, num_tokens, num_columns)
        return ProcessedImage(self.placeholder * num_tokens, [tile])

    def _smart_resize(self, image: Image.Image) -> list[int]:
        """The width and the height, in tokens."""
        token_size = self._token_size
        nearest = [round(side / token_size) for side in image.size]
        num_pixels = math.prod(nearest) * token_size**2
        if num_pixels > self._max_pixels:
            divisor = math.sqrt(math.prod(image.size) / self._max_pixels)
            return [max(1, math.floor(side / divisor / token_size)) for side in image.size]
        if num_pixels < self._min_pixels:
            factor = math.sqrt(self._min_pixels / math.prod(image.size))
            return [math.ceil(side * factor / token_size) for side in image.size]
        return nearest

    def _most_tokens(self) -> int:
        """Rounding a side up, to one token or to `min_pixels`, can go past `max_pixels`."""
        min_tokens = self._min_pixels / self._token_size**2
        max_tokens = self._max_pixels / self._token_size**2
        one_row = math.sqrt(max_tokens * _MAX_ASPECT_RATIO)
        long_side = math.sqrt(min_tokens * _MAX_ASPECT_RATIO)
        enlarged = (long_side + 1) * (long_side / _MAX_ASPECT_RATIO + 1)
        return math.ceil(max(max_tokens, one_row, enlarged))


def _read_pixels(config: TowerConfig, key: str, size_key: str, default: int) -> int:
    """A bound that has two names. The user's counts under either."""
    for values in (config.options, config.processor):
        num_pixels = values.size_or_none(key) or values.section("size").size_or_none(size_key)
        if num_pixels:
            return num_pixels
    return default


class StillPatchEmbedding(PatchEmbedding):
    """A Conv3d over several frames of a video, to which an image is one frame repeated."""

    def __init__(self, patch_size: int, hidden_size: int, num_frames: int) -> None:
        super().__init__(patch_size, hidden_size, bias=True)
        self.num_frames = num_frames
        self.activation_size += num_frames * NUM_CHANNELS * patch_size**2

    def load_weight(self, builder: LayerBuilder, name: str) -> Tensor:
        shape = (self.hidden_size, NUM_CHANNELS, self.num_frames, self.patch_size, self.patch_size)
        return builder.weights.load(name, *shape).transpose(1, 2)

    def __call__(self, patches: Tensor) -> Tensor:
        # Summing the frames' weights instead would round them.
        return super().__call__(patches.repeat(1, self.num_frames))


class InterpolatedEmbedding(Embedding):
    """A square grid of learned positions, stretched bilinearly from corner to corner of another."""

    def __init__(self, num_positions: int, size: int) -> None:
        super().__init__(num_positions, size)
        self.side = math.isqrt(num_positions)

    def add_to(self, patches: Tensor, num_rows: int, num_columns: int, upload: Uploader) -> Tensor:
        corners = product(self._neighbours(num_rows), self._neighbours(num_columns))
        terms = (
            self(upload.indices(np.add.outer(rows * self.side, columns).ravel()))
            * upload.activations(np.outer(row_weights, column_weights).reshape(-1, 1))
            for (rows, row_weights), (columns, column_weights) in corners
        )
        return patches + sum(terms)

    def _neighbours(self, count: int) -> list[tuple[np.ndarray, np.ndarray]]:
        """Along one axis: the learned positions below and above each place, and their weights."""
        places = np.linspace(0, self.side - 1, count)
        below = places.astype(np.int64)
        above = np.minimum(below + 1, self.side - 1)
        fraction = places - below
        return [(below, 1 - fraction), (above, fraction)]


class PatchMerger(sdk.Module):
    """Makes a token of each square of patches, which it normalizes one by one or together."""

    def __init__(
        self, norm: NormConfig, merge_size: int, output_size: int, norms_squares: bool
    ) -> None:
        square_size = norm.size * merge_size**2
        mlp = MlpConfig(square_size, square_size, "gelu", gated=False, bias=True)
        self.merge_size = merge_size
        self.norm = Norm(norm.over(square_size) if norms_squares else norm)
        self.mlp = MlpProjector(mlp, output_size)

    def __call__(self, patches: Tensor, num_columns: int) -> Tensor:
        squares = group_neighbours(patches, num_columns, self.merge_size)
        normalized = self.norm(squares.view(-1, self.norm.config.size))
        return self.mlp(normalized.view(len(squares), -1))


class Qwen3VlTower(Tower):
    model_types = ("qwen3_vl", "qwen3_vl_moe")
    stored_prefixes = ("visual",)
    renames = (
        (r"^visual\.", ""),
        (r"^patch_embed\.proj\.", "patch_embed."),
        (r"^blocks\.", "layers."),
        (r"\.norm1\.", ".input_layernorm."),
        (r"\.norm2\.", ".post_attention_layernorm."),
        (r"\.attn\.qkv\.", ".self_attn.qkv_proj."),
        (r"\.attn\.proj\.", ".self_attn.o_proj."),
        (r"(\.mlp)?\.linear_fc1\.", ".mlp.up_proj."),
        (r"(\.mlp)?\.linear_fc2\.", ".mlp.down_proj."),
    )
    option_names = ("min_pixels", "max_pixels", "size")
    default_image_token_id = 151_655

    def __init__(self, config: TowerConfig) -> None:
        vision = config.vision.with_defaults(**_DEFAULTS).with_aliases(num_hidden_layers="depth")
        vision.expect("in_channels", NUM_CHANNELS)
        vision.expect("out_hidden_size", config.text_hidden_size)
        hidden_size = vision.size("hidden_size")
        patch_size = vision.size("patch_size")
        merge_size = vision.size("spatial_merge_size")

        norm = NormConfig(hidden_size, _NORM_EPS, kind="layer")
        attention = AttentionConfig.multi_head(hidden_size, vision.size("num_heads"))
        attention = replace(attention, stored_fused=True)
        activation = vision.activation("hidden_act", "gelu_pytorch_tanh")
        intermediate_size = vision.size("intermediate_size")
        mlp = MlpConfig(hidden_size, intermediate_size, activation, gated=False, bias=True)
        num_frames = vision.size("temporal_patch_size")
        self.patch_embed = StillPatchEmbedding(patch_size, hidden_size, num_frames)
        self.pos_embed = InterpolatedEmbedding(vision.size("num_position_embeddings"), hidden_size)
        self.rope = AxialRope(attention.head_size, read_axial_theta(vision))
        self.layers = [
            PreNormEncoderLayer(EncoderSelfAttention(attention), Mlp(mlp), norm)
            for _ in range(vision.num_layers)
        ]

        self.output_size = config.text_hidden_size
        self.deepstack_indices = self.read_deepstack_indices(vision)
        self.num_deepstack_layers = len(self.deepstack_indices)
        self.merger = PatchMerger(norm, merge_size, self.output_size, norms_squares=False)
        self.deepstack_merger_list = [
            PatchMerger(norm, merge_size, self.output_size, norms_squares=True)
            for _ in self.deepstack_indices
        ]
        self.activation_size = 4 * hidden_size

        image_token_id = config.model.count("image_token_id", self.default_image_token_id)
        self.normalize = PixelNormalizer.read(config.processor.with_defaults(**CLIP_STATISTICS))
        self.processor = Qwen3VlProcessor(config, image_token_id, patch_size, merge_size)

    def read_deepstack_indices(self, vision: ConfigReader) -> list[int]:
        """The layers whose outputs go to the language model's first layers too."""
        indices = vision.layer_indices("deepstack_visual_indexes")
        if indices != [index for index in range(vision.num_layers) if index in indices]:
            raise CheckpointError(
                f"deepstack_visual_indexes must rise and be below {vision.num_layers}, "
                f"not {indices}"
            )
        return indices

    def forward(self, tile: ImageTile, upload: Uploader) -> Tensor:
        grid = cut_patches(self.normalize(tile), self.patch_embed.patch_size)
        num_rows, num_columns, _ = grid.shape
        hidden_states = self.patch_embed(upload.activations(grid).flatten(0, 1))
        hidden_states = self.pos_embed.add_to(hidden_states, num_rows, num_columns, upload)

        sequence = upload.one_sequence(tile.num_patches)
        rotate = self.rope.over(num_rows, num_columns, upload)
        residual = hidden_states.new_zeros(hidden_states.shape)
        shape = (tile.num_tokens, 1 + self.num_deepstack_layers, self.output_size)
        features = hidden_states.new_empty(shape)
        for index, layer in enumerate(self.layers):
            hidden_states, residual = layer(hidden_states, residual, sequence, rotate)
            if index in self.deepstack_indices:
                level = self.deepstack_indices.index(index)
                merger = self.deepstack_merger_list[level]
                features[:, 1 + level] = merger(hidden_states + residual, num_columns)
        features[:, 0] = self.merger(hidden_states + residual, num_columns)
        return features.flatten(1)


class Qwen35Tower(Qwen3VlTower):
    """The same, without deepstack."""

    model_types = ("qwen3_5", "qwen3_5_moe")
    default_image_token_id = 248_056

    def read_deepstack_indices(self, vision: ConfigReader) -> list[int]:
        return []
