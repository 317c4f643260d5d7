"""A lane must not be able to pass without testing what it claims to."""

import json
import os
import runpy
import subprocess
import sys

import pytest

from manyrail.discovery import discover, probe
from manyrail_conformance.report import Report, Result
from tests.plugins.support import ROOT


@pytest.mark.slow
@pytest.mark.parametrize("name", ["cuda", "rocm", "xpu"])
def test_a_gpu_lane_fails_without_its_gpu(name, tmp_path):
    if (entry := discover().platforms.get(name)) and probe(entry).usable:
        pytest.skip(f"this machine can run {name}")
    (tmp_path / f"{name}.json").write_text("the report of an earlier run")
    environment = os.environ | {"VENV": sys.prefix, "REPORTS": str(tmp_path)}
    done = subprocess.run(
        [ROOT / f"lanes/{name}.sh", "--part", "conformance"],
        env=environment,
        capture_output=True,
        text=True,
    )
    assert done.returncode != 0
    assert f"platform '{name}' is not" in done.stderr
    report = tmp_path / f"{name}-lane.json"
    assert set(tmp_path.iterdir()) == {report, tmp_path / f"{name}.md"}
    assert "is not usable" in json.loads(report.read_text())["parts"]["conformance"]["failure"]


@pytest.mark.parametrize(
    ("conditions", "error"),
    [
        ("--supplies attention", ""),
        ("--no-fallback --but ops/norm/layer", ""),
        ("--no-fallback --but ops/*/layer", ""),
        ("--no-fallback --but ops/*/rms", "ops/norm/layer was on the fallback: declined\n"),
        ("--hardware", "acme was emulated\n"),
        ("--no-fallback", "ops/norm/layer was on the fallback: declined\n"),
        ("--supplies attention norm", "ops/norm/layer was on the fallback: declined\n"),
        ("--supplies sampler", "no case of sampler passed\n"),
        ("--passes attention/* */layer", "no case of */layer passed\n"),
    ],
)
def test_a_report_must_show_what_the_lane_requires(tmp_path, monkeypatch, conditions, error):
    cases = [
        Result(id="attention/decode", op="attention", outcome="passed"),
        Result(id="ops/norm/rms", op="norm", outcome="passed"),
        Result(id="ops/norm/layer", op="norm", outcome="fallback", detail="declined"),
    ]
    report = Report(platform="acme", device="none", emulated=True, scope="full", cases=cases)
    (tmp_path / "report.json").write_text(report.to_json())
    monkeypatch.setattr(
        sys, "argv", ["require.py", str(tmp_path / "report.json"), *conditions.split()]
    )
    try:
        runpy.run_path(ROOT / "lanes/require.py", run_name="__main__")
    except SystemExit as stopped:
        printed = f"{stopped.code}\n"  # given a message, Python prints it and exits with 1
    else:
        printed = ""
    assert printed == error
