"""Runs cases as a pytest session, which writes JUnit files and reports a native crash's stack."""

import logging
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

import pytest

from manyrail.sdk.errors import ManyrailError
from manyrail_conformance.case import Case
from manyrail_conformance.report import Result

# Nothing in the caller's project or environment may select, skip or alter a case.
_ISOLATION = ["-c", os.devnull, "--noconftest", "--capture=no", "--assert=plain"]
_UNUSED_PLUGINS = ("cacheprovider", "logging", "terminal", "unraisableexception", "warnings")
_ENVIRONMENT = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTEST_ADDOPTS": "", "PYTEST_PLUGINS": ""}


def run_cases(
    cases: Sequence[Case],
    judge: Callable[[Case], Result],
    junit: Path | None = None,
    properties: dict[str, str] | None = None,
    stop_at_failure: bool = False,
) -> list[Result]:
    """`properties` describe the run in the JUnit file."""
    plugin = _Plugin(cases, judge, properties or {})
    arguments = [*_ISOLATION, *(f"-pno:{name}" for name in _UNUSED_PLUGINS)]
    arguments += ["--exitfirst"] * stop_at_failure
    if junit is not None:
        arguments += [f"--junitxml={junit}", "-o", "junit_suite_name=manyrail conformance"]
    with mock.patch.dict(os.environ, _ENVIRONMENT), _quiet_engine():
        status = pytest.main(arguments, plugins=[plugin])
    if status == pytest.ExitCode.INTERRUPTED:
        raise KeyboardInterrupt
    stopped = stop_at_failure and any(result.outcome == "failed" for result in plugin.results)
    if len(plugin.results) < len(cases) and not stopped:
        raise ManyrailError(
            f"only {len(plugin.results)} of {len(cases)} cases ran: {plugin.trouble or status!r}"
        )
    return plugin.results


@contextmanager
def _quiet_engine() -> Iterator[None]:
    """What an engine would log, such as who declined an op, is in the results."""
    logger = logging.getLogger("manyrail")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)


class _Plugin:
    def __init__(
        self, cases: Sequence[Case], judge: Callable[[Case], Result], properties: dict[str, str]
    ) -> None:
        self.cases, self.judge, self.properties = cases, judge, properties
        self.results: list[Result] = []
        self.trouble = ""

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection(self, session: pytest.Session) -> bool:
        session.items = [_Item.of(session, case, self) for case in self.cases]
        return True

    def pytest_internalerror(self, excrepr: object) -> None:
        self.trouble = str(excrepr)


class _Item(pytest.Item):
    def __init__(self, *, case: Case, plugin: _Plugin, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._case, self._plugin = case, plugin

    @classmethod
    def of(cls, session: pytest.Session, case: Case, plugin: _Plugin) -> "_Item":
        level, _, name = case.id.partition("/")
        nodeid = f"{level}::{name}"
        return cls.from_parent(session, name=name, nodeid=nodeid, case=case, plugin=plugin)

    def runtest(self) -> None:
        result = self._plugin.judge(self._case)
        self._plugin.results.append(result)
        facts = {"outcome": result.outcome, "supplier": result.supplier, "margin": result.margin}
        self.user_properties += [pair for pair in facts.items() if pair[1] is not None]
        self.user_properties += self._plugin.properties.items()
        if result.outcome == "failed":
            pytest.fail(
                f"{result.detail}\n{result.traceback}Repeat: {result.repeat}", pytrace=False
            )
        if result.outcome == "waived":
            pytest.xfail(result.detail)
        if result.outcome == "unsupported":
            pytest.skip(result.detail)

    def reportinfo(self) -> tuple[str, int, str]:
        return __file__, 0, self._case.id
