"""`manyrail bench`: the commands `serve`, `throughput` and `latency`."""

import logging
import time
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console
from typer import Option

from manyrail.bench.metrics import Metrics
from manyrail.bench.plot import draw_sweep, ensure_plottable
from manyrail.bench.report import Report, ensure_writable, print_run, print_sweep
from manyrail.bench.settings import (
    DatasetSettings,
    EndpointSettings,
    LatencySettings,
    LoadSettings,
    parse_percentile_metrics,
    pop_settings,
)
from manyrail.cli.command_line import EngineCommand
from manyrail.cli.flags import (
    ModelArgument,
    ModelFlag,
    given_flags,
    offline_settings,
    resolve_model,
    with_engine_flags,
    with_flags,
)
from manyrail.cli.help import SectionedCommand
from manyrail.utils.files import reporting_write_errors

logger = logging.getLogger(__name__)

app = typer.Typer(no_args_is_help=True, help="Measure a server, or the offline engine.")

AsJson = Annotated[bool, Option("--json", help="Print JSON; the tables go to standard error.")]
OutputJson = Annotated[Path | None, Option(help="Save the results to this file.")]


@app.command(cls=SectionedCommand)
@with_flags(LoadSettings, "Load")
@with_flags(DatasetSettings, "Prompts")
@with_flags(EndpointSettings, "Server")
def serve(
    api_key: Annotated[
        str | None, Option(help="Or set MANYRAIL_API_KEY or OPENAI_API_KEY.")
    ] = None,
    as_json: AsJson = False,
    save_result: Annotated[bool, Option("--save-result", help="Save the results.")] = False,
    result_dir: Annotated[Path | None, Option(help="Save them in this folder.")] = None,
    result_filename: Annotated[str | None, Option(help="Save them under this name.")] = None,
    plot: Annotated[Path | None, Option(help="Draw the sweep to a PNG, SVG or PDF file.")] = None,
    **flags: Any,
) -> None:
    """Send an OpenAI-compatible server a load, and measure its latency and throughput."""
    from manyrail.bench.serving import ServingBenchmark

    values = given_flags(flags)
    endpoint = EndpointSettings.pop_from(values)
    dataset = DatasetSettings.pop_from(values)
    result_path = None
    if save_result or result_dir or result_filename:
        name = result_filename or time.strftime("bench-serve-%Y%m%d-%H%M%S.json")
        result_path = (result_dir or Path()) / name
        ensure_writable(result_path)
    if plot:
        ensure_plottable(plot)
    load = pop_settings(LoadSettings, values)
    latency_names = parse_percentile_metrics(load.percentile_metrics)
    benchmark = ServingBenchmark(endpoint, dataset, load, api_key)
    report = Report("serve", benchmark.reported_settings)
    _report_runs(report, benchmark.run(), as_json, result_path, plot, latency_names)


@app.command(cls=EngineCommand)
@with_engine_flags
@with_flags(DatasetSettings, "Prompts")
def throughput(
    model: ModelArgument = None,
    model_flag: ModelFlag = None,
    input_len: Annotated[str | None, Option(metavar="N", help="As --random-input-len.")] = None,
    output_len: Annotated[str | None, Option(metavar="N", help="Tokens to ask for.")] = None,
    as_json: AsJson = False,
    output_json: OutputJson = None,
    **flags: Any,
) -> None:
    """Give the offline engine all the prompts at once, and measure its throughput."""
    from manyrail.bench import offline

    dataset_name = "sharegpt" if flags["dataset_name"] == "sharegpt" else "random"
    aliases = given_flags({"random_input_len": input_len, f"{dataset_name}_output_len": output_len})
    flags["model"] = resolve_model(model, model_flag)
    values = aliases | given_flags(flags)
    if output_json:
        ensure_writable(output_json)
    dataset = DatasetSettings.pop_from(values)
    settings, metrics = offline.measure_throughput(dataset, offline_settings(values))
    _report_runs(Report("throughput", settings), [metrics], as_json, output_json)


@app.command(cls=EngineCommand)
@with_engine_flags
@with_flags(LatencySettings, "Batch")
def latency(
    model: ModelArgument = None,
    model_flag: ModelFlag = None,
    as_json: AsJson = False,
    output_json: OutputJson = None,
    **flags: Any,
) -> None:
    """Measure how long the offline engine takes over one batch."""
    from manyrail.bench import offline

    flags["model"] = resolve_model(model, model_flag)
    values = given_flags(flags)
    if output_json:
        ensure_writable(output_json)
    batch = pop_settings(LatencySettings, values)
    settings, metrics = offline.measure_latency(batch, offline_settings(values))
    _report_runs(Report("latency", settings), [metrics], as_json, output_json)


def _report_runs(
    report: Report,
    runs: Iterable[Metrics],
    as_json: bool,
    result_path: Path | None,
    plot: Path | None = None,
    latency_names: Collection[str] = (),
) -> None:
    """Shows and saves each run as it ends, so that an interrupted sweep keeps its results."""
    console = Console(stderr=as_json, markup=False, emoji=False, highlight=False)
    for run in runs:
        report.runs.append(run)
        try:
            if result_path:
                report.save(result_path)
        finally:  # show the run even if the disk is full
            print_run(run, console, latency_names)
    if len(report.runs) > 1:
        print_sweep(report.runs, console)
    if as_json:
        print(report.to_json(), end="")
    if plot:
        with reporting_write_errors(plot):
            draw_sweep(report).savefig(plot, dpi=110)
    for saved in filter(None, (result_path, plot)):
        logger.info("Saved %s", saved)
    if any(run["failed"] for run in report.runs):
        raise typer.Exit(1)
