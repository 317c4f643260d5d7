import json
import os
import re

import pytest
from typer.testing import CliRunner

from manyrail.bench.plot import draw_sweep
from manyrail.bench.report import Report
from manyrail.bench.settings import parse_percentile_metrics
from manyrail.cli import bench
from manyrail.sdk.errors import SettingsError
from tests.bench.support import manyrail, refusal, scripted_server
from tests.support.server import running_server


def imported(result):
    return set(re.findall(r"^import time:.*\| +(\w+)$", result.stderr, re.MULTILINE))


@pytest.fixture(scope="module")
def sweep(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("sweep")
    flags = (
        "--num-prompts 6 --random-input-len 20 --random-prefix-len 64 --random-output-len 5 "
        "--ignore-eos --request-rate inf,200 --goodput ttft:600000 tpot:600000 --api-key secret "
        "--metric-percentiles 99.9 --max-concurrency 4 --save-result --plot sweep.png --json "
        "--percentile-metrics ttft,e2el"
    )
    with running_server(tiny, "--api-key", "secret", "--served-model-name", r"$\x$") as server:
        env = os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}
        result = manyrail(
            "bench", "serve", "--base-url", server.url, *flags.split(), cwd=folder, env=env
        )
        assert result.returncode == 0, result.stderr[-3000:]
        names = ("prompt_tokens_total", "generation_tokens_total", "prefix_cache_hits_total")
        return result, folder, list(map(server.metric, names))


def test_percentile_metrics_choose_the_rows_of_the_table(sweep):
    result, _, _ = sweep
    assert "Time to first token" in result.stderr
    assert "Inter-token latency" not in result.stderr
    assert json.loads(result.stdout)["runs"][0]["latency_ms"]["itl"]
    with pytest.raises(SettingsError, match="takes ttft, tpot, itl, e2el; not 'ttfb'"):
        parse_percentile_metrics(["ttft,ttfb"])


def test_a_sweep_counts_what_the_server_counts(sweep):
    result, _, (prompt_tokens, generated, cached) = sweep
    runs = json.loads(result.stdout)["runs"]
    assert [run["request_rate"] for run in runs] == [None, 200]
    for run in runs:
        assert (run["completed"], run["failed"]) == (6, 0)
        assert (run["total_input_tokens"], run["total_output_tokens"]) == (6 * 84, 6 * 5)
        assert run["request_goodput"] == run["request_throughput"]
        assert list(run["latency_ms"]["ttft"]) == ["mean", "median", "p99.9", "max"]
    assert (prompt_tokens, generated) == (13 * 84, 13 * 5)  # with the warm-up
    assert sum(run["total_cached_tokens"] for run in runs) == cached > 0


def test_a_sweep_is_saved_without_the_key(sweep):
    result, folder, _ = sweep
    (saved,) = folder.glob("*.json")
    assert saved.read_text() == result.stdout
    assert json.loads(result.stdout)["format_version"] == 1
    assert "secret" not in result.stdout
    assert (folder / "sweep.png").read_bytes().startswith(b"\x89PNG")


def test_the_plot_shows_the_runs_by_rising_rate(sweep):
    saved = json.loads(sweep[0].stdout)
    figure = draw_sweep(Report("serve", saved["settings"], saved["runs"]))
    (axes,) = [axes for axes in figure.axes if axes.get_title() == "Time to first token"]
    medians = [run["latency_ms"]["ttft"]["median"] for run in reversed(saved["runs"])]
    assert [label.get_text() for label in axes.get_xticklabels()] == ["200", "inf"]
    assert list(axes.lines[0].get_ydata()) == medians


def test_the_client_needs_no_torch(sweep):
    assert "aiohttp" in imported(sweep[0])
    assert not imported(sweep[0]) & {"torch", "transformers"}


def test_help_imports_nothing_heavy():
    result = manyrail("bench", "serve", "-h", env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
    assert "typer" in imported(result)
    assert not imported(result) & {"aiohttp", "torch", "matplotlib", "numpy"}


def test_failures_are_shown_and_set_the_exit_status(tiny, tmp_path):
    flags = ["--num-prompts", 3, "--num-warmups", 0, "--request-rate", "900,inf"]
    with scripted_server(lambda _: refusal(503, "[/red] :x: busy"), str(tiny)) as server:
        plot = tmp_path / "nothing.svg"
        result = manyrail("bench", "serve", "--base-url", server.url, "--plot", plot, *flags)
    assert result.returncode == 1
    assert result.stdout.count("3 failed: HTTP 503: [/red] :x: busy") == 2
    assert plot.exists()


@pytest.mark.parametrize(
    ("flag", "name", "cause"),
    [("--plot", "a.txt", r"ends in \.png"), ("--result-filename", "", "it is a folder")],
)
def test_a_file_that_cannot_be_written_is_refused_before_the_run(tmp_path, flag, name, cause):
    with scripted_server(lambda _: refusal(500, "")) as server:
        arguments = ["serve", "--base-url", server.url, flag, str(tmp_path / name)]
        with pytest.raises(SettingsError, match=cause):
            CliRunner().invoke(bench.app, arguments, catch_exceptions=False)
    assert not server.requests


@pytest.mark.parametrize(
    ("command", "flags"),
    [("throughput", "--num-prompts 6"), ("latency", "--batch-size 2 --num-iters 3")],
)
def test_offline_benchmarks_run_the_load_asked_for(tiny, tmp_path, command, flags):
    path = tmp_path / "new" / "result.json"
    arguments = [command, "--model", str(tiny), "--output-json", str(path), *flags.split()]
    arguments += ["--input-len", "40", "--output-len", "7", "--max-num-seqs", "4"]
    arguments += ["--hf-token", "s3cret"]
    result = CliRunner().invoke(bench.app, arguments, catch_exceptions=False)
    saved = json.loads(path.read_text())
    (run,) = saved["runs"]
    assert (run["completed"], run["total_input_tokens"], run["total_output_tokens"]) == (6, 240, 42)
    assert run["total_cached_tokens"] == 0
    assert run["output_throughput"] == 42 / run["duration"]
    assert saved["settings"]["engine"]["max_num_seqs"] == 4
    assert "s3cret" not in path.read_text()
    assert ("One batch" in result.stdout) == (command == "latency")
