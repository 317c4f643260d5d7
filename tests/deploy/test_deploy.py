import fnmatch
import os
import re
import subprocess
import sys
import tomllib
from collections import defaultdict
from pathlib import Path

import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from tests.deploy.queries import ALERTS, DEPLOY, PANELS, VARIABLES
from tests.support.server import running_server

ADDED_BY_PROMETHEUS = {"job", "instance"}
QUERIES = ALERTS | PANELS | VARIABLES


@pytest.fixture(scope="module")
def exposed(tiny):
    """Each metric of a server that has had no request yet, with its labels and their values."""
    with running_server(tiny) as server:
        text = server.get("/metrics").text
    metrics = defaultdict(lambda: defaultdict(set))
    for family in text_string_to_metric_families(text):
        for sample in family.samples:
            for label, value in sample.labels.items():
                metrics[sample.name][label].add(value)
    return metrics


@pytest.mark.parametrize("name", sorted(QUERIES.keys() - {"ManyrailDown"}))
def test_queries_read_only_what_the_server_exposes(exposed, name):
    selectors = re.findall(r"(vllm:\w+)(?:\{(.*?)\})?", QUERIES[name])
    groupings = re.findall(r"(?:by|without) \((\w+)\)", QUERIES[name])
    assert selectors
    for metric, matchers in selectors:
        assert metric in exposed
        labels = exposed[metric].keys() | ADDED_BY_PROMETHEUS
        assert set(groupings) <= labels
        for label, value in re.findall(r'(\w+)[=!~]+"(.*?)"', matchers):
            assert label in labels
            assert value.startswith("$") or value in exposed[metric][label]


def test_latency_limits_lie_on_bucket_edges(exposed):
    """Between two edges, a percentile is only an interpolation."""
    limits = re.findall(r"(vllm:\w+_bucket).* > ([\d.]+)", "\n".join(ALERTS.values()))
    assert limits
    for metric, limit in limits:
        assert float(limit) in map(float, exposed[metric]["le"])


def test_every_alert_is_seen_to_fire_and_is_documented():
    cases = yaml.safe_load((DEPLOY / "prometheus/alerts_test.yml").read_text())["tests"]
    checks = [check for case in cases for check in case["alert_rule_test"]]
    assert {check["alertname"] for check in checks if check["exp_alerts"]} == ALERTS.keys()
    page = (DEPLOY.parent / "docs/deployment.md").read_text()
    assert set(re.findall(r"`(Manyrail\w+)`", page)) == ALERTS.keys()


def test_the_build_context_holds_every_source_root():
    lines = (DEPLOY.parent / ".dockerignore").read_text().splitlines()
    project = tomllib.loads((DEPLOY.parent / "pyproject.toml").read_text())
    for root in project["tool"]["setuptools"]["packages"]["find"]["where"]:
        assert any(fnmatch.fnmatch(f"!{root}", line) for line in lines if line.startswith("!"))


def test_an_image_without_its_platform_does_not_serve_from_the_cpu(tiny):
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    command = ["sh", DEPLOY / "entrypoint.sh", tiny, "--host", "127.0.0.1", "--port", "0"]
    env = os.environ | {"PATH": path, "IMAGE_PLATFORM": "missing"}
    result = subprocess.run(command, env=env, capture_output=True, text=True, timeout=120)
    assert result.returncode == 1
    assert "'missing'" in result.stderr
