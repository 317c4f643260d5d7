"""Turns the options of one source, which may be vLLM's, into values of our settings."""

import contextlib
import difflib
import re
from collections.abc import Iterator, Mapping
from typing import Any

from manyrail.config.dotted import extend_key, get_key, set_key
from manyrail.config.parsing import (
    Setting,
    convert_value,
    normalize_keys,
    read_json_value,
    read_mapping,
)
from manyrail.config.report import COMMAND_LINE, ENVIRONMENT, Report, as_flag
from manyrail.config.vllm.flags import ENGINE_ARGS, FLAGS, SERVER_ONLY, VALUES
from manyrail.config.vllm.rules import (
    Becomes,
    Ignored,
    Kept,
    Refused,
    Rule,
    canonical_text,
    choose_action,
)
from manyrail.config.vllm.variables import OTHER_VARIABLES, VARIABLES
from manyrail.sdk.errors import SettingsError

_MIN_SIMILARITY = 0.85  # many names share `enable_` or `max_num_`, and little else
_UNSET = ("", "none", "false")


class Translator:
    """Applies the tables of vLLM's options to one source, and reports what it does."""

    def __init__(self, settings: Mapping[str, Setting], source: str, report: Report) -> None:
        self.source = source
        self.has_unreadable = False
        """Whether a name was unknown, or a flag malformed."""
        self._settings = settings
        self._report = report
        own = {name: VALUES.rules.get(name, Kept()) for name in settings}
        # A setting of ours wins over any row for its name, or for its keys.
        self._rules: dict[str, Rule] = own | {
            name: rule
            for name, rule in (FLAGS.rules | ENGINE_ARGS.rules).items()
            if name.partition(".")[0] not in own
        }
        self._rules |= {name: rule for name, rule in VALUES.rules.items() if "." in name}

    def fold(self, options: Mapping[str, Any]) -> dict[str, Any]:
        """Folds each `x.key` into `x`. A value that is a `SettingsError` is reported."""
        folded: dict[str, Any] = {}
        for name in sorted(options, key=lambda name: "." in name):  # keys win over whole JSON
            value = options[name]
            with self._refusing_errors():
                if isinstance(value, SettingsError):
                    self.has_unreadable = True
                    raise value
                if "." in name:
                    self._fold_key(folded, name, value)
                else:
                    folded[name] = value
        return folded

    def translate(self, options: Mapping[str, Any]) -> dict[str, Any]:
        """The settings that folded options stand for, not yet converted to their types."""
        values: dict[str, Any] = {}
        # Our own settings come first, so that a translation can tell if it contradicts one.
        for name in sorted(options, key=lambda name: name not in self._settings):
            if name not in self._rules:
                self._refuse_unknown(name)
            elif options[name] is not None:
                with self._refusing_errors():
                    for path, value in self._split_keys(name, options[name]):
                        self._apply(self._rules[path], path, value, values)
            elif name in self._settings:
                values[name] = None
        return values

    def translate_variables(self, variables: Mapping[str, str]) -> dict[str, Any]:
        """The settings that variables stand for. One with a bad value is only ignored."""
        values: dict[str, Any] = {}
        for name, value in variables.items():
            try:
                self._apply(VARIABLES.rules.get(name, OTHER_VARIABLES), name, value, values)
            except SettingsError as error:
                self._report.add("ignored", str(error), self.source, name)
        return values

    def _fold_key(self, folded: dict[str, Any], path: str, value: Any) -> None:
        name = path.partition(".")[0]
        if isinstance(self._rules.get(name), Ignored) and not self._has_key_rules(name):
            folded.setdefault(name, value)  # nothing reads it, so its keys need not agree
            return
        setting = self._settings.get(name)
        if "" in path.removesuffix("+").split("."):
            raise SettingsError(f"{path} has an empty key")
        if setting and not setting.has_keys:
            raise SettingsError(f"{name} is not JSON, so it has no keys")
        if path.endswith("+"):
            items = value if isinstance(value, list) else str(value).split(",")
            extend_key(folded, path.removesuffix("+"), items)
        else:  # a dataclass's fields read their own text
            set_key(
                folded, path, value if setting and setting.is_nested else read_json_value(value)
            )

    def _split_keys(self, name: str, value: Any) -> Iterator[tuple[str, Any]]:
        """The option, and then those of its keys that have rules of their own."""
        if not (self._has_key_rules(name) and isinstance(value, str | Mapping)):
            yield name, convert_value(value, bool, name) if self._is_vllm_switch(name) else value
            return
        keys = normalize_keys(_read_keys(value, name))
        ruled = {key: keys.pop(key) for key in list(keys) if f"{name}.{key}" in self._rules}
        if name not in self._settings:
            keys = {key: item for key, item in keys.items() if canonical_text(item) not in _UNSET}
        if keys or not ruled:
            yield name, keys
        yield from (
            (f"{name}.{key}", item) for key, item in ruled.items() if item not in (None, "")
        )

    def _has_key_rules(self, name: str) -> bool:
        return any(path.startswith(f"{name}.") for path in self._rules)

    def _is_vllm_switch(self, name: str) -> bool:
        return name not in self._settings and FLAGS.arities.get(name) == "none"

    def _apply(self, rule: Rule, name: str, value: Any, values: dict[str, Any]) -> None:
        match choose_action(rule, value):
            case Kept():
                set_key(values, name, value)
            case Ignored(reason):
                self._report.add("ignored", reason, self.source, name)
            case Refused(advice):
                self._report.add("refused", advice, self.source, name)
            case Becomes() as action:
                self._become(action, name, value, values)

    def _become(self, action: Becomes, name: str, given: Any, values: dict[str, Any]) -> None:
        setting_name, _, key = action.setting.partition(".")
        if setting_name not in self._settings:
            self._apply(SERVER_ONLY, name, given, values)
            return
        value = action.convert(given) if action.value is None else action.value
        if self.source == ENVIRONMENT and not key:
            self._settings[setting_name].read(value)
        earlier = get_key(values, action.setting)
        if earlier is not None and canonical_text(earlier) not in ("auto", canonical_text(value)):
            raise SettingsError(f"{name} and {action.setting} contradict each other")
        set_key(values, action.setting, value)
        if (name, given) != (action.setting, value):
            self._report.add("translated", f"as {action.setting}={value}", self.source, name)

    def _refuse_unknown(self, name: str) -> None:
        """Its value is never shown: it could be a key, after a mistyped `--api-key`."""
        self.has_unreadable = True
        is_flag = self.source == COMMAND_LINE
        message = f"unknown flag {as_flag(name)}" if is_flag else f"unknown setting {name!r}"
        if meant := _closest(name, [known for known in self._rules if "." not in known]):
            message += f"; did you mean {as_flag(meant) if is_flag else repr(meant)}?"
        self._report.add("refused", message, self.source)

    @contextlib.contextmanager
    def _refusing_errors(self) -> Iterator[None]:
        try:
            yield
        except SettingsError as error:
            self._report.add("refused", str(error), self.source)


def _read_keys(value: Any, name: str) -> dict[str, Any]:
    """Reads a mapping, its JSON, or `image=4,video=0` as older command lines have it."""
    if isinstance(value, str) and re.fullmatch(r"\w+=\w+(,\w+=\w+)*", value):
        return dict(pair.split("=") for pair in value.split(","))
    return read_mapping(value, name)


def _closest(name: str, known: list[str]) -> str | None:
    """The known name that `name` is probably a typo of."""
    name = name.lower()
    close = difflib.get_close_matches(name, known, n=1, cutoff=_MIN_SIMILARITY)
    transposed = [other for other in known if sorted(other) == sorted(name)]
    return next(iter(close + transposed), None)
