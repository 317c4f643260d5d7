"""The base of the built-in vision towers."""

import re
from abc import abstractmethod
from collections.abc import Sequence
from typing import ClassVar

from manyrail.models.translation import rename_module
from manyrail.models.vision.config import TowerConfig
from manyrail.sdk.vision import VisionTower


class Tower(VisionTower):
    """A tower that is made from a checkpoint's config. Its constructor must not import torch."""

    model_types: ClassVar[Sequence[str]]
    """The values of `model_type` of the multimodal checkpoints that have it."""
    stored_prefixes: ClassVar[Sequence[str]]
    """The top-level modules that hold its tensors, under any `model.`."""
    renames: ClassVar[Sequence[tuple[str, str]]] = ()
    """As in `sdk.Model`."""
    option_names: ClassVar[Sequence[str]] = ()
    """The keys that `mm_processor_kwargs` may have."""

    @abstractmethod
    def __init__(self, config: TowerConfig) -> None: ...

    def rename(self, stored_name: str) -> str | None:
        name = re.sub(r"^model\.", "", stored_name)
        if name.partition(".")[0] not in self.stored_prefixes:
            return None
        return rename_module(self.renames, name)
