"""A fault: a plugin with one deliberate bug."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, replace
from types import ModuleType
from typing import Any, TypeVar

from manyrail import sdk
from manyrail_conformance.faults import correct
from manyrail_conformance.faults.correct_whole_model import WholeModelPlatform

T = TypeVar("T", bound=type)

PLATFORM_NAME = "self_test"


@dataclass(frozen=True)
class Fault:
    """The correct platform with one class replaced, and the cases that must notice."""

    broken_class: type[Any]
    """The broken kernel, platform, scheduler or pool. Its docstring says what is wrong with it."""
    caught_by: str
    """The cases that are about this fault, as `--case` would take them."""

    @property
    def name(self) -> str:
        return (inspect.getdoc(self.broken_class) or "").rstrip(".")

    @property
    def control(self) -> "Fault":
        """The correct platform that must pass the same cases."""
        if issubclass(self.broken_class, WholeModelPlatform):
            return Fault(WholeModelPlatform, "*")
        is_float32 = issubclass(self.broken_class, correct.Float32Platform)
        return Fault(correct.Float32Platform, "*") if is_float32 else NO_FAULT

    def plugin(self) -> ModuleType:
        """A plugin module that provides the broken platform."""
        probe = sdk.Probe(True, "part of the self-test")
        entry = sdk.PlatformEntry(name=PLATFORM_NAME, probe=lambda: probe, create=self._create)
        class_name = f"{self.broken_class.__module__}.{self.broken_class.__name__}"
        if issubclass(self.broken_class, sdk.Scheduler):
            entry = replace(entry, scheduler_cls=class_name)
        if issubclass(self.broken_class, sdk.BlockPool):
            entry = replace(entry, block_pool_cls=class_name)
        module = ModuleType(PLATFORM_NAME)
        vars(module)["MANYRAIL_CONTRACT"] = sdk.CONTRACT_VERSION
        vars(module)["manyrail_platforms"] = sdk.hookimpl(lambda: [entry])
        return module

    def _create(self, _options: object) -> sdk.Platform:
        if issubclass(self.broken_class, correct.Platform):
            return self.broken_class([])
        if issubclass(self.broken_class, sdk.Scheduler | sdk.BlockPool):
            return correct.Platform([])
        return correct.Platform([self.broken_class])


NO_FAULT = Fault(correct.Platform, "*")


def make_caught_by(faults: list[Fault]) -> Callable[[str], Callable[[T], T]]:
    """Makes the decorator `caught_by(cases)`, which adds a class to `faults`."""

    def caught_by(cases: str) -> Callable[[T], T]:
        def add(broken_class: T) -> T:
            faults.append(Fault(broken_class, cases))
            return broken_class

        return add

    return caught_by
