"""One broken plugin."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType
from typing import Any, TypeVar

from manyrail import sdk
from manyrail_conformance.faults import sound

T = TypeVar("T", bound=type)

PLATFORM_NAME = "specimen"


@dataclass(frozen=True)
class Fault:
    part: type[Any]
    """The broken kernel or platform. Its docstring says what is wrong with it."""
    caught_by: str
    """The cases that are about this fault, as `--case` would take them."""

    @property
    def name(self) -> str:
        return (inspect.getdoc(self.part) or "").rstrip(".")

    @property
    def control(self) -> "Fault":
        """The sound platform that gets the same cases."""
        is_float32 = issubclass(self.part, sound.Float32Platform)
        return Fault(sound.Float32Platform, "*") if is_float32 else SOUND

    def plugin(self) -> ModuleType:
        """The sound platform with this part in it, as an entry module would offer it."""
        probe = sdk.Probe(True, "a specimen")
        entry = sdk.PlatformEntry(name=PLATFORM_NAME, probe=lambda: probe, create=self._create)
        module = ModuleType(PLATFORM_NAME)
        vars(module)["MANYRAIL_CONTRACT"] = sdk.CONTRACT_VERSION
        vars(module)["manyrail_platforms"] = sdk.hookimpl(lambda: [entry])
        return module

    def _create(self, _options: object) -> sdk.Platform:
        if issubclass(self.part, sound.Platform):
            return self.part([])
        return sound.Platform([self.part])


SOUND = Fault(sound.Platform, "*")


def collector(faults: list[Fault]) -> Callable[[str], Callable[[T], T]]:
    """Makes the decorator `caught_by(cases)`, which adds a class to `faults`."""

    def caught_by(cases: str) -> Callable[[T], T]:
        def add(part: T) -> T:
            faults.append(Fault(part, cases))
            return part

        return add

    return caught_by
