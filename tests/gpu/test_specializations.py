"""No kernel is compiled again as lengths change. Nothing here compiles, either."""

import json
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

# A target replaces Triton's driver for the whole process, so this gets one of its own.
SCRIPT = """
import json
import manyrail_kernels_cuda, manyrail_kernels_xpu
from lanes.compiling.cases import CASES
from lanes.compiling.jobs import choose_jobs
from lanes.compiling.ops import STEPS, Step
from lanes.compiling.launches import entry_kernels, record, specializations
from lanes.compiling.targets import TARGETS

# The JIT specializes on a 1, a multiple of 16, and any other integer.
SIZES = [(1, 1), (3, 1), (16, 16), (17, 3), (250, 250), (2048, 1), (8191, 33)]
WIDTHS = [(1, 0), (33, 1), (48, 16), (8192, 7)]
VARIED = [Step(*size, *width) for size in SIZES for width in WIDTHS]

def keys(target, steps):
    # Intel's backend is not in this Triton. It has the rules of NVIDIA's.
    rules = TARGETS["sm_90"] if target.backend == "xpu" else target
    return specializations([x for case in CASES for x in record(target, case, steps)], rules)

found = {}
for name in ("sm_90", "gfx942", "pvc"):
    target = TARGETS[name]
    compiled = keys(target, STEPS)
    found[name] = {
        "compiled": sorted(compiled),
        "varied": sorted(keys(target, VARIED)),
        "launched": sorted({launch.kernel.__name__ for launch in compiled.values()}),
        "entries": sorted(entry_kernels(target)),
    }
for name in ("sm_100", "sm_120"):
    jobs = choose_jobs(TARGETS[name], CASES, exhaustive=False)
    found[name] = sorted({job.launch().kernel.__name__ for job in jobs})
found["tables"] = sorted([*manyrail_kernels_cuda.TABLES, *manyrail_kernels_xpu.TABLES])
found["targets' tables"] = sorted({target.table for target in TARGETS.values()})
print(json.dumps(found))
"""
each_vendor = pytest.mark.parametrize("target", ["sm_90", "gfx942", "pvc"])


@pytest.fixture(scope="module")
def specializations():
    if find_spec("triton") is None:
        pytest.skip("Triton is not installed")
    done = subprocess.run(
        [sys.executable, "-c", SCRIPT],
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@each_vendor
def test_lengths_batches_and_table_widths_need_no_new_specialization(specializations, target):
    assert specializations[target]["varied"] == specializations[target]["compiled"]


@each_vendor
def test_the_compile_lane_reaches_every_kernel(specializations, target):
    assert "write_cache" in specializations[target]["entries"]
    assert specializations[target]["launched"] == specializations[target]["entries"]


@pytest.mark.parametrize("target", ["sm_100", "sm_120"])
def test_a_target_with_fewer_cases_still_gets_every_kernel(specializations, target):
    assert specializations[target] == specializations["sm_90"]["entries"]


def test_every_launch_table_has_a_target(specializations):
    assert specializations["tables"] == specializations["targets' tables"]
