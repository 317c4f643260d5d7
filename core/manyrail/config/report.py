"""The report of every option that was not simply taken as given."""

import functools
import logging
from collections import defaultdict
from typing import Literal, get_args

from manyrail.sdk.errors import SettingsError

logger = logging.getLogger(__name__)

Verdict = Literal["refused", "translated", "ignored"]

COMMAND_LINE = "command line"
ENVIRONMENT = "environment"
KEYWORDS = ""


class Report:
    """Collects the differences, so that one start shows them all.

    `source` is where the caller's own options come from. Options that share a reason share a line.
    """

    def __init__(self, source: str = KEYWORDS) -> None:
        self.source = source
        self._names: dict[tuple[Verdict, str, str], list[str]] = defaultdict(list)

    def add(self, verdict: Verdict, reason: str, source: str, name: str | None = None) -> None:
        """Adds a difference. It needs no `name` if the reason names the option."""
        names = self._names[verdict, reason, source]
        if name is not None:
            names.append(as_flag(name) if source == COMMAND_LINE else name)

    def raise_if_refused(self) -> None:
        """Raises the whole report as a `SettingsError`, if it refuses anything."""
        lines = self._lines()
        if not any(verdict == "refused" for verdict, _, _ in lines):
            return
        if len(lines) == 1:
            raise SettingsError(lines[0][1])
        raise SettingsError("these settings cannot be used as they are\n" + str(self))

    def log(self) -> None:
        for verdict, text, source in self._lines():
            log = _log_once if source == ENVIRONMENT else logger.info
            log(f"{verdict.capitalize()} {text}")

    def __str__(self) -> str:
        return "\n".join(f"{verdict:<10}  {text}" for verdict, text, _ in self._lines())

    def _lines(self) -> list[tuple[Verdict, str, str]]:
        lines = []
        for (verdict, reason, source), names in self._names.items():
            text = f"{', '.join(names)}: {reason}" if names else reason
            lines.append((verdict, f"{text} ({source})" if source else text, source))
        return sorted(lines, key=lambda line: get_args(Verdict).index(line[0]))


def as_flag(name: str) -> str:
    """The flag for a setting. The keys of a JSON setting keep their spelling."""
    setting, dot, keys = name.partition(".")
    return f"--{setting.replace('_', '-')}{dot}{keys}"


@functools.cache
def _log_once(line: str) -> None:
    """Every engine in a process sees the same environment."""
    logger.info(line)
