"""Builds command-line flags from the settings dataclasses, so that each is declared once."""

import dataclasses
import inspect
import json
import typing
from collections.abc import Callable, Iterable
from typing import Annotated, Any, Literal

import typer

from manyrail.bench.settings import LoadSettings
from manyrail.cli.command_line import SETTING_FLAGS
from manyrail.config.engine import EngineSettings
from manyrail.config.options import read_options
from manyrail.config.parsing import settings_of, unwrap_optional
from manyrail.config.report import COMMAND_LINE, Report, as_flag
from manyrail.config.vllm.flags import short_forms_of
from manyrail.sdk.errors import SettingsError
from manyrail.server.settings import ServerSettings

Command = Callable[..., None]

# As in vLLM, the model may be given as an argument or as --model.
ModelArgument = Annotated[
    str | None, typer.Argument(help="A name on the Hugging Face hub, or a folder.")
]
ModelFlag = Annotated[str | None, typer.Option("--model", hidden=True)]

_METAVARS = {int: "N", float: "X", str: "TEXT"}


def with_flags(
    settings_class: type, heading: str, extra: Iterable[inspect.Parameter] = ()
) -> Callable[[Command], Command]:
    """A decorator that gives a command one flag for each setting, under `heading` in its help.

    The command takes them as `**flags`, with None for those not given. Values arrive as text,
    to be parsed by the same code as keywords and YAML.
    """

    def decorate(command: Command) -> Command:
        signature = inspect.signature(command)
        declared = [
            parameter
            for parameter in signature.parameters.values()
            if parameter.kind is not parameter.VAR_KEYWORD
        ]
        flags = [*extra, *_flags_for_settings(settings_class, heading)]
        command.__signature__ = signature.replace(parameters=declared + flags)  # type: ignore[attr-defined]
        command.__annotations__ |= {flag.name: flag.annotation for flag in flags}
        return command

    return decorate


def with_engine_flags(command: Command) -> Command:
    """A decorator that gives an `EngineCommand` the engine's flags, and --config."""
    option = typer.Option(metavar="FILE", help="A YAML file of settings; flags win over it.")
    config = _keyword_parameter("config", str, option)
    setting_flags = _keyword_parameter(SETTING_FLAGS, str, typer.Option(hidden=True))
    return with_flags(EngineSettings, "Engine", extra=[config, setting_flags])(command)


def resolve_model(argument: str | None, flag: str | None) -> str | None:
    """The model, from the argument or from --model."""
    if argument and flag:
        raise SettingsError(f"the model is given twice: {argument} and {flag}")
    return argument or flag


def given_flags(flags: dict[str, Any]) -> dict[str, Any]:
    """The flags that were given, as settings."""
    values = {name: value for name, value in flags.items() if value not in (None, [])}
    setting_flags: dict[str, Any] = values.pop(SETTING_FLAGS, {})
    if pairs := values.get("platform_options"):
        for pair in pairs:
            if "=" not in pair:
                raise SettingsError(f"--platform-option takes PLUGIN.OPTION=VALUE, not {pair!r}")
        values["platform_options"] = dict(pair.split("=", 1) for pair in pairs)
    return values | setting_flags


def offline_settings(given: dict[str, Any]) -> dict[str, Any]:
    """The keywords for `LLM`, from flags and their YAML file.

    The server's settings are left out, so that one file suits every command.
    """
    report = Report(COMMAND_LINE)
    server_names = settings_of(ServerSettings).keys()
    values = read_options(given, settings_of(EngineSettings), dict, report, server_names)
    report.log()
    return values


def expand_list_flags(args: list[str]) -> list[str]:
    """Turns `bench serve`'s `--goodput a b` into `--goodput a --goodput b`, for typer to parse."""
    settings = settings_of(LoadSettings)
    list_flags = {as_flag(name) for name in settings if settings[name].arity == "many"}
    expanded: list[str] = []
    list_flag = None
    for arg in args:
        if arg.startswith("-"):
            flag = arg.replace("_", "-")
            list_flag = flag if flag in list_flags else None
        elif list_flag and not expanded[-1].startswith("-"):
            expanded.append(list_flag)
        expanded.append(arg)
    return expanded


def _flags_for_settings(settings_class: type, heading: str) -> list[inspect.Parameter]:
    hints = typing.get_type_hints(settings_class)
    return [
        _flag_for_setting(field, unwrap_optional(hints[field.name]), heading)
        for field in dataclasses.fields(settings_class)
        if "help" in field.metadata
    ]


def _flag_for_setting(field: dataclasses.Field[Any], hint: Any, heading: str) -> inspect.Parameter:
    name = field.name.replace("_", "-")
    flag = f"--{name}"
    value_type: Any = str
    metavar = _METAVARS.get(hint, "TEXT")
    help_text = field.metadata["help"]

    origin = typing.get_origin(hint)
    if hint is bool:
        flag = f"--{name}/--no-{name}"
        value_type = bool
        metavar = ""
    elif origin is dict and field.default is not None:  # an optional one is JSON, as in vLLM
        flag = flag.removesuffix("s")  # given once for each entry
        value_type = list[str]
        metavar = "KEY=VALUE"
    elif origin is tuple:
        value_type = list[str]
    elif origin is Literal:
        help_text += f" One of {', '.join(typing.get_args(hint))}."
    if dataclasses.is_dataclass(field.default):
        help_text += f" Default: {json.dumps(vars(field.default))}."
    elif field.default not in (None, (), False, dataclasses.MISSING):
        help_text += f" Default: {field.default}."

    spellings = [flag, *short_forms_of(field.name)]
    option = typer.Option(
        *spellings, metavar=metavar, help=help_text, show_default=False, rich_help_panel=heading
    )
    return _keyword_parameter(field.name, value_type, option)


def _keyword_parameter(name: str, value_type: Any, option: Any) -> inspect.Parameter:
    annotation = Annotated[value_type | None, option]
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation
    )
