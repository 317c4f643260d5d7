"""Writes the tables of docs/vllm.md: `python -m manyrail.cli.vllm_page docs/vllm.md`."""

import operator
import sys
from collections.abc import Callable, Iterable
from pathlib import Path

from manyrail.config.report import as_flag
from manyrail.config.vllm.flags import FLAGS, VALUES, short_forms_of
from manyrail.config.vllm.rules import Becomes, ByValue, Ignored, Kept, Refused, Row, Rule
from manyrail.config.vllm.variables import OTHER_VARIABLES, VARIABLES

MARKER = "<!-- `make docs` writes the rest of this page. -->\n"


def with_current_tables(page: str) -> str:
    """The page, with everything after its marker written anew."""
    translated = [row for row in FLAGS.rows if not isinstance(row.rule, Ignored | Refused)]
    ignored = [row for row in FLAGS.rows if isinstance(row.rule, Ignored)]
    refused = [row for row in FLAGS.rows if isinstance(row.rule, Refused)]
    sections = [
        _section("Values and keys of our own settings", "Flag", VALUES.rows, _spell_flag),
        _section("Translated flags", "Flag", translated, _spell_flag),
        _section("Ignored flags", "Flags", ignored, _spell_flag),
        _section("Refused flags", "Flags", refused, _spell_flag),
        _section("Variables", "Variable", VARIABLES.rows, "`{}`".format),
    ]
    last_row = f"| Any other | {_describe(OTHER_VARIABLES)} |\n"
    return page[: page.index(MARKER)] + MARKER + "".join(sections) + last_row


def _section(title: str, heading: str, rows: Iterable[Row], spell: Callable[[str], str]) -> str:
    lines = ["", f"## {title}", "", f"| {heading} | Here |", "|---|---|"]
    for row in rows:
        names = ", ".join(spell(name) for name, _ in row.arities())
        lines.append(f"| {names} | {_describe(row.rule)} |")
    return "\n".join(lines) + "\n"


def _spell_flag(name: str) -> str:
    return f"`{as_flag(name)}`" + "".join(f" (`{flag}`)" for flag in short_forms_of(name))


def _describe(rule: Rule) -> str:
    match rule:
        case Kept():
            return "Ours"
        case Becomes(setting, None, convert):
            return f"{'The opposite of' if convert is operator.not_ else 'As'} `{setting}`"
        case Becomes(setting, value):
            return f"As `{setting}={value}`"
        case Ignored(reason):
            return f"Ignored: {reason}"
        case Refused(advice, unless):
            return f"Refused unless {_values(unless)}: {advice}" if unless else f"Refused: {advice}"
        case ByValue(cases, otherwise):
            lines = [f"{_values(values)} → {_describe(case)}" for values, case in cases.items()]
            return "<br>".join([*lines, f"Others → {_describe(otherwise)}"])


def _values(patterns: str) -> str:
    return ", ".join(f"`{pattern}`" for pattern in patterns.split())


if __name__ == "__main__":
    path = Path(sys.argv[1])
    path.write_text(with_current_tables(path.read_text("utf-8")), "utf-8")
