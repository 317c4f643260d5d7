"""Interleaving measurements, and storing and rendering results. The speeds here are made up."""

import itertools
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest

from benchmarks.rounds import run_interleaved
from benchmarks.versus import comparison, overheads, profile, tables
from benchmarks.versus.engines import LLAMA_CPP, MANYRAIL, OPENVINO, PEERS, ServerConfig
from benchmarks.versus.peaks import Peaks
from benchmarks.versus.results import Conditions, MemoryUse, Results, Row, open_results
from benchmarks.versus.roofline import ModelShape
from benchmarks.versus.runner import BenchmarkRunner
from benchmarks.workloads import DECODE, LONG, SINGLE, Workload

MIB = 2**20
SHAPE = ModelShape(400, 100, tie_word_embeddings=True, query_width=0, key_width=0, windows=(None,))
CONDITIONS = Conditions("a/model", SHAPE, "a processor", threads=2, shrink=1)
PEAKS = Peaks(100_000, 1e30, 1e30)  # a hundred steps a second


@pytest.fixture
def results():
    results = Results(CONDITIONS)
    speeds = {MANYRAIL: [60, 90, 75], LLAMA_CPP: [50, 45, 60], OPENVINO: [55, 60, 50]}
    labels = {LLAMA_CPP: "F16", OPENVINO: "u8"}
    samples = {"products": 30, "waiting": 8, "Python": 2}
    results.add(Row("16-bit", SINGLE, speeds, labels, 16, [PEAKS] * 3, samples))
    slow_moment = replace(PEAKS, read_bytes=50_000)
    results.add(Row("16-bit", DECODE, {MANYRAIL: [42]}, {}, 16, [slow_moment]))
    results.python_shares = [0.3, 0.05, 0.08]
    results.sampling = {"greedy": [100], "top-p": [94]}
    results.memory["int8"] = MemoryUse(701 * MIB, 150 * MIB, 50 * MIB)
    return results


@pytest.mark.parametrize(
    "line",
    [
        "| model | 16-bit | `single` | 75.0 | 75% (75%) | **1.50x** (1.20 to 2.00; F16) "
        "| **1.36x** (1.09 to 1.50; u8) | 75/0/0/20/5/0 |",
        "| model | 16-bit | `decode` | 42.0 | 84% (42%) |  |  |  |",  # its own peak, and the best
        "| model | Python's share of a `decode` step | 8.0% |",
        "| model | `decode` with top-p, vs. greedy | 0.94x |",
        "| model | int8 `crowd`, resident memory | 701 MiB, with 150 of weights and 50 of cache |",
    ],
)
def test_the_tables_have(results, line):
    assert line in tables.render(results).splitlines()


def test_a_dry_run_says_so(results):
    assert "dry run" not in tables.render(results)
    assert "dry run" in tables.render(replace(results, conditions=replace(CONDITIONS, shrink=8)))


def test_an_update_replaces_only_the_section_of_the_same_processor(results):
    other = Results(replace(CONDITIONS, processor="a processor with more"))
    stale = replace(results, python_shares=[0.5])
    page = f"above\n{tables.NEW_SECTIONS_MARKER}\nbelow\n"
    for update in (other, stale, results):
        page = tables.update_page(page, update)
    sections = "".join(
        f"{tables.render(each)}\n\n{tables.END_MARKER}\n\n" for each in (other, results)
    )
    assert page == f"above\n{sections}{tables.NEW_SECTIONS_MARKER}\nbelow\n"
    for broken in ("no markers", f"{tables.title(results)}\n{tables.NEW_SECTIONS_MARKER}"):
        with pytest.raises(SystemExit, match="needs a line"):
            tables.update_page(broken, results)


def test_the_models_of_one_processor_share_its_tables(results):
    other = replace(results, conditions=replace(CONDITIONS, model="model-2"))
    page = tables.NEW_SECTIONS_MARKER
    for update in (replace(results, python_shares=[0.5]), other, results):
        page = tables.update_page(page, update)
    lines = [line for line in page.splitlines() if line.startswith("|")]
    expected = {*tables.render(results).splitlines(), *tables.render(other).splitlines()}
    assert set(lines) == {line for line in expected if line.startswith("|")}
    assert len(lines) == len(set(lines))


@pytest.mark.parametrize(
    ("sample", "part"),
    [
        ("manyrail::FloatGemm<float, 512l>::accumulate<8, 1> (manyrail_kernels_cpu/_)", "products"),
        ("manyrail::BlockedGemm<DenseGemm<float> >::run (manyrail_kernels_cpu/_)", "other kernels"),
        ("manyrail::Segment<float>::attend<8> (manyrail_kernels_cpu/_)", "attention"),
        ("manyrail::ThreadPool::barrier (manyrail_kernels_cpu/_)", "waiting"),
        ("__schedule ([kernel.kallsyms])", "waiting"),
        ("clear_page ([kernel.kallsyms])", "system"),
        ("_PyEval_EvalFrameDefault (libpython3.11.so)", "Python"),
    ],
)
def test_a_sample_counts_for_its_part(sample, part):
    assert profile.part_of(sample) == part


def test_the_manual_has_its_markers(results):
    page = Path(__file__).parents[2] / "docs/performance.md"
    assert tables.render(results) in tables.update_page(page.read_text(), results)


def test_results_reopen_only_under_the_same_conditions(results, tmp_path):
    path = tmp_path / "results.json"
    results.save(path)
    assert open_results(path, CONDITIONS) == results
    with pytest.raises(SystemExit, match="another threads"):
        open_results(path, replace(CONDITIONS, threads=4))
    path.write_text("[]")
    with pytest.raises(SystemExit, match="does not hold results"):
        open_results(path, CONDITIONS)


@pytest.mark.parametrize(
    ("resume", "expected"), [(False, ["decode", "single", "long"]), (True, ["decode", "long"])]
)
def test_resuming_skips_the_rows_that_have_every_peer(results, monkeypatch, resume, expected):
    events = []

    def record_workload(_runner, _precision, workload, _peers):
        events.append(workload.name)

    monkeypatch.setattr(BenchmarkRunner, "_measure_speeds", record_workload)
    runner = BenchmarkRunner(
        config_builder=SimpleNamespace(check_llama_cpp_build=lambda: None),
        results=results,
        measurements=["decode", "single", "long"],
        precisions=["16-bit"],
        peers=PEERS,
        num_rounds=3,
        resume=resume,
        measure_peaks=lambda: PEAKS,
    )
    runner.run(save=lambda: events.append("saved"))
    assert events == [event for name in expected for event in (name, "saved")]


def test_the_order_rotates_between_rounds():
    clock = itertools.count().__next__
    assert run_interleaved({"a": clock, "b": clock, "c": clock}, 3) == {
        "a": [0, 5, 7],
        "b": [1, 3, 8],
        "c": [2, 4, 6],
    }


def test_a_peer_gets_its_fastest_settings(monkeypatch):
    speeds = {"a": [5, 6], "b": [2, 7], "c": [1, 1]}
    monkeypatch.setattr(comparison, "compare_servers", lambda *_: speeds)
    candidates = [ServerConfig(label, []) for label in speeds]
    assert comparison.fastest_config(candidates, LONG).label == "b"


def test_a_server_that_should_be_idle_but_works_stops_the_run():
    busy = SimpleNamespace(cpu_seconds=itertools.count(step=100).__next__)
    with (
        pytest.raises(RuntimeError, match="busy used 100"),
        comparison._require_idle({"busy": busy}),
    ):
        pass


def test_pythons_share_finds_the_native_calls(tiny, monkeypatch):
    monkeypatch.setattr(Workload, "prompts", lambda _: [[5]])  # its vocabulary is tiny too
    (share,) = overheads.python_shares(str(tiny), Workload("", 1, 1, 4), 1)
    assert 0 < share < 1
