"""Starts the executor that the settings call for."""

from manyrail.checkpoints.description import ModelDescription
from manyrail.checkpoints.source import ModelSource
from manyrail.engine.executors.base import Executor
from manyrail.engine.executors.local import LocalExecutor
from manyrail.engine.settings import EngineSettings
from manyrail.sdk.discovery import Plugins


def start_executor(
    settings: EngineSettings,
    source: ModelSource,
    model: ModelDescription,
    plugins: Plugins,
    replica: int,
) -> Executor:
    return LocalExecutor(settings, source, model, plugins, replica)
