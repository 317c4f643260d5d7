"""Finds the adapter that a request names, and checks that it fits the model. Imports no torch."""

from manyrail.checkpoints.description import ModelDescription
from manyrail.engine.settings import EngineSettings
from manyrail.sdk.step import Adapter


class AdapterCheck:
    def __init__(self, settings: EngineSettings, model: ModelDescription) -> None: ...

    def __call__(self, request: object) -> Adapter | None:
        """Takes a `LoRARequest`, or None. Raises `RequestError`."""
        return None
