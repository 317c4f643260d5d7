"""Reads settings from keywords or flags, their YAML file and the environment, in that order."""

from collections.abc import Callable, Collection, Mapping
from typing import Any, TypeVar

from manyrail.config.parsing import Setting, normalize_keys
from manyrail.config.report import ENVIRONMENT, KEYWORDS, Report
from manyrail.config.translation import Translator
from manyrail.config.vllm.variables import read_variables
from manyrail.config.yaml_file import merge_setting, read_settings_file
from manyrail.sdk.errors import SettingsError

T = TypeVar("T")


def read_options(
    given: Mapping[str, Any],
    settings: Mapping[str, Setting],
    build: Callable[[dict[str, Any]], T],
    report: Report | None = None,
    skipped_in_file: Collection[str] = (),
) -> T:
    """Gives `build` the values of `settings`, each in its type. None means not given.

    It raises one `SettingsError` for everything that is wrong. The other differences are left in
    `report`, or logged if there is none.
    """
    reader = _Reader(settings, report or Report())
    reader.read(given, skipped_in_file)
    result = reader.build(build)
    if report is None:
        reader.report.log()
    return result


class _Reader:
    def __init__(self, settings: Mapping[str, Setting], report: Report) -> None:
        self.report = report
        self._settings = settings
        self._values: dict[str, Any] = {}
        self._sources: dict[str, str] = {}
        self._is_complete = True
        """False once a setting is lost, after which checks across settings would mislead."""

    def read(self, given: Mapping[str, Any], skipped_in_file: Collection[str]) -> None:
        caller = Translator(self._settings, self.report.source, self.report)
        options = caller.fold({k: v for k, v in normalize_keys(given).items() if v is not None})
        path = options.pop("config", None)
        self._add_defaults(caller.translate(options), caller.source)
        if path is not None:
            self._read_file(path, options, skipped_in_file)
        environment = Translator(self._settings, ENVIRONMENT, self.report)
        variables = read_variables(self._values.get("model"))
        self._add_defaults(environment.translate_variables(variables), ENVIRONMENT)
        if caller.has_unreadable and not self._values.get("model"):  # it may have taken the model
            self._is_complete = False

    def build(self, build: Callable[[dict[str, Any]], T]) -> T:
        converted = {}
        for name, value in self._values.items():
            try:
                converted[name] = self._settings[name].read(value)
            except SettingsError as error:
                self._refuse(error, self._sources[name])
        if self._is_complete:
            try:
                result = build(converted)
            except SettingsError as error:
                self._refuse(error, KEYWORDS)
        self.report.raise_if_refused()
        return result

    def _read_file(self, path: Any, overrides: Mapping[str, Any], skipped: Collection[str]) -> None:
        try:
            content = read_settings_file(path, self._settings)
        except SettingsError as error:
            self._refuse(error, KEYWORDS)
            return
        translator = Translator(self._settings, str(path), self.report)
        options = {
            name: value
            for name, value in translator.fold(content).items()
            if name not in skipped
            if name not in overrides or (name in self._settings and self._settings[name].has_keys)
        }
        self._add_defaults(translator.translate(options), translator.source)

    def _add_defaults(self, values: Mapping[str, Any], source: str) -> None:
        """Adds the values of a source that yields to those read so far. JSON merges by key."""
        for name, value in values.items():
            if self._values.get(name) is None:
                self._values[name], self._sources[name] = value, source
            elif self._settings[name].has_keys and value is not None:
                self._sources[name] = " or ".join(filter(None, [self._sources[name], source]))
                try:
                    self._values[name] = merge_setting(name, value, self._values[name])
                except SettingsError as error:
                    self._refuse(error, self._sources[name])

    def _refuse(self, error: SettingsError, source: str) -> None:
        self.report.add("refused", str(error), source)
        self._is_complete = False
