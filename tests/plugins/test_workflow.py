"""The generated workflow's shell steps, with a `python` that only records its arguments."""

import os
import re
import subprocess

import pytest
import yaml
from typer.testing import CliRunner

from manyrail.cli.main import app

REPORTS = ["--json", "report.json", "--junit", "report.xml", "--html", "report.html"]


@pytest.fixture
def run_job(tmp_path):
    """Gives the arguments of each call of `python`. As on a new runner, `import manyrail` fails."""
    project = tmp_path / "acme"
    CliRunner().invoke(app, ["plugin", "new", "acme", "--folder", str(project)])
    caller = yaml.safe_load((project / ".github/workflows/conformance.yml").read_text())
    job = caller["jobs"]["conformance"]
    workflow = yaml.safe_load((project / job["uses"]).read_text())
    declared = workflow[True]["workflow_call"]["inputs"]  # YAML 1.1 reads `on` as true
    defaults = {name: each.get("default") for name, each in declared.items()} | job["with"]
    python = tmp_path / "python"
    python.write_text('#!/bin/bash\nIFS="|"; echo "$*" >>calls; [[ $1 != -c ]]\n')
    python.chmod(0o755)

    def run(**given):
        inputs = defaults | given
        for step in workflow["jobs"]["conformance"]["steps"]:
            assert "${{" not in step.get("run", "")
            environment = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "GITHUB_STEP_SUMMARY": "out"}
            for variable, expression in step.get("env", {}).items():
                value = inputs[re.fullmatch(r"\$\{\{ inputs\.(.+) \}\}", expression)[1]]
                environment[variable] = value if isinstance(value, str) else str(value).lower()
            command = ["bash", "-e", "-c", step.get("run", "")]
            subprocess.run(command, cwd=project, env=environment, check=True, capture_output=True)
        return [line.split("|")[1:] for line in (project / "calls").read_text().splitlines()]

    return run


def test_as_generated_it_installs_and_runs_the_whole_suite(run_job):
    assert run_job(manyrail="manyrail @ file:///a.whl") == [
        ["pip", "install", "--", "manyrail @ file:///a.whl"],
        ["pip", "install", "."],
        ["manyrail", "conformance", "--platform", "acme", *REPORTS],
        ["manyrail", "conformance", "matrix", "report.json"],
    ]


def test_each_input_reaches_the_suite_as_typed(run_job):
    calls = run_job(manyrail="a.whl", quick=True, perf=True, waivers="known $HOME *.yaml")

    assert calls[2][-4:] == ["--quick", "--waivers", "known $HOME *.yaml", "--perf"]


def test_it_stops_if_nothing_says_where_manyrail_is(run_job):
    with pytest.raises(subprocess.CalledProcessError) as raised:
        run_job(manyrail="")

    assert b"Manyrail is not installed" in raised.value.stdout
