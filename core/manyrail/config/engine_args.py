"""`EngineArgs`: the keywords of `LLM` as an object and as argparse flags, as vLLM has them."""

import argparse
import copy
import dataclasses
import functools
import typing
from collections.abc import Mapping
from typing import Any, Self, TypeVar

from manyrail.config.engine import EngineSettings
from manyrail.config.parsing import convert_value, read_mapping, settings_of, unwrap_optional
from manyrail.config.report import as_flag
from manyrail.config.vllm.flags import short_forms_of
from manyrail.config.yaml_file import merge_config_file
from manyrail.sdk.errors import SettingsError

ParserT = TypeVar("ParserT", bound=argparse.ArgumentParser)

OTHER_KEYWORDS = "other_keywords"
_DEFAULTS = dataclasses.asdict(EngineSettings(model="")) | {"model": None}
_SETTING_FIELDS = [
    (field.name, Any, dataclasses.field(repr=field.repr))
    for field in dataclasses.fields(EngineSettings)
]
_Fields: Any = dataclasses.make_dataclass("_Fields", [*_SETTING_FIELDS, OTHER_KEYWORDS], init=False)


class EngineArgs(_Fields):  # type: ignore[misc]
    """A mutable dataclass with a field for each setting, validated when an engine starts.

    Keywords that are no settings, such as vLLM's `swap_space`, are attributes too. They are kept
    in the field `other_keywords`, so that they reach `LLM` through `dataclasses.asdict`.
    """

    def __init__(self, model: Any = None, **keywords: Any) -> None:
        given = merge_config_file(
            _flatten({"model": model, **keywords}), settings_of(EngineSettings)
        )
        self.other_keywords: dict[str, Any] = {}
        for name, value in (copy.deepcopy(_DEFAULTS) | given).items():
            setattr(self, name, value)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _DEFAULTS or name == OTHER_KEYWORDS:
            super().__setattr__(name, value)
        else:
            self.other_keywords[name] = value

    def __getattr__(self, name: str) -> Any:
        try:
            return vars(self)[OTHER_KEYWORDS][name]
        except KeyError:
            raise AttributeError(f"{type(self).__name__} has no attribute {name!r}") from None

    @staticmethod
    def add_cli_args(parser: ParserT) -> ParserT:
        """Gives the parser a flag for each setting, and returns it."""
        group = parser.add_argument_group("Engine")
        hints = typing.get_type_hints(EngineSettings)
        for field in dataclasses.fields(EngineSettings):
            group.add_argument(
                as_flag(field.name),
                *short_forms_of(field.name),
                default=copy.deepcopy(_DEFAULTS[field.name]),
                help=field.metadata.get("help", "A hub name or folder.").replace("%", "%%"),
                **_parsing_options(unwrap_optional(hints[field.name])),
            )
        parser.set_defaults(**{OTHER_KEYWORDS: {}})  # for `FlexibleArgumentParser` to fill
        return parser

    @classmethod
    def from_cli_args(cls, args: argparse.Namespace) -> Self:
        """Takes the engine's flags from parsed arguments, and leaves the script's own."""
        names = [field.name for field in dataclasses.fields(cls)]
        return cls(**{name: getattr(args, name) for name in names if name in args})


class AsyncEngineArgs(EngineArgs):
    """The same arguments, under the name that scripts for `AsyncLLM` use."""


def settings_from_keywords(keywords: Mapping[str, Any]) -> EngineSettings:
    """Reads the keywords of `LLM`, which may be the fields of an `EngineArgs`."""
    values = _flatten(keywords)
    # Where every setting is given, the defaults were not chosen, and so contradict nothing.
    if values.keys() >= _DEFAULTS.keys():
        values = {name: value for name, value in values.items() if value != _DEFAULTS.get(name)}
    return EngineSettings.from_values(values)


def _flatten(keywords: Mapping[str, Any]) -> dict[str, Any]:
    values = dict(keywords)
    return read_mapping(values.pop(OTHER_KEYWORDS, {}), OTHER_KEYWORDS) | values


def _parsing_options(hint: Any) -> dict[str, Any]:
    if hint is bool:
        return {"action": argparse.BooleanOptionalAction}
    if typing.get_origin(hint) is tuple:
        return {"nargs": "+"}
    return {"type": functools.partial(_parse_flag, hint)}


def _parse_flag(hint: Any, text: str) -> Any:
    """Gives a script numbers and mappings. Other text, such as `auto`, is the engine's to read."""
    try:
        if typing.get_origin(hint) is dict or dataclasses.is_dataclass(hint):
            return read_mapping(text, "flag")
        return convert_value(text, hint, "flag")
    except SettingsError:
        return text
