"""What the built-in platforms' reports must show. Their lanes write the reports first."""

import json
import os
from pathlib import Path

import pytest

from manyrail_kernels_cpu import usable_isas

LEVELS = {"contract", "ops", "attention", "recurrent", "sampler", "scheduling", "engine"}


def read_report(name):
    report = json.loads(Path(os.environ["REPORTS"], f"{name}.json").read_text())
    assert report["summary"]["failed"] == 0
    assert report["summary"]["fallback"] == 0
    return report


@pytest.mark.parametrize("isa", usable_isas())
def test_cpu_passes_with_nothing_on_a_fallback(isa):
    report = read_report(f"cpu-{isa}")
    assert report["device"].startswith(isa)
    passed = [case for case in report["cases"] if case["outcome"] == "passed"]
    assert {case["id"].split("/")[0] for case in passed} == LEVELS
    assert {case["supplier"] for case in passed if case["op"]} == {"cpu"}
    assert any(case["id"].startswith("attention/bidirectional/") for case in passed)


def test_the_reference_passes():
    outcomes = {case["id"]: case["outcome"] for case in read_report("reference")["cases"]}
    assert outcomes["engine/oracle/llama/float32"] == "passed"
    assert outcomes["attention/invariance/full/float32"] == "unsupported"
