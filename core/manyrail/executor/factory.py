"""Starts the executor that the settings call for. Each one's packages are imported on use."""

from importlib.util import find_spec
from typing import Literal

from manyrail.checkpoints.model_config import ModelConfig
from manyrail.checkpoints.source import ModelSource
from manyrail.config.engine import EngineSettings
from manyrail.discovery import Plugins
from manyrail.executor.base import Executor
from manyrail.sdk.errors import SettingsError


def choose_backend(settings: EngineSettings) -> Literal["uni", "mp", "ray"]:
    if settings.distributed_executor_backend is not None:
        return settings.distributed_executor_backend
    if settings.ray_address is not None:
        return "ray"
    return "mp" if settings.num_ranks > 1 else "uni"


def start_executor(
    settings: EngineSettings,
    source: ModelSource,
    model: ModelConfig,
    plugins: Plugins,
    replica_index: int,
) -> Executor:
    """Starts the workers of one replica, and returns once they have loaded the model."""
    backend = choose_backend(settings)
    if backend == "uni":
        from manyrail.executor.uniproc import UniprocExecutor

        return UniprocExecutor(settings, source, model, plugins, replica_index)

    from manyrail.executor.distributed import DistributedExecutor
    from manyrail.executor.worker_group import LocalWorkerGroup

    if backend == "mp":
        local_workers = LocalWorkerGroup(settings, replica_index)
        return DistributedExecutor(settings, source, model, local_workers)

    if find_spec("ray") is None:
        raise SettingsError('the ray executor needs Ray on every node: pip install "manyrail[ray]"')
    from manyrail.executor.ray_worker_group import RayWorkerGroup

    ray_workers = RayWorkerGroup(settings, plugins, replica_index)
    return DistributedExecutor(settings, source, model, ray_workers)
