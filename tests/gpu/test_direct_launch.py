"""A launch that skips Triton's JIT gives the driver the same binary, grid, stream and arguments."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def results():
    done = subprocess.run(
        [sys.executable, "-m", "tests.gpu.direct_launches"],
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.mark.parametrize("target", ["sm_90", "gfx942", "pvc"])
def test_every_kernel_is_launched_directly_as_the_jit_would(results, target):
    result = results["ops"][target]
    assert result["different"] == []
    assert sorted(result["direct"]) == result["entries"]


# Pointers differ by dtype, alignment and None, and on AMD by the size of their storage.
@pytest.mark.parametrize(("target", "num_pointer_kinds"), [("sm_90", 4), ("gfx942", 5)])
def test_no_binary_is_reused_for_another_kind_of_argument(results, target, num_pointer_kinds):
    result = results["arguments"][target]
    assert result["different"] == []
    assert result["direct"]["probe"] >= result["num_kinds"]  # each was launched twice
    # Two devices, eight kinds of stride, and counts of 32 and 64 bits.
    assert result["num_binaries"] == 2 * num_pointer_kinds * 8 * 2


def test_launches_go_through_the_jit_while_a_profiler_listens(results):
    assert results["profiler"] == [0, 1]


def test_a_constant_among_the_arguments_is_refused(results):
    assert results["constant"] == "probe has 3 arguments before its constants, but got 4"
