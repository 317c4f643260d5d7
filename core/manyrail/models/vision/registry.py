"""Finds the vision tower that a checkpoint has."""

from collections.abc import Mapping
from typing import Any

from manyrail import sdk
from manyrail.checkpoints.source import ModelSource
from manyrail.models.vision.config import TowerConfig
from manyrail.models.vision.gemma3 import Gemma3Tower
from manyrail.models.vision.gemma4 import Gemma4Tower, Gemma4UnifiedTower
from manyrail.models.vision.idefics3 import Idefics3Tower
from manyrail.models.vision.pixtral import PixtralTower
from manyrail.models.vision.qwen3_vl import Qwen3VlTower, Qwen35Tower
from manyrail.models.vision.tower import Tower
from manyrail.sdk.errors import CheckpointError, SettingsError

TOWERS: tuple[type[Tower], ...] = (
    Gemma3Tower,
    Gemma4Tower,
    Gemma4UnifiedTower,
    Idefics3Tower,
    PixtralTower,
    Qwen35Tower,
    Qwen3VlTower,
)


def new_tower(
    source: ModelSource, values: dict[str, Any], text_hidden_size: int, options: Mapping[str, Any]
) -> Tower:
    """`ModelConfig.new_tower` for the checkpoint whose `config.json` has these values."""
    if values.get("vision_config") is None:
        raise sdk.Unsupported("it has no vision tower")
    model_type = values.get("model_type")
    tower = next((each for each in TOWERS if model_type in each.model_types), None)
    if tower is None:
        raise sdk.Unsupported(f"Manyrail has no vision tower for the model type {model_type!r}")

    def make(options: Mapping[str, Any]) -> Tower:
        return tower(
            TowerConfig.read(source, values, text_hidden_size, options, tower.option_names)
        )

    try:
        as_published = make({})
    except CheckpointError as error:
        raise sdk.Unsupported(f"its vision tower cannot be made: {error}") from None
    try:
        return make(options) if options else as_published
    except CheckpointError as error:
        raise SettingsError(f"mm_processor_kwargs: {error}") from None
