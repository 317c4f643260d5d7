"""The built-in platforms conform. The full runs are a lane of their own."""

import pytest

from manyrail_kernels_cpu import usable_isas

pytestmark = pytest.mark.slow

LEVELS = {"contract", "ops", "attention", "sampler", "engine"}


@pytest.mark.parametrize("isa", usable_isas())
def test_cpu_passes_with_nothing_on_a_fallback(conformance, isa):
    run = conformance("--platform", "cpu", "--platform-option", f"cpu.isa={isa}", "--quick")

    assert run.code == 0, run.output
    assert run.report["device"].startswith(isa)
    assert run.report["summary"]["fallback"] == 0
    passed = [case for case in run.cases.values() if case["outcome"] == "passed"]
    assert {case["id"].split("/")[0] for case in passed} == LEVELS
    assert {case["supplier"] for case in passed if case["op"]} == {"cpu"}


def test_the_reference_passes(conformance):
    run = conformance("--platform", "reference", "--quick")

    assert run.code == 0, run.output
    assert run.report["summary"]["fallback"] == 0
    assert run.cases["engine/oracle/llama/float32"]["outcome"] == "passed"
    assert run.cases["attention/invariance/full/float32"]["outcome"] == "unsupported"
