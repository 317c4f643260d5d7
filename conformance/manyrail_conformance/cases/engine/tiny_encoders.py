"""Runs a real engine on a tiny text encoder, or on a tiny decoder with a vision tower."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from manyrail.engine.core import EngineCore
from manyrail.sdk.images import ImageSpan, ImageTile
from manyrail.sdk.scheduling import Request
from manyrail.sdk.step import PoolingSpec
from manyrail_conformance.cases.engine.encoder_checkpoints import (
    IMAGE_SIZE,
    IMAGE_TOKEN_ID,
    NUM_IMAGE_COLUMNS,
    NUM_IMAGE_TOKENS,
    NUM_PATCHES,
    write_bert,
    write_smolvlm,
)
from manyrail_conformance.cases.engine.tiny_model import (
    ModelVariant,
    TinyCheckpoint,
    TinyModel,
    run_requests,
)
from manyrail_conformance.harness.context import CaseContext, torch_dtype
from manyrail_conformance.oracle.decoder import Decoder
from manyrail_conformance.oracle.encoders import VisionDecoder


class TinyEncoder(TinyCheckpoint):
    """A BERT, whose engine returns the mean of a prompt's hidden states."""

    def __init__(self, ctx: CaseContext, folder: Path, variant: ModelVariant) -> None:
        super().__init__(ctx, folder, variant)
        weight_dtype = torch_dtype(variant.weight_dtype)
        self._oracle = write_bert(ctx, folder, weight_dtype, self._max_positions)

    def make_pairs(self, prompt_lengths: Sequence[int]) -> list[Request]:
        """Random prompts, whose last third has the second token type."""
        requests = self.make_requests(prompt_lengths, max_tokens=1)
        return [
            replace(request, pooling=PoolingSpec(num_second_segment_tokens=length // 3))
            for request, length in zip(requests, prompt_lengths, strict=True)
        ]

    def embed(self, core: EngineCore, requests: Sequence[Request]) -> Tensor:
        """Runs the requests together, checks their vectors against the oracle, and returns them."""
        pooled = {update.request_id: update.pooled for update in run_requests(core, requests)}
        buffer = bytearray().join(pooled[request.request_id] for request in requests)
        vectors = torch.frombuffer(buffer, dtype=torch.float32).view(len(requests), -1)
        exact = self._formula(requests, torch.float64)
        baseline = self._formula(requests, torch_dtype(self._dtype))
        self._ctx.expect_close("[request, feature]", vectors, exact, baseline)
        return vectors

    def _formula(self, requests: Sequence[Request], dtype: torch.dtype) -> Tensor:
        oracle = replace(self._oracle, allow_bfloat16=self._allow_bfloat16)
        vectors = []
        for request in requests:
            assert request.pooling is not None
            num_second = request.pooling.num_second_segment_tokens
            token_types = [0] * (len(request.prompt_token_ids) - num_second) + [1] * num_second
            vectors.append(oracle.mean_pooled(request.prompt_token_ids, token_types, dtype))
        return torch.stack(vectors)


class TinyVisionModel(TinyModel):
    """A SmolVLM, whose requests may have images."""

    _oracle: VisionDecoder

    def make_tile(self) -> ImageTile:
        return ImageTile(
            height=IMAGE_SIZE,
            width=IMAGE_SIZE,
            pixels=self._ctx.rng.bytes(3 * IMAGE_SIZE**2),
            num_patches=NUM_PATCHES,
            num_tokens=NUM_IMAGE_TOKENS,
            num_columns=NUM_IMAGE_COLUMNS,
        )

    def with_images(self, request: Request, tiles: Mapping[int, ImageTile]) -> Request:
        """The request with these tiles in its prompt, by the position of their first token."""
        token_ids = list(request.prompt_token_ids)
        spans = []
        for start, tile in tiles.items():
            digest = hashlib.sha256(tile.pixels).digest()
            span = ImageSpan(digest, start, start + tile.num_tokens, tile.num_columns)
            token_ids[span.start : span.end] = [IMAGE_TOKEN_ID] * span.num_tokens
            spans.append(span)
        return replace(
            request,
            prompt_token_ids=token_ids,
            image_spans=tuple(spans),
            image_tiles={span.digest: tiles[span.start] for span in spans},
        )

    def _write(self, dtype: torch.dtype) -> Decoder:
        return write_smolvlm(self._ctx, self.folder, dtype, self._max_positions)

    def _oracle_for(self, request: Request) -> Decoder:
        images = {
            span.start: _pixels(request.image_tiles[span.digest]) for span in request.image_spans
        }
        return replace(self._oracle, images=images)


def _pixels(tile: ImageTile) -> Tensor:
    values = torch.frombuffer(bytearray(tile.pixels), dtype=torch.uint8)
    return values.view(tile.height, tile.width, -1)
