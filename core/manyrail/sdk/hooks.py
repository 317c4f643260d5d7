"""How a plugin announces itself.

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
from manyrail.sdk.op import KernelSet
from manyrail.sdk.platform import Platform
from manyrail.sdk.processors import LogitsProcessor
from manyrail.sdk.scheduling import SchedulingPolicy
from manyrail.sdk.tools import ToolParser

CONTRACT_VERSION = 1
ENTRY_POINT_GROUP = "manyrail"

hookspec = pluggy.HookspecMarker(ENTRY_POINT_GROUP)
hookimpl = pluggy.HookimplMarker(ENTRY_POINT_GROUP)


@dataclass(frozen=True)
class Probe:
    """Whether something can be used on this machine."""

    usable: bool
    reason: str
    """What was found; or what is missing, and how to mend it."""
    priority: int = 0
    """Without `--platform`, the highest usable one is chosen; the CPU's is 10.

    Give it even when unusable if the hardware is there: the user is then warned that it was passed
    over.
    """


@dataclass(frozen=True)
class NoOptions:
    """The options of a plugin that has none."""


@dataclass(frozen=True, kw_only=True)
class PlatformEntry:
    """A platform, before anything heavy has been imported."""

    name: str
    probe: Callable[[], Probe]
    create: Callable[[Any], Platform]
    """Takes an instance of `options`."""
    emulate: Callable[[Any], Platform] | None = None
    """Like `create`, but needs no hardware. It serves `manyrail conformance --emulate`."""
    options: type = NoOptions
    """A dataclass with defaults, which users fill in as `--platform-option NAME.FIELD=VALUE`."""
    place: Callable[[Any, int, int], Any] | None = None
    """From the user's options, an index and a count to the options of one of that many processes
    on a machine: its own device, or its share of the cores. Without it they all get the same.
    """
    resource: str = "CPU"
    """What a Ray cluster calls one of its devices."""


@dataclass(frozen=True, kw_only=True)
class KernelEntry:
    """Kernels for someone else's platform. While usable, they come before the platform's own."""

    name: str
    platform: str
    probe: Callable[[], Probe]
    create: Callable[[Any], KernelSet]
    options: type = NoOptions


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
def manyrail_logits_processors() -> Mapping[str, Callable[..., LogitsProcessor]]:
    """By name, what makes a processor from a request's keyword arguments, or raises ValueError."""
    raise NotImplementedError


@hookspec
def manyrail_tool_parsers() -> Mapping[str, type[ToolParser]]:
    """Further choices for `--tool-call-parser`."""
    raise NotImplementedError


@hookspec
def manyrail_architectures() -> Mapping[str, Translator]:
    """Further models, by the name under `architectures` in `config.json`. Built-in ones win."""
    raise NotImplementedError
