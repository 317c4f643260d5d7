"""Inputs on which the CPU kernels' order of summation matters, and that the default seed lacks."""

from contextlib import closing

import pytest

from manyrail_conformance.cases import all_cases
from manyrail_conformance.harness.case import match_cases
from manyrail_conformance.harness.platform import PlatformUnderTest
from manyrail_conformance.runner.evaluate import evaluate

SHARP_SCORES = "attention/multi_query/sparse_pooled/scale/sharp/float32-bfloat16"


@pytest.mark.parametrize("seed", [18, 153, 165])
def test_large_scores_that_nearly_tie(seed):
    """These are just out of tolerance if a score is one running sum."""
    under_test = PlatformUnderTest("cpu", {"cpu.threads": "1"})
    with closing(under_test.platform):
        (case,) = match_cases(all_cases(under_test.capabilities), SHARP_SCORES)
        result = evaluate(under_test, case, seed)
    assert result.outcome == "passed", result.detail
