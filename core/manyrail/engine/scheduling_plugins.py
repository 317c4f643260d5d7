"""Finds the scheduler and the block pool that an engine is to use, and checks that they can."""

import importlib
import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, get_args

from manyrail import sdk
from manyrail.checkpoints.model_config import ModelConfig
from manyrail.config.engine import EngineSettings
from manyrail.config.parsing import unknown_name_error
from manyrail.discovery import Plugins
from manyrail.planning.info import EngineInfo
from manyrail.scheduling.kv_cache.checked_pool import CheckedBlockPool
from manyrail.scheduling.kv_cache.group import PoolFactory
from manyrail.sdk.errors import SettingsError

_DEFAULT = "default"


class SchedulerFeatureError(SettingsError):
    """The engine needs a feature that its scheduler does not list."""


@dataclass(frozen=True)
class SchedulingPlugins:
    """The classes that take the place of the built-in ones. None where that stays."""

    scheduler: type[sdk.Scheduler] | None = None
    block_pool: type[sdk.BlockPool] | None = None

    @staticmethod
    def find(
        plugins: Plugins, platform: str | None, scheduler: str | None, block_pool: str | None
    ) -> "SchedulingPlugins":
        """The classes of these names, or else those that the platform names."""
        if entry := plugins.platforms.get(platform or ""):
            scheduler = scheduler or entry.scheduler_cls
            block_pool = block_pool or entry.block_pool_cls
        found = SchedulingPlugins(
            _find_class("scheduler_cls", scheduler, plugins.schedulers, sdk.Scheduler),
            _find_class("block_pool_cls", block_pool, plugins.block_pools, sdk.BlockPool),
        )
        if found.scheduler:
            for feature in found.scheduler.features:
                if feature not in get_args(sdk.SchedulerFeature):
                    kind = f"feature of the scheduler {found.scheduler.__name__}:"
                    raise unknown_name_error(kind, str(feature), get_args(sdk.SchedulerFeature))
        return found

    @staticmethod
    def for_engine(
        settings: EngineSettings, model: ModelConfig, plugins: Plugins, info: EngineInfo | None
    ) -> "SchedulingPlugins":
        """Also refuses what the scheduler lacks: without `info`, as far as the settings tell."""
        platform = info.platform if info else settings.platform
        if model.is_encoder:
            for name in ("scheduler_cls", "block_pool_cls"):
                if getattr(settings, name) not in (None, _DEFAULT):
                    raise SettingsError(f"{name} is not supported for an encoder: it has no cache")
            return SchedulingPlugins()
        found = SchedulingPlugins.find(
            plugins, platform, settings.scheduler_cls, settings.block_pool_cls
        )
        needed = _features_of_settings(settings, model) | (_features_of_plan(info) if info else {})
        lacking = [f"{name} ({why})" for name, why in needed.items() if not found.supports(name)]
        if found.scheduler and lacking:
            raise SchedulerFeatureError(
                f"the scheduler {found.scheduler.__name__} does not support {' or '.join(lacking)}"
            )
        return found

    def supports(self, feature: sdk.SchedulerFeature) -> bool:
        return self.scheduler is None or feature in self.scheduler.features

    @property
    def new_pool(self) -> PoolFactory:
        return partial(CheckedBlockPool, self.block_pool) if self.block_pool else sdk.LruBlockPool


def _find_class(setting: str, name: str | None, known: Mapping[str, type], base: type) -> Any:
    if name is None or name == _DEFAULT:
        return None
    if name in known:
        cls = known[name]
    elif "." in name:
        module, _, attribute = name.rpartition(".")
        try:
            cls = getattr(importlib.import_module(module), attribute)
        except Exception as error:
            cause = f"{type(error).__name__}: {error}"
            raise SettingsError(f"{setting} {name!r} cannot be imported: {cause}") from error
    else:
        raise unknown_name_error(setting, name, [_DEFAULT, *known])

    if not (isinstance(cls, type) and issubclass(cls, base)):
        raise SettingsError(f"{setting} {name!r} is no subclass of manyrail.sdk.{base.__name__}")
    if inspect.isabstract(cls):
        missing = ", ".join(sorted(vars(cls)["__abstractmethods__"]))
        raise SettingsError(f"{setting} {name!r} does not implement {missing}")
    return cls


def _features_of_settings(
    settings: EngineSettings, model: ModelConfig
) -> dict[sdk.SchedulerFeature, str]:
    """The features that are needed, each with the reason."""
    needed: dict[sdk.SchedulerFeature, str] = {}
    if settings.speculative_config:
        needed["speculation"] = "speculative_config is set"
    if settings.enable_lora:
        needed["lora"] = "enable_lora is set"
    if settings.pipeline_parallel_size > 1:
        needed["pipeline_parallel"] = "pipeline_parallel_size is above 1"
    if model.pooling:
        needed["pooling"] = "this is a pooling model"
    return needed


def _features_of_plan(info: EngineInfo) -> dict[sdk.SchedulerFeature, str]:
    needed: dict[sdk.SchedulerFeature, str] = {}
    if info.image_limits:
        needed["images"] = "language_model_only turns them off"
    if any(pool.window for pool in info.pools):
        needed["sliding_window"] = "the model has one"
    if info.state_pool:
        needed["recurrent_state"] = "the model has recurrent layers"
    if any(pool.num_host_blocks for pool in info.all_pools):
        needed["host_cache"] = "host_cache_bytes=0 turns it off"
    return needed
