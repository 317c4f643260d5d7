"""The entry point of the `manyrail` command."""

import errno
import io
import os
import sys
from typing import Annotated

import typer

import manyrail
from manyrail.cli.bench import app as bench
from manyrail.cli.chat import chat
from manyrail.cli.command_line import EngineCommand
from manyrail.cli.entry_points import add_installed_commands
from manyrail.cli.flags import expand_list_flags
from manyrail.cli.generate import generate
from manyrail.cli.platforms import platforms
from manyrail.cli.plugin import app as plugin
from manyrail.cli.serve import run_batch, serve
from manyrail.sdk.errors import ManyrailError
from manyrail.utils.logs import ensure_logging

_DISK_FULL_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={
        "help_option_names": ["-h", "--help"],
        "token_normalize_func": lambda name: name.replace("_", "-"),
    },
)
app.command(cls=EngineCommand)(serve)
app.command(cls=EngineCommand)(generate)
app.command(cls=EngineCommand)(run_batch)
app.command()(platforms)
app.add_typer(bench, name="bench")
app.command()(chat)
app.add_typer(plugin, name="plugin")
add_installed_commands(app)


def _print_version(requested: bool) -> None:
    if requested:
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
    """Runs a command, and reports an expected failure in one line, with no traceback."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # a narrow locale must not lose the results
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        try:
            ensure_logging()
            app(expand_list_flags(sys.argv[1:]), prog_name="manyrail")
        finally:
            _flush_output()
    except ManyrailError as error:
        sys.exit(f"Error: {error}")
    except OSError as error:
        if error.errno not in _DISK_FULL_ERRORS:
            raise
        sys.exit(f"Error: cannot write {error.filename or 'the output'}: {error.strerror}")


def _flush_output() -> None:
    """Flushes stdout. Python would do so at exit, too late for `main` to report a failure."""
    try:
        print(end="", flush=True)
    except OSError as error:
        # Discards what is buffered, or the flush at exit would fail again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if error.errno != errno.EPIPE:  # a reader such as `head` has had enough
            raise
