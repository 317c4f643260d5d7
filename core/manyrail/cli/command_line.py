"""Splits a command line as vLLM would, so that no flag ends the command before all are read."""

import dataclasses
import re
from collections import deque
from collections.abc import Iterable, Mapping
from typing import Any

from manyrail.cli.help import SectionedCommand
from manyrail.config.engine import EngineSettings
from manyrail.config.parsing import Arity, settings_of
from manyrail.config.report import as_flag
from manyrail.config.vllm.flags import FLAGS, SHORT_FORMS
from manyrail.sdk.errors import SettingsError
from manyrail.server.settings import ServerSettings

SETTING_FLAGS = "setting_flags"
"""The hidden parameter in which a command gets the flags that are read here."""

_FLAG = re.compile(r"--?[A-Za-z]")
_LONG_FLAG_OR_END = re.compile(r"--([A-Za-z]|$)")
_ATTACHED_LEVEL = re.compile(r"^-O(?=\w)")  # as in -O3
_BOOLEANS = {"true": True, "false": False}


class EngineCommand(SectionedCommand):
    """A command that takes settings and vLLM's flags. typer parses only its other arguments."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        own = {
            spelling: not getattr(parameter, "is_flag", False)
            for parameter in self.get_params(ctx)
            for spelling in (*parameter.opts, *parameter.secondary_opts)
            if spelling.startswith("-") and parameter.name != SETTING_FLAGS
        }
        line = split_command_line(args, own)
        rest = super().parse_args(ctx, line.rest)
        ctx.params[SETTING_FLAGS] = line.options
        return rest


@dataclasses.dataclass
class CommandLine:
    options: dict[str, Any] = dataclasses.field(default_factory=dict)
    """The flags by their settings' names. A malformed one has a `SettingsError` for its value."""
    rest: list[str] = dataclasses.field(default_factory=list)
    """The arguments, and the flags of the command itself."""


def split_command_line(args: Iterable[str], own: Mapping[str, bool]) -> CommandLine:
    """Takes the settings out of `args`. `own` says of each flag in the help if it has a value."""
    return _Splitter(args, own).split()


class _Splitter:
    def __init__(self, args: Iterable[str], own: Mapping[str, bool]) -> None:
        self._words = deque(args)
        self._line = CommandLine()
        self._settings = dict(settings_of(ServerSettings, EngineSettings))
        del self._settings["model"]  # an argument of each command
        self._arities: dict[str, Arity] = {
            name: arity for name, arity in FLAGS.arities.items() if "." not in name
        }
        self._arities |= {name: setting.arity for name, setting in self._settings.items()}
        self._own = {flag: has for flag, has in own.items() if not self._is_setting(flag)}

    def split(self) -> CommandLine:
        while self._words and self._words[0] != "--":
            word = self._words.popleft()
            flag = word.partition("=")[0].replace("_", "-")
            if flag in self._own:
                self._line.rest.append(word)
                if self._own[flag] and "=" not in word and self._words:
                    self._line.rest.append(self._words.popleft())
            elif not _FLAG.match(word) or word[:2] in self._own:  # as in -iFILE
                self._line.rest.append(word)
            else:
                self._read_flag(_ATTACHED_LEVEL.sub("-O=", word))
        self._line.rest += self._words
        return self._line

    def _is_setting(self, flag: str) -> bool:
        name = flag.removeprefix("--").removeprefix("no-").replace("-", "_")
        return SHORT_FORMS.get(flag, name) in self._settings

    def _read_flag(self, word: str) -> None:
        spelling, equals, attached = word.partition("=")
        if len(spelling.split()) > 1:
            flag = spelling.split()[0]
            self._line.options[flag] = SettingsError(f"{flag} and its value must be two arguments")
            return
        flag, dot, keys = spelling.partition(".")
        name = self._name_of(flag)
        value = attached if equals else None
        if name.startswith("-"):
            self._take_until_flag()
            self._line.options[name] = SettingsError(f"unknown flag {name}")
        elif dot:
            self._add_key(f"{name}.{keys}", value)
        elif name.startswith("no_") and self._arities.get(name[3:]) == "none":
            self._add_switch(name[3:], value, is_negated=True)
        elif name not in self._arities:
            self._take_until_flag()  # which could be keys, and must not pass for the model
            self._line.options[name] = True
        elif self._arities[name] == "none":
            self._add_switch(name, value, is_negated=False)
        else:
            self._add_values(name, value)

    def _name_of(self, flag: str) -> str:
        """The name that a flag stands for. As in vLLM, it may be cut short while it is unique."""
        if not flag.startswith("--"):
            return SHORT_FORMS.get(flag, flag)
        name = flag.removeprefix("--").replace("-", "_")
        own = [other.lstrip("-").replace("-", "_") for other in self._own]
        longer = [other for other in (*self._arities, *own) if other.startswith(name)]
        return longer[0] if len(longer) == 1 and longer[0] in self._arities else name

    def _add_switch(self, name: str, text: str | None, is_negated: bool) -> None:
        if text is None and self._words and self._words[0].lower() in _BOOLEANS:
            text = self._words.popleft()
        is_on = True if text is None else _BOOLEANS.get(text.lower())
        error = SettingsError(f"{as_flag(name)} is a switch: give it no value, or true or false")
        self._line.options[name] = error if is_on is None else is_on != is_negated

    def _add_values(self, name: str, attached: str | None) -> None:
        options = self._line.options
        value = self._take_value(name) if attached is None else attached
        if self._arities[name] == "one" or isinstance(value, SettingsError):
            options[name] = value
        elif not isinstance(options.get(name), SettingsError):
            more = self._take_until_flag() if attached is None else []
            options[name] = [*options.get(name, ()), value, *more]

    def _add_key(self, path: str, attached: str | None) -> None:
        value = self._take_value(path) if attached is None else attached
        earlier = self._line.options.get(path)
        if path.endswith("+") and isinstance(earlier, str) and isinstance(value, str):
            value = f"{earlier},{value}"
        self._line.options[path] = value

    def _take_value(self, name: str) -> Any:
        word = self._words[0] if self._words else "--"
        if not _LONG_FLAG_OR_END.match(word) and word.partition("=")[0] not in SHORT_FORMS:
            return self._words.popleft()
        if name in self._settings and self._settings[name].is_secret:
            return True  # a bare --hf-token asks for the login's
        return SettingsError(f"{as_flag(name)} needs a value")

    def _take_until_flag(self) -> list[str]:
        values = []
        while self._words and self._words[0] != "--" and not _FLAG.match(self._words[0]):
            values.append(self._words.popleft())
        return values
