"""The hooks through which a plugin registers platforms, kernels and other extensions.

A plugin is a module in the entry-point group `manyrail`. It sets `MANYRAIL_CONTRACT` to the
contract version that it was written for, and marks its hooks with `hookimpl`. Every command imports
it, so it must not import torch or touch a device until `create` is called.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import pluggy

from manyrail.sdk.architecture import Translator
from manyrail.sdk.block_pool import BlockPool
from manyrail.sdk.model import Model
from manyrail.sdk.op import KernelSet
from manyrail.sdk.platform import Platform
from manyrail.sdk.processors import LogitsProcessor
from manyrail.sdk.scheduler import Scheduler
from manyrail.sdk.scheduling import SchedulingPolicy
from manyrail.sdk.tools import ToolParser

CONTRACT_VERSION = 1
"""The version of this contract."""
ENTRY_POINT_GROUP = "manyrail"

hookspec = pluggy.HookspecMarker(ENTRY_POINT_GROUP)
hookimpl = pluggy.HookimplMarker(ENTRY_POINT_GROUP)
"""The decorator that marks a plugin's hooks."""


@dataclass(frozen=True)
class Probe:
    """The result of checking whether a platform or a kernel plugin can run on this machine."""

    usable: bool
    """Whether it can run."""
    reason: str
    """For the user: what was found, or what is missing and how to fix it."""
    priority: int = 0
    """Without `--platform`, the usable platform of highest priority is chosen. The CPU's is 10.

    Set it even for an unusable platform if its hardware is present: the user is then warned that
    it was skipped.
    """


@dataclass(frozen=True)
class NoOptions:
    """The options of a plugin that has none."""


@dataclass(frozen=True, kw_only=True)
class PlatformEntry:
    """Registers a platform, without importing torch or touching the device."""

    name: str
    """The value of `--platform` that selects it."""
    probe: Callable[[], Probe]
    """Checks whether the platform can run on this machine."""
    create: Callable[[Any], Platform]
    """Creates the platform, given an instance of `options`."""
    emulate: Callable[[Any], Platform] | None = None
    """Like `create`, but needs no hardware. It serves `manyrail conformance --emulate`."""
    options: type = NoOptions
    """A dataclass with defaults, which users fill in as `--platform-option NAME.FIELD=VALUE`."""
    place: Callable[[Any, int, int], Any] | None = None
    """Returns one worker's options, given `(options, local_rank, local_world_size)`.

    It gives each worker on a machine its own device, or its share of the cores. Without it, all
    workers get the user's options.
    """
    resource: str = "CPU"
    """The name of the Ray resource that stands for one of its devices."""
    scheduler_cls: str | None = None
    """The default for the setting of this name. An encoder, which has no cache, ignores it."""
    block_pool_cls: str | None = None
    """As `scheduler_cls`."""


@dataclass(frozen=True, kw_only=True)
class KernelEntry:
    """Registers kernels for an existing platform. If usable, they are tried before its own."""

    name: str
    """The supplier's name in logs, reports and `--platform-option`."""
    platform: str
    """The name of the platform that the kernels run on."""
    probe: Callable[[], Probe]
    """Checks whether the kernels can run on this machine."""
    create: Callable[[Any], KernelSet]
    """Creates the kernel set, given an instance of `options`."""
    options: type = NoOptions
    """As `PlatformEntry.options`."""


@hookspec
def manyrail_platforms() -> Iterable[PlatformEntry]:
    """The platforms that this plugin adds."""
    raise NotImplementedError


@hookspec
def manyrail_kernels() -> Iterable[KernelEntry]:
    """The kernels that this plugin adds to existing platforms."""
    raise NotImplementedError


@hookspec
def manyrail_scheduling_policies() -> Mapping[str, SchedulingPolicy]:
    """Further choices for `--scheduling-policy`."""
    raise NotImplementedError


@hookspec
def manyrail_schedulers() -> Mapping[str, type[Scheduler]]:
    """Choices for `--scheduler-cls`, by name. The name `default` is taken."""
    raise NotImplementedError


@hookspec
def manyrail_block_pools() -> Mapping[str, type[BlockPool]]:
    """Choices for `--block-pool-cls`, by name. The name `default` is taken."""
    raise NotImplementedError


@hookspec
def manyrail_logits_processors() -> Mapping[str, Callable[..., LogitsProcessor]]:
    """Logits processor factories, by name.

    A factory takes a request's keyword arguments, and raises ValueError to reject them.
    """
    raise NotImplementedError


@hookspec
def manyrail_tool_parsers() -> Mapping[str, type[ToolParser]]:
    """Further choices for `--tool-call-parser`."""
    raise NotImplementedError


@hookspec
def manyrail_models() -> Iterable[type[Model]]:
    """Further model families. Built-in ones win."""
    raise NotImplementedError


@hookspec
def manyrail_architectures() -> Mapping[str, Translator]:
    """Built-in families under other names: those under `architectures` in `config.json`."""
    raise NotImplementedError
