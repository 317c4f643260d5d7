"""Runs the parts one after another, each in a process of its own, within the lane's time.

The processes are forked, so torch is imported once. This one must therefore never open a device,
nor start OpenMP's threads.
"""

import contextlib
import gc
import multiprocessing
import os
import signal
import sys
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from benchmarks.gpu import attention, conformance, generation, invariance, sweep
from benchmarks.gpu.job import Job
from benchmarks.gpu.report import LaneReport
from benchmarks.gpu.schedule import Part, time_limit
from manyrail.sdk.errors import ManyrailError

_POLL_SECONDS = 0.05
_SECONDS_TO_DIE = 5

_RUNNERS: dict[str, Callable[[Job], None]] = {
    "conformance": conformance.run_quick_cases,
    "attention": attention.run,
    "engine": generation.run_engine,
    "invariance": invariance.run,
    "vendor_matmul": generation.run_vendor_matmul,
    "transformers": generation.run_transformers,
    "sweep": sweep.run,
    "other_cases": conformance.run_other_cases,
}


def run_lane(
    parts: Sequence[Part],
    *,
    platform: str,
    emulated: bool,
    cases: list[str],
    report_stem: Path,
    scratch: Path,
    deadline: float,
) -> LaneReport:
    report = LaneReport(report_stem, platform, emulated)
    total_seconds = deadline - time.monotonic()
    gc.freeze()  # so that no child's collection walks all of torch
    for part in parts:
        start = time.monotonic()
        seconds = time_limit(part, parts, total_seconds, seconds_left=deadline - start)
        print(f"== {part.name}, for at most {seconds:.0f} s", flush=True)
        job = Job(
            platform=platform,
            emulated=emulated,
            cases=cases,
            report_stem=report_stem,
            engine_kernel_cache=scratch / "kernels",
            results_file=scratch / f"{part.name}.jsonl",
            deadline=start + seconds,
        )
        failure = run_with_timeout(partial(_run_part, part, job), seconds)
        report.add(part.name, job.read_results(), failure, time.monotonic() - start)
    return report


def _run_part(part: Part, job: Job) -> None:
    try:
        _RUNNERS[part.name](job)
    except Exception as error:
        job.record("part", {"failure": f"{type(error).__name__}: {error}"})
        if isinstance(error, ManyrailError):
            sys.exit(f"Error: {error}")
        raise


def run_with_timeout(work: Callable[[], None], seconds: float) -> str | None:
    """Runs `work` in a new process, and returns what went wrong, if anything. No child survives."""

    def lead_a_group() -> None:
        os.setsid()
        work()

    process = multiprocessing.get_context("fork").Process(target=lead_a_group)
    deadline = time.monotonic() + seconds
    process.start()
    assert process.pid is not None
    try:
        # `join` would also wait for a crashed part's workers, which share its pipe.
        while process.is_alive():
            if time.monotonic() > deadline:
                return f"stopped after {seconds:.0f} s"
            time.sleep(_POLL_SECONDS)
    finally:
        process.kill()
        with contextlib.suppress(ProcessLookupError):
            # Until all are gone, since the next part counts on the device's memory.
            for _ in range(int(_SECONDS_TO_DIE / _POLL_SECONDS)):
                os.killpg(process.pid, signal.SIGKILL)
                time.sleep(_POLL_SECONDS)
                process.join(0)
    return f"exited with {process.exitcode}" if process.exitcode else None
