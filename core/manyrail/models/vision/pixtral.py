"""Mistral 3's tower, Pixtral: a vision transformer over a whole image, whose rows end in breaks."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

from PIL import Image

from manyrail.layers.attention import AttentionConfig
from manyrail.layers.encoder import EncoderSelfAttention, PreNormEncoderLayer, run_pre_norm_layers
from manyrail.layers.grid_rope import MAX_GRID_SIDE, AxialRope
from manyrail.layers.linear import ColumnParallelLinear
from manyrail.layers.mlp import Mlp, MlpConfig
from manyrail.layers.norm import AddNorm, Norm, NormConfig
from manyrail.layers.patches import NUM_CHANNELS, PatchEmbedding, cut_patches, group_neighbours
from manyrail.layers.sharding import Replicated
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
from manyrail.sdk.errors import RequestError
from manyrail.sdk.images import ImageTile
from manyrail.sdk.vision import ImageProcessor, ProcessedImage
from manyrail.utils.numbers import ceil_div

if TYPE_CHECKING:
    from torch import Tensor

    from manyrail.layers.runtime.uploader import Uploader

_NORM_EPS = 1e-5
_DEFAULTS = {
    "hidden_size": 1024,
    "intermediate_size": 4096,
    "num_hidden_layers": 24,
    "num_attention_heads": 16,
    "patch_size": 16,
}


class PixtralProcessor(ImageProcessor):
    """Shrinks an image to fit `longest_edge`, and rounds its sides up to whole tokens."""

    def __init__(self, config: TowerConfig, patch_size: int, merge_size: int) -> None:
        processor = config.processor.with_defaults(size={"longest_edge": 1024})
        processor.expect("do_resize", True)
        processor.expect("do_center_crop", False)
        self._patch_size = patch_size
        self._token_size = patch_size * merge_size
        max_edge = MAX_GRID_SIDE // merge_size * self._token_size
        self._longest_edge = processor.section("size").size("longest_edge", at_most=max_edge)
        self._resampling = read_resampling(processor, Image.Resampling.BICUBIC)
        self._break_token = str(processor.get("image_break_token", "[IMG_BREAK]"))
        self._end_token = str(processor.get("image_end_token", "[IMG_END]"))
        self.placeholder = str(processor.get("image_token", "[IMG]"))
        model = config.model.with_aliases(image_token_index="image_token_id")
        self.image_token_id = model.count("image_token_index", 10)

        max_side = ceil_div(self._longest_edge, self._token_size)
        self.max_tile_tokens = _span_length(max_side, max_side)
        self.max_tile_patches = (max_side * merge_size) ** 2

    def __call__(self, image: Image.Image) -> ProcessedImage:
        divisor = max(1, max(image.size) / self._longest_edge)
        sides = [ceil_div(int(side / divisor), self._token_size) for side in image.size]
        if not all(sides):
            raise RequestError(
                f"an image of {image.width} x {image.height} pixels is too narrow: "
                f"nothing is left of it at a length of {self._longest_edge}"
            )
        num_columns, num_rows = sides
        size = (num_columns * self._token_size, num_rows * self._token_size)
        resized = image.resize(size, self._resampling)
        tile = new_tile(
            resized, self._patch_size, _span_length(num_rows, num_columns), num_columns + 1
        )
        rows = [self.placeholder * num_columns] * num_rows
        return ProcessedImage(self._break_token.join(rows) + self._end_token, [tile])


def _span_length(num_rows: int, num_columns: int) -> int:
    """A grid's image tokens, and the breaks between its rows."""
    return num_rows * (num_columns + 1) - 1


class PixtralTower(Tower):
    model_types = ("mistral3",)
    stored_prefixes = ("vision_tower", "multi_modal_projector")
    renames = (
        (r"^vision_tower\.(transformer\.)?", ""),
        (r"\.attention_norm\.", ".input_layernorm."),
        (r"\.ffn_norm\.", ".post_attention_layernorm."),
        (r"\.attention\.", ".self_attn."),
        (r"\.feed_forward\.", ".mlp."),
        (r"^multi_modal_projector\.(patch_merger\.)?", ""),
        (r"^linear_1\.", "projector.up_proj."),
        (r"^linear_2\.", "projector.down_proj."),
    )
    option_names = ("size",)

    def __init__(self, config: TowerConfig) -> None:
        model = config.model
        vision = config.vision.with_defaults(**_DEFAULTS)
        vision.expect("model_type", "pixtral")
        vision.expect("num_channels", NUM_CHANNELS)
        model.expect("vision_feature_layer", -1, vision.num_layers)
        hidden_size = vision.size("hidden_size")
        patch_size = vision.size("patch_size")

        norm = NormConfig(hidden_size, _NORM_EPS)
        attention = AttentionConfig.multi_head(hidden_size, vision.size("num_attention_heads"))
        attention = replace(attention, qkv_bias=False, output_bias=False)
        mlp = MlpConfig.read(vision.with_defaults(hidden_act="gelu"))
        self.patch_conv = PatchEmbedding(patch_size, hidden_size, bias=False)
        self.ln_pre = Norm(norm)
        self.rope = AxialRope(attention.head_size, read_axial_theta(vision), staggered=True)
        self.layers = [
            PreNormEncoderLayer(EncoderSelfAttention(attention), Mlp(mlp), norm)
            for _ in range(vision.num_layers)
        ]

        self.merge_size = model.size("spatial_merge_size", 2)
        projector = MlpConfig(
            hidden_size,
            config.text_hidden_size,
            model.activation("projector_hidden_act", "gelu"),
            gated=False,
            bias=model.flag("multimodal_projector_bias"),
        )
        self.norm = AddNorm(NormConfig.read(model.section("text_config")).over(hidden_size))
        self.merging_layer = ColumnParallelLinear(
            hidden_size * self.merge_size**2, Replicated(hidden_size)
        )
        self.projector = MlpProjector(projector, config.text_hidden_size)
        self.activation_size = 4 * hidden_size

        self.normalize = PixelNormalizer.read(config.processor.with_defaults(**CLIP_STATISTICS))
        self.processor = PixtralProcessor(config, patch_size, self.merge_size)

    def forward(self, tile: ImageTile, upload: Uploader) -> Tensor:
        grid = cut_patches(self.normalize(tile), self.patch_conv.patch_size)
        num_rows, num_columns, _ = grid.shape
        embeddings = self.ln_pre(self.patch_conv(upload.activations(grid).flatten(0, 1)))
        sequence = upload.one_sequence(tile.num_patches)
        rotate = self.rope.over(num_rows, num_columns, upload)
        patches, _ = self.norm(*run_pre_norm_layers(self.layers, embeddings, sequence, rotate))
        squares = group_neighbours(patches, num_columns, self.merge_size)
        by_feature = squares.transpose(1, 2).flatten(1)
        return self.projector(self.merging_layer(by_feature))
