"""Rotary position embeddings."""

from __future__ import annotations

from typing import TYPE_CHECKING

from manyrail import sdk
from manyrail.checkpoints.rope_config import RopeConfig
from manyrail.layers.grid_rope import GridRope
from manyrail.layers.linear import sibling
from manyrail.layers.norm import NormConfig

if TYPE_CHECKING:
    from torch import Tensor

    from manyrail.layers.runtime.builder import LayerBuilder


class RotaryEmbedding(sdk.Module):
    """Rotates queries and keys, whose features must be in `config.feature_order`.

    With `qk_norm`, each head is first normalized, by the `q_norm` and `k_norm` beside this module.

    Rotations add up, so M-RoPE is plain RoPE at a tile's position, and then a `GridRope`.
    """

    def __init__(self, config: RopeConfig, qk_norm: NormConfig | None = None) -> None:
        self.config = config
        self.qk_norm = qk_norm

    @property
    def is_mrope(self) -> bool:
        return bool(self.config.mrope_axes)

    def load(self, builder: LayerBuilder, path: str) -> None:
        self._step_images = builder.step_images
        self._grid_rope = None
        if self.is_mrope:
            self._grid_rope = GridRope(builder, builder.grid_cos_sin_caches(self.config))
        table = builder.cos_sin_cache(self.config)
        self._kernel: sdk.Rope | sdk.QkNormRope
        if self.qk_norm is None:
            self._kernel = builder.build_op(sdk.Rope, table)
            return
        order = self.config.feature_order
        q_norm = self.qk_norm.load(builder, sibling(path, "q_norm"), order)
        k_norm = self.qk_norm.load(builder, sibling(path, "k_norm"), order)
        self._kernel = builder.build_op(sdk.QkNormRope, q_norm, k_norm, table)

    def __call__(self, positions: Tensor, query: Tensor, key: Tensor) -> tuple[Tensor, Tensor]:
        """Takes and returns `[tokens, heads, head_size]`. May overwrite `query` and `key`."""
        query, key = self._kernel(query, key, positions)
        images = self._step_images.tokens
        if images and self._grid_rope:
            return self._grid_rope(images.grid_rows, images.grid_columns, query, key)
        return query, key

    def rotate(self, positions: Tensor, x: Tensor) -> Tensor:
        """Rotates queries that have no keys at the same positions. May overwrite `x`."""
        return self._kernel(x, x.new_zeros((len(x), 1, x.shape[2])), positions)[0]
