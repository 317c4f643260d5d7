"""Encodes a step's images, and lays their features out by token for the model's layers."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from manyrail import sdk
from manyrail.layers.image_tokens import ImageTokens
from manyrail.layers.runtime.uploader import Uploader
from manyrail.sdk.images import EncoderPlan, ImageSpan, overlapping
from manyrail.sdk.step import NewSequence, StepPlan
from manyrail.worker.input_batch import ForwardInputs
from manyrail.worker.tower_loader import LoadedTower


class _Piece(NamedTuple):
    """The part of a span that lies in one chunk."""

    span: ImageSpan
    tokens: slice
    """In the step."""
    offsets: np.ndarray
    """In the span."""
    feature_rows: np.ndarray
    """In the tower's output, or -1 for a separator."""


class InputEmbedder:
    """Runs the tower, keeps the outputs that the scheduler says to, and sets `StepImages`."""

    def __init__(self, platform: sdk.Platform, loaded: LoadedTower, dtype: torch.dtype) -> None:
        self._platform = platform
        self._loaded = loaded
        self._uploader = Uploader(platform, dtype)
        self._outputs: dict[bytes, Tensor] = {}  # by digest
        self._sequences: dict[int, NewSequence] = {}  # by row

    def prepare(self, plan: StepPlan, inputs: ForwardInputs[np.ndarray]) -> None:
        self._loaded.step_images.tokens = None
        for sequence in plan.new_sequences:
            self._sequences[sequence.row] = sequence
        if plan.encoder and self._loaded.is_on_this_stage:
            self._encode(plan.encoder)
        if pieces := self._find_pieces(plan, inputs.query_starts):
            self._loaded.step_images.tokens = self._lay_out(pieces, plan, inputs.layout.num_tokens)

    def finish(self) -> None:
        """Follows the model's pass. An MTP head shares its embedding, but not its tokens."""
        self._loaded.step_images.tokens = None

    def _encode(self, plan: EncoderPlan) -> None:
        self._outputs = {digest: self._outputs[digest] for digest in plan.kept}
        for digest, tile in plan.tiles.items():
            self._outputs[digest] = self._loaded.tower.forward(tile, self._uploader)

    def _find_pieces(self, plan: StepPlan, query_starts: np.ndarray) -> list[_Piece]:
        pieces = []
        for index, chunk in enumerate(plan.chunks):
            sequence = self._sequences[chunk.row]
            if not sequence.image_spans:
                continue
            for span in overlapping(sequence.image_spans, chunk.start, chunk.end):
                start = max(span.start, chunk.start)
                end = min(span.end, chunk.end)
                token_ids = np.array(sequence.token_ids[span.start : end])
                is_image = token_ids == token_ids[0]  # a span starts with an image token
                feature_rows = np.where(is_image, is_image.cumsum() - 1, -1)
                offsets = np.arange(start, end) - span.start
                first = query_starts.item(index) + start - chunk.start
                tokens = slice(first, first + len(offsets))
                pieces.append(_Piece(span, tokens, offsets, feature_rows[offsets]))
        return pieces

    def _lay_out(self, pieces: list[_Piece], plan: StepPlan, num_tokens: int) -> ImageTokens:
        index_dtype = self._platform.capabilities.index_dtype
        grid_rows = np.zeros(num_tokens, index_dtype)
        grid_columns = np.zeros(num_tokens, index_dtype)
        sources = np.full(num_tokens, -1, index_dtype)  # rows of the pieces' features, end to end
        key_ends = np.zeros(num_tokens, index_dtype)
        causal_ends = np.concatenate([np.arange(c.start, c.end) + 1 for c in plan.chunks])
        key_ends[: len(causal_ends)] = causal_ends

        used_rows = []
        num_used = 0
        for span, tokens, offsets, feature_rows in pieces:
            grid_rows[tokens], grid_columns[tokens] = divmod(offsets, span.num_columns)
            key_ends[tokens] = key_ends[tokens.stop - 1]
            is_image = feature_rows >= 0
            rows = feature_rows[is_image]
            if len(rows):
                sources[tokens][is_image] = np.arange(len(rows)) + num_used
                used_rows.append((span.digest, slice(rows[0], rows[-1] + 1)))
                num_used += len(rows)

        uploads = self._platform.upload([sources, grid_rows, grid_columns, key_ends])
        device_sources, device_rows, device_columns, device_key_ends = uploads
        return ImageTokens(
            is_image=device_sources >= 0,
            features=self._gather(used_rows, device_sources),
            grid_rows=device_rows,
            grid_columns=device_columns,
            key_ends=sdk.KeyEnds(key_ends, device_key_ends),
        )

    def _gather(self, used_rows: list[tuple[bytes, slice]], sources: Tensor) -> Tensor | None:
        if not (used_rows and self._loaded.is_on_this_stage):
            return None
        used = torch.cat([self._outputs[digest][rows] for digest, rows in used_rows])
        features = used.index_select(0, sources.clamp(min=0))
        return features.view(len(sources), 1 + self._loaded.tower.num_deepstack_layers, -1)
