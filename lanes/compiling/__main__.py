"""Compiles every kernel for the given targets, and fails if one would not suit its device."""

import argparse
import json
import multiprocessing
import os
import re
import sys
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict
from pathlib import Path

import triton

from lanes.compiling.binaries import measure
from lanes.compiling.cases import CASES, Case
from lanes.compiling.checks import Build, find_problems
from lanes.compiling.jobs import Job, choose_jobs
from lanes.compiling.launches import Launch, entry_kernels
from lanes.compiling.targets import TARGETS, Target

_ROW = "{:8} {:22} {:9} {:42} {:16} {:>9} {:>7} {:>6} {:>9}  {}"
_SUBJECT_HEADINGS = ("target", "kernel", "dtype", "case", "tile")
_USAGE_HEADINGS = ("registers", "shared", "spills", "in flight", "matrix")


def build_launch(target: Target, case: Case, launch: Launch) -> Build:
    compiled = launch.compile()
    return Build(
        target=target.name,
        kernel=launch.kernel.__name__,
        dtype=str(case.dtype).removeprefix("torch."),
        case=case.name,
        head_size=case.head_size,
        grid_axes=len(launch.grid),
        tile=launch.tile,
        shared_bytes=compiled.metadata.shared,
        shared_limit=target.shared_limit,
        **measure(compiled, target)._asdict(),
    )


def run_job(job: Job) -> tuple[Build | None, list[str]]:
    """The build, and what is wrong with it."""
    target, case, _specialization = job
    launch = job.launch()
    subject = f"{target.name}: {launch.kernel.__name__} ({case.dtype}, {case.name})"
    try:
        build = build_launch(target, case, launch)
    except (triton.TritonError, RuntimeError) as error:
        return None, [f"{subject} does not compile: {error}\n{error.__cause__ or ''}"]
    problems = find_problems(build, emits_matrix=target.emits_matrix)
    return build, [f"{subject} {problem}" for problem in problems]


def show(build: Build) -> None:
    subject = (build.target, build.label, build.dtype, build.case, build.tile)
    in_flight = "" if build.bytes_in_flight is None else build.bytes_in_flight
    usage = (build.registers, build.shared_bytes, build.spill_bytes, in_flight)
    family = (build.matrix_instruction or "").split(".")[0]
    print(_ROW.format(*subject, *usage, family).rstrip(), flush=True)


def build_all(
    targets: list[Target], cases: list[Case], exhaustive: bool
) -> tuple[list[Build], list[str]]:
    builds = []
    failures = []
    jobs = [job for target in targets for job in choose_jobs(target, cases, exhaustive)]
    print(_ROW.format(*_SUBJECT_HEADINGS, *_USAGE_HEADINGS), flush=True)
    with ProcessPoolExecutor(
        len(os.sched_getaffinity(0)), multiprocessing.get_context("fork")
    ) as pool:
        for build, problems in pool.map(run_job, jobs):
            failures += problems
            if build is not None:
                builds.append(build)
                show(build)
    if len(cases) == len(CASES):
        for target in targets:
            built_kernels = {build.kernel for build in builds if build.target == target.name}
            for kernel in sorted(entry_kernels(target) - built_kernels):
                failures.append(f"{target.name}: {kernel} was never built")
    return builds, failures


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m lanes.compiling", description=__doc__)
    parser.add_argument("targets", nargs="+", choices=TARGETS)
    parser.add_argument("--json", type=Path, required=True, help="where to write the report")
    parser.add_argument("--case", type=re.compile, default="", help="only those that match this")
    parser.add_argument("--exhaustive", action="store_true", help="every case on every target")
    args = parser.parse_args()
    cases = [case for case in CASES if args.case.search(case.name)]
    if not cases:
        parser.error(f"no case's name matches {args.case.pattern!r}")
    if not entry_kernels(TARGETS[args.targets[0]]):
        parser.error("the interpreter compiles nothing: unset TRITON_INTERPRET")
    args.json.parent.mkdir(parents=True, exist_ok=True)
    args.json.unlink(missing_ok=True)

    targets = [TARGETS[name] for name in args.targets]
    builds, failures = build_all(targets, cases, args.exhaustive)
    report = {
        "format": 1,
        "level": "compiled",
        "triton": triton.__version__,
        "failures": failures,
        "builds": [asdict(build) for build in builds],
    }
    args.json.write_text(json.dumps(report, indent=1) + "\n")
    print(f"{len(builds)} kernels compiled, and none run; {len(failures)} failures", flush=True)
    if failures:
        sys.exit("\n".join(failures))


if __name__ == "__main__":
    main()
