"""The `manyrail conformance` command, which core finds through an entry point.

Every `manyrail` command imports this module, so torch and the cases are imported only on use.
"""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from manyrail.cli.flags import given_flags
from manyrail.sdk.errors import SettingsError
from manyrail.utils.files import reporting_write_errors
from manyrail_conformance.report import Report, read_report
from manyrail_conformance.runner.shards import WHOLE, Shard, merge_reports

app = typer.Typer()


def _report_option(flag: str, text: str) -> object:
    return Option(flag, metavar="FILE", dir_okay=False, help=text)


JsonFile = Annotated[Path | None, _report_option("--json", "Every result, as JSON.")]
JunitFile = Annotated[Path | None, _report_option("--junit", "JUnit XML, for CI.")]
HtmlFile = Annotated[Path | None, _report_option("--html", "One self-contained page.")]
ReportFiles = Annotated[list[Path], Argument(metavar="REPORT...", help="Files from --json.")]


@app.callback(invoke_without_command=True)
def conformance(
    context: typer.Context,
    platform: Annotated[
        str | None, Option(metavar="NAME", help="By default the best usable one.")
    ] = None,
    platform_option: Annotated[
        list[str] | None,
        Option(metavar="KEY=VALUE", help="A plugin's option, such as cpu.isa=portable."),
    ] = None,
    kernels: Annotated[
        list[str] | None,
        Option(metavar="NAME", help="Fail unless this kernel plugin is in use on the platform."),
    ] = None,
    scheduler_cls: Annotated[
        str | None,
        Option(metavar="NAME", help="The scheduler to check; by default the platform's."),
    ] = None,
    block_pool_cls: Annotated[
        str | None, Option(metavar="NAME", help="The same, for the block pool.")
    ] = None,
    case: Annotated[
        list[str] | None,
        Option(metavar="ID", help="Run this case, or all below it, such as attention/window."),
    ] = None,
    emulate: Annotated[
        bool, Option("--emulate", help="Run the platform's kernels without its hardware.")
    ] = False,
    quick: Annotated[bool, Option("--quick", help="Run a subset of the cases.")] = False,
    no_large: Annotated[bool, Option("--no-large", help="Leave out the cases of scale.")] = False,
    shard: Annotated[
        str | None, Option(metavar="I/N", help="Run the Ith of N parts, for `merge` to join.")
    ] = None,
    perf: Annotated[
        bool, Option("--perf", help="Also time each op, against the device's bandwidth and peak.")
    ] = False,
    seed: Annotated[int, Option(metavar="N", min=0, help="Chooses the random inputs.")] = 0,
    waivers: Annotated[
        Path | None, Option(metavar="FILE", help="A YAML file of known failures.")
    ] = None,
    only_list: Annotated[bool, Option("--list", help="List the cases, and run none.")] = False,
    verbose: Annotated[bool, Option("--verbose", help="Name each case before it runs.")] = False,
    self_test: Annotated[
        bool, Option("--self-test", help="Check that the suite catches broken plugins.")
    ] = False,
    json_file: JsonFile = None,
    junit_file: JunitFile = None,
    html_file: HtmlFile = None,
) -> None:
    """Check a platform against the plugin contract. Exits with 1 if any case fails."""
    given = {name for name, value in context.params.items() if value}
    if context.invoked_subcommand is not None:
        if given:
            raise SettingsError(f"{context.invoked_subcommand} takes no options of a run")
        return
    if self_test:
        if given - {"self_test", "seed"}:
            raise SettingsError("--self-test brings its own plugins, and takes only --seed")
        from manyrail_conformance.self_test import run_self_test

        raise typer.Exit(0 if run_self_test(seed) else 1)

    platform_options = given_flags({"platform_options": platform_option}).get("platform_options")
    part = WHOLE if shard is None else Shard.parse(shard)
    if perf and part != WHOLE:
        raise SettingsError("--perf cannot take --shard: its table compares the ops of one run")
    _check_outputs([path for path in (json_file, junit_file, html_file) if path], waivers)
    writers = _report_writers(json_file, html_file, junit_file)

    from manyrail_conformance.harness.platform import PlatformUnderTest
    from manyrail_conformance.reporting.terminal import progress_bar
    from manyrail_conformance.runner.suite import RunOptions, Suite

    under_test = PlatformUnderTest(
        platform,
        platform_options,
        kernels or [],
        emulate=emulate,
        scheduler_cls=scheduler_cls,
        block_pool_cls=block_pool_cls,
    )
    options = RunOptions(
        patterns=case or [],
        quick=quick,
        no_large=no_large,
        shard=part,
        timed=perf,
        seed=seed,
        waivers=waivers,
    )
    suite = Suite(under_test, options)
    if only_list:
        for listed in suite.cases:
            print(f"{listed.id}  (mandatory)" if listed.mandatory else listed.id)
        return

    with progress_bar(len(suite.cases), verbose) as on_case_start:
        report = suite.run(on_case_start)
    _conclude(report, writers)


@app.command("merge")
def merge(
    reports: ReportFiles,
    json_file: JsonFile = None,
    junit_file: JunitFile = None,
    html_file: HtmlFile = None,
) -> None:
    """Join the reports of shards and reruns. A case keeps its result in the last that has it."""
    _check_outputs([path for path in (json_file, junit_file, html_file) if path], None)
    report = merge_reports([read_report(path) for path in reports])
    _conclude(report, _report_writers(json_file, html_file, junit_file))


@app.command("matrix")
def compare_reports(reports: ReportFiles) -> None:
    """Print a Markdown table that sets reports side by side."""
    from manyrail_conformance.reporting.markdown import render_comparison

    print(render_comparison([read_report(path) for path in reports]), end="")


def _conclude(report: Report, writers: dict[Path, Callable[[Report], str]]) -> None:
    from manyrail_conformance.reporting.terminal import print_report

    print_report(report)  # first, so that a full disk does not cost the run's results
    for path, render in writers.items():
        with reporting_write_errors(path):
            path.write_text(render(report), encoding="utf-8", errors="backslashreplace")
    raise typer.Exit(1 if report.summary["failed"] else 0)


def _check_outputs(paths: list[Path], waivers: Path | None) -> None:
    """Checks that the reports can be written, so that no long run is lost to a mistyped path."""
    taken = {waivers.resolve()} if waivers else set()
    for path in paths:
        if path.resolve() in taken:
            raise SettingsError(f"{path} is given twice; each report needs a file of its own")
        taken.add(path.resolve())
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise SettingsError(f"cannot write {path}: {error}") from None
        if not os.access(path if path.exists() else path.parent, os.W_OK):
            raise SettingsError(f"cannot write {path}: permission denied")


def _report_writers(
    json_file: Path | None, html_file: Path | None, junit_file: Path | None
) -> dict[Path, Callable[[Report], str]]:
    """The function that renders each requested file. Only their libraries are imported."""
    writers: dict[Path, Callable[[Report], str]] = {}
    if json_file:
        writers[json_file] = Report.to_json
    if html_file:
        from manyrail_conformance.reporting.html import render_html

        writers[html_file] = render_html
    if junit_file:
        from manyrail_conformance.reporting.junit import render_junit

        writers[junit_file] = render_junit
    return writers
