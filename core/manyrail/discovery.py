"""Finds the installed plugins, and chooses a platform. For core's use; plugins need none of it."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from importlib.metadata import EntryPoint, entry_points
from itertools import chain

import pluggy

from manyrail.sdk import hooks
from manyrail.sdk.architecture import Translator
from manyrail.sdk.block_pool import BlockPool
from manyrail.sdk.errors import PlatformError
from manyrail.sdk.hooks import KernelEntry, PlatformEntry, Probe
from manyrail.sdk.model import Model
from manyrail.sdk.processors import LogitsProcessor
from manyrail.sdk.scheduler import Scheduler
from manyrail.sdk.scheduling import SchedulingPolicy
from manyrail.sdk.tools import ToolParser

logger = logging.getLogger(__name__)

_BROKEN_PROBE_PRIORITY = 2**31  # a probe that crashed may be hiding the best device


@dataclass
class Plugins:
    """The registry of everything that the installed plugins provide, by name."""

    platforms: dict[str, PlatformEntry] = field(default_factory=dict)
    kernels: dict[str, KernelEntry] = field(default_factory=dict)
    policies: dict[str, SchedulingPolicy] = field(default_factory=dict)
    schedulers: dict[str, type[Scheduler]] = field(default_factory=dict)
    block_pools: dict[str, type[BlockPool]] = field(default_factory=dict)
    models: list[type[Model]] = field(default_factory=list)
    architectures: dict[str, Translator] = field(default_factory=dict)
    processors: dict[str, Callable[..., LogitsProcessor]] = field(default_factory=dict)
    tool_parsers: dict[str, type[ToolParser]] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)
    """The error of each plugin that failed to load."""

    def register(self, plugin: object) -> None:
        """Adds all that one plugin provides, or raises and adds nothing."""
        version = getattr(plugin, "MANYRAIL_CONTRACT", None)
        if version != hooks.CONTRACT_VERSION:
            raise PlatformError(
                f"its MANYRAIL_CONTRACT is {version!r}, "
                f"but this Manyrail implements contract {hooks.CONTRACT_VERSION}"
            )
        manager = pluggy.PluginManager(hooks.ENTRY_POINT_GROUP)
        manager.add_hookspecs(hooks)
        manager.register(plugin)
        manager.check_pending()
        # A hook returns one result for each plugin that implements it: here, one or none.
        hook = manager.hook
        platforms = {entry.name: entry for entry in chain(*hook.manyrail_platforms())}
        kernels = {entry.name: entry for entry in chain(*hook.manyrail_kernels())}
        policies = dict(*hook.manyrail_scheduling_policies())
        schedulers = dict(*hook.manyrail_schedulers())
        block_pools = dict(*hook.manyrail_block_pools())
        models = list(chain(*hook.manyrail_models()))
        architectures = dict(*hook.manyrail_architectures())
        processors = dict(*hook.manyrail_logits_processors())
        tool_parsers = dict(*hook.manyrail_tool_parsers())

        # Platforms and kernels share one namespace: that of their options.
        clashes = {*platforms, *kernels} & {*self.platforms, *self.kernels}
        clashes |= policies.keys() & self.policies.keys()
        clashes |= schedulers.keys() & {"default", *self.schedulers}
        clashes |= block_pools.keys() & {"default", *self.block_pools}
        clashes |= _model_types(models) & _model_types(self.models)
        clashes |= architectures.keys() & self.architectures.keys()
        clashes |= processors.keys() & self.processors.keys()
        clashes |= tool_parsers.keys() & self.tool_parsers.keys()
        if clashes:
            raise PlatformError(f"another plugin already provides {', '.join(sorted(clashes))}")

        self.platforms |= platforms
        self.kernels |= kernels
        self.policies |= policies
        self.schedulers |= schedulers
        self.block_pools |= block_pools
        self.models += models
        self.architectures |= architectures
        self.processors |= processors
        self.tool_parsers |= tool_parsers

    def choose_platform(self, name: str | None) -> PlatformEntry:
        """The platform of that name, or else the usable one of highest priority."""
        if name is not None:
            return self._require_platform(name)
        probes = {name: probe(entry) for name, entry in self.platforms.items()}
        usable = [name for name, result in probes.items() if result.usable]
        if not usable:
            reasons = self.failures | {name: result.reason for name, result in probes.items()}
            listed = "; ".join(f"{name}: {reason}" for name, reason in reasons.items())
            raise PlatformError(f"no platform is usable ({listed or 'none is installed'})")
        best = max(usable, key=lambda name: probes[name].priority)
        for name, reason in self.failures.items():
            logger.warning("Plugin %s failed to load, so %s is used: %s", name, best, reason)
        for name, result in probes.items():
            if result.priority > probes[best].priority:
                logger.warning(
                    "Platform %s is unusable, so %s is used: %s", name, best, result.reason
                )
        return self.platforms[best]

    def kernels_for(self, platform: str) -> list[KernelEntry]:
        """The usable kernel plugins of a platform, highest priority first."""
        usable = []
        priorities = {}
        for entry in self.kernels.values():
            if entry.platform != platform:
                continue
            result = probe(entry)
            if result.usable:
                usable.append(entry)
                priorities[entry.name] = result.priority
            else:
                logger.warning("The %s kernels are unusable: %s", entry.name, result.reason)
        return sorted(usable, key=lambda entry: priorities[entry.name], reverse=True)

    def _require_platform(self, name: str) -> PlatformEntry:
        if name not in self.platforms:
            failed = "".join(
                f"; plugin {plugin} failed to load: {why}" for plugin, why in self.failures.items()
            )
            known = ", ".join(self.platforms)
            raise PlatformError(f"platform {name!r} is not available (found: {known}){failed}")
        result = probe(self.platforms[name])
        if not result.usable:
            raise PlatformError(f"platform {name!r} is not usable: {result.reason}")
        return self.platforms[name]


def discover(points: Iterable[EntryPoint] | None = None) -> Plugins:
    """Loads the plugins at these entry points, by default all that are installed.

    One that fails is recorded, and does not affect the others.
    """
    if points is None:
        points = entry_points(group=hooks.ENTRY_POINT_GROUP)
    plugins = Plugins()
    # Built-in plugins load first, so that in a clash of names the third party's is refused.
    for point in sorted(set(points), key=lambda point: (not _is_built_in(point), point.name)):
        try:
            plugins.register(point.load())
        except (Exception, SystemExit) as error:  # some vendors' libraries exit when imported
            plugins.failures[point.name] = _describe(error)
    return plugins


def probe(entry: PlatformEntry | KernelEntry) -> Probe:
    """Asks a plugin whether it can run on this machine.

    A probe that crashes gets the top priority, so that it is not mistaken for absent hardware.
    """
    try:
        return entry.probe()
    except (Exception, SystemExit) as error:
        return Probe(False, f"its probe failed: {_describe(error)}", _BROKEN_PROBE_PRIORITY)


def _model_types(models: Iterable[type[Model]]) -> set[str]:
    return {model_type for model in models for model_type in model.model_types}


def _is_built_in(point: EntryPoint) -> bool:
    return point.dist is not None and point.dist.name == "manyrail"


def _describe(error: BaseException) -> str:
    return str(error) if isinstance(error, PlatformError) else f"{type(error).__name__}: {error}"
