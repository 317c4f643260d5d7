"""The entry point of the `manyrail` command."""

import io
import sys
from typing import Annotated

import typer

import manyrail
from manyrail.cli.bench import app as bench
from manyrail.cli.chat import chat
from manyrail.cli.conformance import app as conformance
from manyrail.cli.flags import spread_values
from manyrail.cli.generate import generate
from manyrail.cli.platforms import platforms
from manyrail.cli.plugin import app as plugin
from manyrail.cli.serve import run_batch, serve
from manyrail.engine.logs import ensure_logging
from manyrail.sdk.errors import ManyrailError

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={
        "help_option_names": ["-h", "--help"],
        "token_normalize_func": lambda name: name.replace("_", "-"),
    },
)
app.command()(serve)
app.command()(generate)
app.command()(run_batch)
app.command()(platforms)
app.add_typer(bench, name="bench")
app.command()(chat)
app.add_typer(conformance, name="conformance")
app.add_typer(plugin, name="plugin")


def _print_version(asked: bool) -> None:
    if asked:
        print(manyrail.__version__)
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """LLM inference on any hardware."""


def main() -> None:
    ensure_logging()
    if isinstance(sys.stdout, io.TextIOWrapper):  # a narrow locale must not lose the results
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(spread_values(sys.argv[1:]), prog_name="manyrail")
    except ManyrailError as error:
        sys.exit(f"Error: {error}")
