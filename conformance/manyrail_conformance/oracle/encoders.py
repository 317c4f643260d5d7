"""Whole encoders over one sequence: a text encoder, and a decoder's vision tower."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from manyrail_conformance.oracle.decoder import Decoder
from manyrail_conformance.oracle.encoder_attention import encoder_attention
from manyrail_conformance.oracle.network import Network


@dataclass(frozen=True, kw_only=True)
class _Encoder(Network):
    num_layers: int

    def _attention(self, x: Tensor, layer: str) -> Tensor:
        query, key, value = self._project_qkv(x, f"{layer}.self_attn")
        scale = self.head_size**-0.5
        output = encoder_attention(query, key, value, scale, allow_bfloat16=self.allow_bfloat16)
        return self._linear(output.flatten(1), f"{layer}.self_attn.o_proj")

    def _rows(self, table: str, ids: Sequence[int], dtype: torch.dtype) -> Tensor:
        return self.weights[f"{table}.weight"][list(ids)].to(dtype)


@dataclass(frozen=True, kw_only=True)
class TextEncoder(_Encoder):
    """BERT, whose norms follow the residual adds."""

    def mean_pooled(
        self, token_ids: Sequence[int], token_types: Sequence[int], dtype: torch.dtype
    ) -> Tensor:
        x = self._rows("embed_tokens", token_ids, dtype)
        x = x + self._rows("embed_token_types", token_types, dtype)
        x = self._norm(x + self._rows("embed_positions", range(len(x)), dtype), "norm")
        for index in range(self.num_layers):
            layer = f"layers.{index}"
            x = self._norm(x + self._attention(x, layer), f"{layer}.attention_norm")
            x = self._norm(x + self._mlp(x, f"{layer}.mlp"), f"{layer}.mlp_norm")
        return x.mean(0)


@dataclass(frozen=True, kw_only=True)
class VisionTower(_Encoder):
    """SigLIP, and SmolVLM's projection of each 2 by 2 of its patches to one token."""

    patch_size: int

    def features(self, pixels: Tensor, dtype: torch.dtype) -> Tensor:
        """Takes a square image, `[height, width, 3]` from 0 to 255."""
        patches = _squares((pixels.double() / 127.5 - 1).to(dtype), self.patch_size)
        x = self._linear(patches.movedim(-1, 1).flatten(1), "embed_patches")
        x = x + self._rows("embed_positions", range(len(x)), dtype)
        for index in range(self.num_layers):
            layer = f"layers.{index}"
            x = x + self._attention(self._norm(x, f"{layer}.attention_norm"), layer)
            x = x + self._mlp(self._norm(x, f"{layer}.mlp_norm"), f"{layer}.mlp")
        grid = self._norm(x, "norm").unflatten(0, (len(pixels) // self.patch_size, -1))
        return self._linear(_squares(grid, 2).flatten(1), "projector")


@dataclass(frozen=True, kw_only=True)
class VisionDecoder(Decoder):
    """A decoder in which a tower's features replace the embeddings of each image's tokens."""

    tower: VisionTower
    images: Mapping[int, Tensor] = field(default_factory=dict)
    """The pixels of each, by the position of its first token."""

    def _embed(self, token_ids: Sequence[int], dtype: torch.dtype) -> Tensor:
        x = super()._embed(token_ids, dtype)
        tower = replace(self.tower, allow_bfloat16=self.allow_bfloat16)
        for start, pixels in self.images.items():
            features = tower.features(pixels, dtype)
            x[start : start + len(features)] = features
        return x


def _squares(grid: Tensor, size: int) -> Tensor:
    """Cuts `[height, width, features]` into `[squares, size, size, features]`, row by row."""
    return torch.stack([square for rows in grid.split(size) for square in rows.split(size, dim=1)])
