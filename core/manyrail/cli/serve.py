"""`manyrail serve` and `manyrail run-batch`."""

import logging
from pathlib import Path
from typing import Annotated, Any

from typer import Exit, Option

from manyrail.cli.flags import (
    ModelArgument,
    ModelFlag,
    given_flags,
    resolve_model,
    with_engine_flags,
    with_flags,
)
from manyrail.config.engine import EngineSettings
from manyrail.config.report import COMMAND_LINE, Report
from manyrail.server.settings import ServerSettings, read_settings
from manyrail.utils.logs import configure_logging

logger = logging.getLogger(__name__)


@with_engine_flags
@with_flags(ServerSettings, "Server")
def serve(
    model: ModelArgument = None,
    model_flag: ModelFlag = None,
    check: Annotated[
        bool, Option("--check", help="Only report on the settings, and size the cache.")
    ] = False,
    **flags: Any,
) -> None:
    """Serve a model through the OpenAI API. It takes the flags of `vllm serve`."""
    flags["model"] = resolve_model(model, model_flag)
    report = Report(COMMAND_LINE)
    server_settings, engine_settings = read_settings(given_flags(flags), report)
    if check:
        _check(server_settings, engine_settings, report)
        return

    from manyrail.server import launch

    configure_logging(server_settings.log_level, server_settings.log_format)
    report.log()
    launch.serve(server_settings, engine_settings)


def _check(
    server_settings: ServerSettings, engine_settings: EngineSettings, report: Report
) -> None:
    """Raises what a start would, but binds no port and loads no weights."""
    from manyrail.server.check import check_start
    from manyrail.server.launch import check_settings

    print(str(report) or "Every setting is taken as given.", flush=True)
    check_settings(server_settings)
    print(check_start(engine_settings))


@with_engine_flags
def run_batch(
    input_file: Annotated[Path, Option("--input-file", "-i", help="Requests, as JSON Lines.")],
    output_file: Annotated[Path, Option("--output-file", "-o", help="Results, one row a request.")],
    model: ModelArgument = None,
    model_flag: ModelFlag = None,
    served_model_name: Annotated[
        list[str] | None, Option(help="The model's names in the requests.")
    ] = None,
    lora_modules: Annotated[
        list[str] | None, Option(help="Adapters that requests may name, each as NAME=PATH.")
    ] = None,
    **flags: Any,
) -> None:
    """Run an OpenAI batch file. Run it again to resume."""
    from manyrail.server.batch import runner as batch_runner

    flags["model"] = resolve_model(model, model_flag)
    flags["served_model_name"] = served_model_name
    flags["lora_modules"] = lora_modules
    report = Report(COMMAND_LINE)
    server_settings, engine_settings = read_settings(given_flags(flags), report)
    if server_settings.log_level or server_settings.log_format:  # or `main` has set logging up
        configure_logging(server_settings.log_level, server_settings.log_format)
    report.log()
    summary = batch_runner.run_batch(input_file, output_file, server_settings, engine_settings)
    logger.info(
        "%s: %d succeeded (%d kept from an earlier run), %d failed",
        output_file,
        summary.succeeded,
        summary.kept,
        summary.failed,
    )
    if summary.failed and not summary.succeeded:
        raise Exit(1)
