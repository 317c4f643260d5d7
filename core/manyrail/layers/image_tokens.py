"""What a language model's layers need to know of the image tokens in a step."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from manyrail import sdk

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True, kw_only=True)
class ImageTokens:
    """Each tensor has a row for every token of the step, text included."""

    is_image: Tensor
    features: Tensor | None
    """`[tokens, 1 + deepstack layers, hidden_size]`. None if this stage has none to add."""
    grid_rows: Tensor
    grid_columns: Tensor
    """A token's place in its tile, or 0."""
    key_ends: sdk.KeyEnds
    """These let each token see all of its tile."""

    def merge(self, embeddings: Tensor) -> Tensor:
        """Replaces the image tokens' embeddings."""
        if self.features is None:
            return embeddings
        return self.features[:, 0].where(self.is_image[:, None], embeddings)

    def add_deepstack(self, layer_index: int, hidden_states: Tensor) -> Tensor:
        """Adds the features for this layer's output, if the tower has any."""
        if self.features is None or layer_index + 1 >= self.features.shape[1]:
            return hidden_states
        with_features = hidden_states + self.features[:, layer_index + 1]
        return with_features.where(self.is_image[:, None], hidden_states)


class StepImages:
    """Shared by a model's layers, and set before each step. A step with images is not captured."""

    tokens: ImageTokens | None = None
