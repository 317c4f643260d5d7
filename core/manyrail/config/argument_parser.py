"""An argparse parser that reads a script's command line as vLLM's does."""

import argparse
import itertools
import sys
from typing import Any

from manyrail.config.engine import EngineSettings
from manyrail.config.engine_args import OTHER_KEYWORDS
from manyrail.config.parsing import Arity, convert_value, settings_of
from manyrail.config.report import as_flag
from manyrail.config.vllm.flags import ENGINE_ARGS, FLAGS
from manyrail.config.yaml_file import merge_config_file
from manyrail.sdk.errors import SettingsError

_OPTIONS_BY_ARITY: dict[Arity, dict[str, Any]] = {
    "none": {"action": argparse.BooleanOptionalAction},
    "one": {},
    "many": {"nargs": "+"},
}


class FlexibleArgumentParser(argparse.ArgumentParser):
    """Takes underscores for dashes in a flag, and defaults from the YAML file of `--config`.

    After `EngineArgs.add_cli_args`, it also collects vLLM's other flags for the engine to judge.
    """

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        given = list(sys.argv[1:] if args is None else args)
        flags = [self._respell(arg) for arg in itertools.takewhile("--".__ne__, given)]
        positional = given[len(flags) :]
        if "--config" not in self._option_string_actions:  # or it is the script's own flag
            flags = self._take_config(flags)
        if self.get_default(OTHER_KEYWORDS) is not None:
            namespace = namespace or argparse.Namespace()
            found, flags = self._parser_of_other_flags().parse_known_args(flags)
            setattr(namespace, OTHER_KEYWORDS, vars(found))
        return super().parse_known_args(flags + positional, namespace)

    def _new_parser(self) -> argparse.ArgumentParser:
        """Returns a parser for taking a few flags out of a command line."""
        return argparse.ArgumentParser(self.prog, add_help=False, allow_abbrev=False)

    def _parser_of_other_flags(self) -> argparse.ArgumentParser:
        """They are kept apart, so that a script may have its own `--task` or `--device`."""
        parser = self._new_parser()
        for name, arity in (FLAGS.arities | ENGINE_ARGS.arities).items():
            if "." not in name and as_flag(name) not in self._option_string_actions:
                parser.add_argument(
                    as_flag(name), default=argparse.SUPPRESS, **_OPTIONS_BY_ARITY[arity]
                )
        return parser

    def _respell(self, arg: str) -> str:
        flag, equals, value = arg.partition("=")
        if not flag.startswith("--") or flag in self._option_string_actions:
            return arg
        return flag.replace("_", "-") + equals + value

    def _take_config(self, flags: list[str]) -> list[str]:
        """Makes the file's values the defaults, and returns the other flags."""
        config_parser = self._new_parser()
        config_parser.add_argument("--config")
        config, others = config_parser.parse_known_args(flags)
        try:
            values = merge_config_file(vars(config), settings_of(EngineSettings))
            for action in self._actions:
                # The file gives text, which argparse converts for every flag but a switch.
                if action.nargs == 0 and values.get(action.dest) is not None:
                    values[action.dest] = convert_value(values[action.dest], bool, action.dest)
        except SettingsError as error:
            self.error(str(error))
        self.set_defaults(**values)
        return others
