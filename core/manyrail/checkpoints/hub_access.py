"""How to download from the Hugging Face hub. Imports none of its client."""

import os
from dataclasses import dataclass, field
from typing import Any

from manyrail.config.engine import EngineSettings


@dataclass(frozen=True)
class HubAccess:
    """Where downloads go, and the token that they are made with. None is the client's default."""

    cache_dir: str | None = None
    token: str | None = field(default=None, repr=False)

    @staticmethod
    def of(settings: EngineSettings) -> "HubAccess":
        folder = settings.download_dir
        cache_dir = os.path.abspath(os.path.expanduser(folder)) if folder else None  # noqa: PTH100, PTH111 - never raise
        return HubAccess(cache_dir, settings.hf_token)

    @property
    def keywords(self) -> dict[str, Any]:
        """For the functions of huggingface_hub and transformers that download."""
        return {"cache_dir": self.cache_dir, "token": self.token}


DEFAULT_ACCESS = HubAccess()
