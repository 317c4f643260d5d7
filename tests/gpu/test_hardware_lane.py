"""The hardware lane's own logic, and an emulated run of it."""

import json
import os
import re
import subprocess
import sys
import time
import tomllib
import zipfile
from importlib.util import find_spec

import psutil
import pytest

from benchmarks.gpu.lane import run_with_timeout
from benchmarks.gpu.report import LaneReport
from benchmarks.gpu.schedule import PARTS, select_parts, time_limit
from benchmarks.gpu.shapes import LLAMA_3_8B
from lanes import hardware
from manyrail_conformance.report import read_report

# Manyrail's other dependencies, by module. The lane must run where they are not installed.
ABSENT = {
    "aiohttp": "aiohttp",
    "fastapi": "fastapi",
    "gguf": "gguf",
    "google.protobuf": "protobuf",
    "httptools": "httptools",
    "junitparser": "junitparser",
    "llguidance": "llguidance",
    "prometheus_client": "prometheus-client",
    "pydantic": "pydantic",
    "sentencepiece": "sentencepiece",
    "starlette": "starlette",
    "tiktoken": "tiktoken",
    "typer": "typer",
    "uvicorn": "uvicorn",
    "yarl": "yarl",
    "zmq": "pyzmq",
}
SPEEDS = {
    "decode_attention": 2400.0,
    "copy_bandwidth": 3000.0,
    "prefill_attention": 300.0,
    "flash_sdpa": 400.0,
    "mixed_requests": 7777.0,
}


def run_lane(folder, *arguments, absent=ABSENT):
    site = folder / "site"
    site.mkdir()
    (site / "sitecustomize.py").write_text(
        f"import sys; sys.modules.update(dict.fromkeys({[*absent, 'pytest']}))"
    )
    path = os.pathsep.join(filter(None, [str(site), os.environ.get("PYTHONPATH")]))
    command = [sys.executable, hardware.__file__, *arguments]
    environment = {**os.environ, "PYTHONPATH": path}
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)


def test_each_dependency_is_either_required_or_absent_in_these_tests():
    project = tomllib.loads((hardware.ROOT / "pyproject.toml").read_text())["project"]
    names = {re.match(r"[\w-]+", line)[0] for line in project["dependencies"]}
    assert names - {*ABSENT.values(), *hardware.REQUIRED_PACKAGES.values()} == set()


@pytest.mark.slow
@pytest.mark.skipif(find_spec("triton") is None, reason="needs Triton")
def test_a_rehearsal_runs_every_part_without_the_absent_packages_and_reports_no_speed(tmp_path):
    cases = ["attention/soft_cap/plain/float32", "contract/light_entry"]
    lane = run_lane(tmp_path, "--emulate", "--seconds=3000", *(f"--case={id}" for id in cases))
    assert lane.returncode == 0, lane.stdout + lane.stderr
    reports = tmp_path / "reports"
    suffixes = {path.name.removeprefix("cuda-rehearsal") for path in reports.iterdir()}
    assert suffixes == {".json", ".html", ".md", "-lane.json"}
    summary = (reports / "cuda-rehearsal.md").read_text()
    assert "EMULATED" in summary
    assert summary in lane.stdout
    assert str(tmp_path) not in summary

    report = json.loads((reports / "cuda-rehearsal-lane.json").read_text())
    assert list(report["parts"]) == [part.name for part in PARTS]
    assert {(row["ran"], row["value"], row["ratio"]) for row in report["comparisons"]} == {
        (True, None, None)
    }
    for section, count in {"start_up": 4, "profiles": 6, "sweep": 4}.items():
        assert list(report[section].values()) == [None] * count
    assert {name: check["passed"] for name, check in report["checks"].items()} == {
        "same_bits_again": True,
        "same_bits_in_a_crowd": True,
        "same_bits_chunked": True,
        "same_bits_cached": True,
        "same_bits_eager": None,  # these need a device
        "waits_greedy": None,
        "waits_sampled": None,
    }
    suite = read_report(reports / "cuda-rehearsal.json")
    assert (suite.emulated, suite.scope) == (True, "partial")
    assert {case.id: case.outcome for case in suite.cases} == dict.fromkeys(cases, "passed")


@pytest.mark.slow
def test_without_the_hardware_each_part_fails_and_says_why(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    lane = run_lane(tmp_path, "--part=conformance", "--part=engine")
    assert lane.returncode == 1
    assert "real hardware" not in lane.stdout
    report = json.loads((tmp_path / "reports/cuda-lane.json").read_text())
    assert list(report["parts"]) == ["conformance", "engine", "other_cases"]
    assert all("'cuda' is not usable" in part["failure"] for part in report["parts"].values())
    assert not any(row["ran"] for row in report["comparisons"])


@pytest.mark.slow
def test_the_process_that_forks_the_parts_has_asked_no_driver_and_started_no_thread():
    script = """
import os, torch
for runtime in (torch.cuda, torch.xpu):
    runtime.is_available = runtime.device_count = runtime._lazy_init = lambda: os._exit(2)
num_threads = len(os.listdir("/proc/self/task"))
import benchmarks.gpu.lane
assert len(os.listdir("/proc/self/task")) == num_threads
"""
    environment = {**os.environ, "OMP_NUM_THREADS": "2"}
    subprocess.run([sys.executable, "-c", script], cwd=hardware.ROOT, env=environment, check=True)


def test_every_missing_package_is_named_before_anything_runs(tmp_path):
    lane = run_lane(tmp_path, absent=[*ABSENT, "msgspec", "yaml"])
    assert (lane.returncode, lane.stdout) == (1, "")
    assert "-m pip install msgspec pyyaml\n" in lane.stderr
    assert not (tmp_path / "reports").exists()


def test_a_wheel_supplies_a_missing_package_also_to_new_processes(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setenv("PYTHONPATH", "")
    with pytest.raises(SystemExit, match="there is no wheel in"):
        hardware.unpack_wheels(tmp_path, tmp_path / "site")
    with zipfile.ZipFile(tmp_path / "carried-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("carried/__init__.py", "")
    hardware.unpack_wheels(tmp_path, tmp_path / "site")
    assert find_spec("carried")
    subprocess.run([sys.executable, "-S", "-c", "import carried"], check=True)


def test_a_reports_folder_that_is_a_file_is_refused_at_once(tmp_path):
    (tmp_path / "reports").write_text("mine")
    lane = run_lane(tmp_path)
    assert (lane.returncode, lane.stdout) == (1, "")
    assert lane.stderr.startswith("Error: ")
    assert (tmp_path / "reports").read_text() == "mine"


def test_parts_that_all_hang_end_in_time_and_leave_each_other_some():
    seconds_left = 560
    for part in PARTS:
        limit = time_limit(part, PARTS, 560, seconds_left)
        assert limit >= 0.6 * part.seconds
        seconds_left -= limit
    assert seconds_left == 0


def test_a_part_alone_gets_all_the_time():
    parts = select_parts(["sweep"])
    assert [time_limit(part, parts, 560, 555) for part in parts] == [555]


def test_figures_are_set_beside_their_baselines_and_outlast_a_failure(tmp_path):
    report = LaneReport(tmp_path / "cuda", "cuda", emulated=False)
    report.add("attention", {"speeds": SPEEDS, "machine": {"driver": "580.1"}}, None, 1)
    assert not report.failed
    report.add("engine", {}, "stopped after 9 s", 9)
    assert report.failed
    rows = json.loads((tmp_path / "cuda-lane.json").read_text())["comparisons"]
    assert [row["ratio"] for row in rows[:4]] == [0.8, 0.75, None, None]
    assert rows[3]["value"] == 7777  # it has no baseline
    summary = (tmp_path / "cuda.md").read_text()
    assert "| decode_attention | 2,400.0 GB/s | copy_bandwidth | 3,000.0 GB/s | 0.80 |" in summary
    assert "real hardware, with random weights" in summary
    assert "| driver | 580.1 |" in summary


@pytest.mark.parametrize(("passed", "failed"), [(True, False), (None, False), (False, True)])
def test_only_a_failed_check_fails_the_lane(tmp_path, passed, failed):
    report = LaneReport(tmp_path / "cuda", "cuda", emulated=False)
    report.add("invariance", {"checks": {"bits": {"passed": passed, "detail": ""}}}, None, 1)
    assert report.failed == failed


def test_an_emulated_runs_figures_are_nowhere(tmp_path):
    report = LaneReport(tmp_path / "cuda", "cuda", emulated=True)
    report.add("attention", {"speeds": SPEEDS}, None, 1)
    text = (tmp_path / "cuda-lane.json").read_text() + report.render().replace(",", "")
    assert not [speed for speed in SPEEDS.values() if str(speed) in text]


def test_a_part_that_hangs_is_stopped():
    assert run_with_timeout(lambda: time.sleep(600), 0.1) == "stopped after 0 s"


def test_a_part_that_crashes_leaves_no_child(tmp_path, monkeypatch):
    def crash():
        child = subprocess.Popen(["sleep", "600"])
        (tmp_path / "pid").write_text(str(child.pid))
        os._exit(3)

    monkeypatch.setattr("benchmarks.gpu.lane._SECONDS_TO_DIE", 0.2)  # an orphan may stay a zombie
    assert run_with_timeout(crash, 600) == "exited with 3"
    try:
        child = psutil.Process(int((tmp_path / "pid").read_text()))
        while child.status() != psutil.STATUS_ZOMBIE:
            assert time.time() < child.create_time() + 60
    except psutil.NoSuchProcess:
        pass


def test_the_shape_is_that_of_llama_3_8b():
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**LLAMA_3_8B.hf_config()))
    assert (model.num_parameters(), model.dtype) == (8_030_261_248, torch.bfloat16)
    matrices = sum(m.weight.nbytes for m in model.modules() if isinstance(m, torch.nn.Linear))
    assert LLAMA_3_8B.bytes_per_decode() == matrices + 256 * 128 * 1024  # 128 KiB a cached token
    assert len(LLAMA_3_8B.mixed_workload()) == 256
