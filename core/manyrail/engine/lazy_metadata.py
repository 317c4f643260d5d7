"""The engine's copy of the model's metadata, which only grammars and thinking budgets need."""

import threading

from manyrail.checkpoints.source import ModelSource
from manyrail.config.engine import EngineSettings
from manyrail.discovery import Plugins
from manyrail.text.model_metadata import ModelMetadata, load_model_metadata


class LazyModelMetadata:
    """Loads the metadata, and with it the tokenizer, once: for the first thread that asks."""

    def __init__(self, settings: EngineSettings, source: ModelSource, plugins: Plugins) -> None:
        self._settings = settings
        self._source = source
        self._plugins = plugins
        self._lock = threading.Lock()
        self._metadata: ModelMetadata | None = None

    def load(self) -> ModelMetadata:
        with self._lock:
            if self._metadata is None:
                self._metadata = load_model_metadata(self._settings, self._source, self._plugins)
            return self._metadata
