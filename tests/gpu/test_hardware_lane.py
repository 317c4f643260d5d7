"""The hardware lane's own logic, and an emulated run of it."""

import json
import os
import subprocess
import sys
import time
from importlib.util import find_spec
from pathlib import Path

import psutil
import pytest

from benchmarks.gpu import conformance
from benchmarks.gpu.job import Job
from benchmarks.gpu.report import LaneReport
from benchmarks.gpu.shapes import LLAMA_3_8B
from lanes import hardware
from manyrail.sdk.errors import ManyrailError
from manyrail_conformance.harness.case import Case
from manyrail_conformance.report import Result, read_report

# Manyrail's other dependencies. The lane must run where they are not installed.
ABSENT = [
    "aiohttp",
    "fastapi",
    "gguf",
    "httptools",
    "junitparser",
    "llguidance",
    "prometheus_client",
    "pydantic",
    "pytest",
    "sentencepiece",
    "starlette",
    "tiktoken",
    "uvicorn",
    "yarl",
    "zmq",
]
SPEEDS = {
    "decode_attention": 2400.0,
    "copy_bandwidth": 3000.0,
    "prefill_attention": 300.0,
    "flash_sdpa": 400.0,
    "mixed_requests_invariant_matmul": 7777.0,
}


def run_lane(folder, *arguments, absent=ABSENT):
    site = folder / "site"
    site.mkdir()
    (site / "sitecustomize.py").write_text(
        f"import sys; sys.modules.update(dict.fromkeys({absent}))"
    )
    path = os.pathsep.join(filter(None, [str(site), os.environ.get("PYTHONPATH")]))
    command = [sys.executable, hardware.__file__, *arguments]
    environment = {**os.environ, "PYTHONPATH": path}
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)


@pytest.fixture
def job(tmp_path):
    results = str(tmp_path / "results")
    return Job("cuda", True, [], str(tmp_path / "cuda"), results, time.time() + 600)


@pytest.mark.slow
@pytest.mark.skipif(find_spec("triton") is None, reason="needs Triton")
def test_an_emulated_run_covers_every_kind_of_part_and_reports_no_speed(tmp_path):
    parts = ["conformance", "attention", "engine", "transformers"]
    case = "attention/soft_cap/plain/float32"
    flags = ["--emulate", f"--case={case}", *(f"--part={part}" for part in parts)]
    # The suite runs as a command, and typer itself depends on pydantic.
    lane = run_lane(tmp_path, *flags, absent=[name for name in ABSENT if name != "pydantic"])
    assert lane.returncode == 0, lane.stdout + lane.stderr
    assert "EMULATED" in lane.stdout
    report = json.loads((tmp_path / "reports/cuda-rehearsal-lane.json").read_text())
    assert (report["format"], report["emulated"], list(report["parts"])) == (1, True, parts)
    for row in report["comparisons"]:
        assert row["verdict"] == ("not measured" if "vendor" in row["name"] else "rehearsed")
        assert row["value"] is row["peer_value"] is row["ratio"] is None
    suite = read_report(tmp_path / "reports/cuda-rehearsal.json")
    assert (suite.emulated, suite.scope) == (True, "partial")
    assert [(result.id, result.outcome) for result in suite.cases] == [(case, "passed")]


@pytest.mark.slow
@pytest.mark.skipif(find_spec("triton") is None, reason="needs Triton")
def test_the_engine_runs_without_any_of_the_absent_packages(tmp_path):
    lane = run_lane(tmp_path, "--emulate", "--part=engine")
    assert lane.returncode == 0, lane.stdout + lane.stderr


@pytest.mark.slow
def test_without_the_hardware_each_part_fails_and_says_why(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    lane = run_lane(tmp_path, "--part=attention", "--part=engine")
    assert lane.returncode == 1
    assert "real hardware" not in lane.stdout
    report = json.loads((tmp_path / "reports/cuda-lane.json").read_text())
    assert list(report["parts"]) == ["attention", "engine"]
    assert all("'cuda' is not usable" in part["failure"] for part in report["parts"].values())
    assert {row["verdict"] for row in report["comparisons"]} == {"not measured"}


def test_every_missing_package_is_named_before_anything_runs(tmp_path):
    lane = run_lane(tmp_path, absent=[*ABSENT, "msgspec", "yaml"])
    assert (lane.returncode, lane.stdout) == (1, "")
    assert "-m pip install msgspec pyyaml\n" in lane.stderr
    assert not (tmp_path / "reports").exists()


def test_a_reports_folder_that_is_a_file_is_refused_at_once(tmp_path):
    (tmp_path / "reports").write_text("mine")
    lane = run_lane(tmp_path)
    assert (lane.returncode, lane.stdout) == (1, "")
    assert lane.stderr.startswith("Error: ")
    assert (tmp_path / "reports").read_text() == "mine"


def test_figures_are_set_beside_their_baselines_and_outlast_a_failure(tmp_path):
    report = LaneReport(tmp_path / "report.json", "cuda", emulated=False)
    report.add("attention", SPEEDS, None, 1)
    assert not report.failed  # although a target was missed
    report.add("engine", {}, "stopped after 9 s", 9)
    assert report.failed
    rows = json.loads((tmp_path / "report.json").read_text())["comparisons"]
    assert [(row["ratio"], row["verdict"]) for row in rows[:2]] == [(0.8, "met"), (0.75, "missed")]
    assert (rows[4]["value"], rows[4]["verdict"]) == (7777, "not measured")  # it has no baseline
    assert "2,400.0 GB/s is 0.80 of copy_bandwidth's 3,000.0" in report.render()


def test_an_emulated_runs_figures_are_nowhere(tmp_path):
    report = LaneReport(tmp_path / "report.json", "cuda", emulated=True)
    report.add("attention", SPEEDS, None, 1)
    text = (tmp_path / "report.json").read_text() + report.render().replace(",", "")
    assert not [speed for speed in SPEEDS.values() if str(speed) in text]
    assert '"met"' not in text


def test_results_survive_a_kill_in_mid_line(job):
    assert job.read_results() == {}
    job.record(first=1)
    job.record(second=2)
    with Path(job.results_file).open("a") as file:
        file.write('{"thi')
    assert job.read_results() == {"first": 1, "second": 2}


def test_a_part_that_hangs_is_stopped():
    command = [sys.executable, "-c", "import time; time.sleep(600)"]
    assert hardware.run_with_timeout(command, dict(os.environ), 0.1) == "stopped after 0 s"


def test_a_part_that_crashes_leaves_no_child(tmp_path):
    command = ["sh", "-c", 'sleep 600 & echo $! > "$0"; exit 3', str(tmp_path / "pid")]
    assert hardware.run_with_timeout(command, dict(os.environ), 600) == "exited with 3"
    try:
        child = psutil.Process(int((tmp_path / "pid").read_text()))
        while child.status() != psutil.STATUS_ZOMBIE:
            assert time.time() < child.create_time() + 60
    except psutil.NoSuchProcess:
        pass


@pytest.mark.parametrize(
    ("outcomes", "message"),
    [
        ({"quick": "passed"}, None),
        ({"quick": "passed", "large": "failed"}, "1 of 2 cases failed"),
        ({"quick": "fallback"}, "1 of 1 cases failed"),
        ({"large": "passed"}, "no time for 1 cases"),
    ],
)
def test_only_the_large_cases_may_be_left_for_lack_of_time(job, outcomes, message):
    cases = [Case("quick", print), Case("large", print, quick=False)]
    results = {name: Result(id=name, outcome=o, op="attention") for name, o in outcomes.items()}
    if message:
        with pytest.raises(ManyrailError, match=message):
            conformance.check_results(job, cases, cases[:1], results)
    else:
        conformance.check_results(job, cases, cases[:1], results)
    assert set(job.read_results()["conformance"]["not_run"]) == {"quick", "large"} - set(outcomes)


def test_the_shape_is_that_of_llama_3_8b():
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**LLAMA_3_8B.hf_config()))
    assert (model.num_parameters(), model.dtype) == (8_030_261_248, torch.bfloat16)
    matrices = sum(m.weight.nbytes for m in model.modules() if isinstance(m, torch.nn.Linear))
    assert LLAMA_3_8B.bytes_per_decode() == matrices + 256 * 128 * 1024  # 128 KiB a cached token
    assert len(LLAMA_3_8B.mixed_workload()) == 256
