"""The hardware lane: conformance and the benchmarks, on a GPU, straight from a checkout.

It installs nothing and needs no network. It needs torch, Triton, transformers, safetensors, pluggy,
pyyaml, typer, rich and pytest. Each part is a process with a time limit, so that a crash or a hang
costs only that part. Exits with 1 if a part fails; a missed target is reported, and is no failure.
"""

import argparse
import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))

from benchmarks.gpu.job import Job  # noqa: E402
from benchmarks.gpu.report import LaneReport  # noqa: E402

# In the order in which they run, with their shares of the time. What one leaves, the rest divide.
PARTS = {"conformance": 18, "attention": 5, "engine": 12, "transformers": 8, "vendor_matmul": 9}


def write_metadata(folder: Path, project: dict[str, object], points: dict[str, str]) -> None:
    """What an install would leave behind for plugins to be discovered by."""
    from manyrail import __version__

    info = folder / f"{project['name']}-{__version__}.dist-info"
    info.mkdir()
    fields = {"Metadata-Version": "2.1", "Name": project["name"], "Version": __version__}
    (info / "METADATA").write_text("".join(f"{key}: {value}\n" for key, value in fields.items()))
    lines = ["[manyrail]", *(f"{name} = {module}" for name, module in points.items())]
    (info / "entry_points.txt").write_text("\n".join(lines) + "\n")


def checkout_environment(scratch: Path, emulated: bool) -> dict[str, str]:
    """Makes this checkout importable in a child, ahead of any Manyrail that is installed."""
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))
    roots = [str(ROOT / r) for r in settings["tool"]["setuptools"]["packages"]["find"]["where"]]
    sys.path[:0] = roots
    points = settings["project"]["entry-points"]["manyrail"]
    rehearsal = {"rehearsal": "benchmarks.gpu.rehearsal"} if emulated else {}
    write_metadata(scratch, settings["project"], points | rehearsal)
    path = [str(scratch), *roots, str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])]
    isolation = {"HF_HUB_OFFLINE": "1", "PYTHONSAFEPATH": "1"}
    return {**os.environ, **isolation, "PYTHONPATH": os.pathsep.join(path)}


def run_limited(command: list[str], environment: dict[str, str], seconds: float) -> str | None:
    """Returns what went wrong, if anything. No child of the command outlives it."""
    with subprocess.Popen(command, env=environment, start_new_session=True) as process:
        try:
            status = process.wait(seconds)
        except subprocess.TimeoutExpired:
            return f"stopped after {seconds:.0f} s"
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
    return f"exited with {status}" if status else None


def run_lane(asked: argparse.Namespace, scratch: Path) -> LaneReport:
    end = time.monotonic() + asked.seconds
    environment = checkout_environment(scratch, asked.emulate)
    name = f"{asked.platform}-rehearsal" if asked.emulate else asked.platform
    stem = str(asked.reports.resolve() / name)
    report = LaneReport(Path(f"{stem}-lane.json"), asked.platform, asked.emulate)
    waiting = {part: share for part, share in PARTS.items() if part in (asked.part or PARTS)}
    if "conformance" in waiting:  # an earlier run's reports must not pass for this one's
        for suffix in ("json", "html"):
            Path(f"{stem}.{suffix}").unlink(missing_ok=True)
    for part in list(waiting):
        start, shares = time.monotonic(), sum(waiting.values())
        seconds = max(0, end - start) * waiting.pop(part) / shares
        print(f"== {part}, for at most {seconds:.0f} s", flush=True)
        findings = str(scratch / f"{part}.jsonl")
        job = Job(asked.platform, asked.emulate, asked.case, stem, findings, time.time() + seconds)
        command = [sys.executable, "-u", "-m", "benchmarks.gpu", part, job.to_json()]
        failure = run_limited(command, environment, seconds)
        report.add(part, job.read_findings(), failure, time.monotonic() - start)
    return report


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--platform", choices=("cuda", "rocm", "xpu"), default="cuda")
    add("--emulate", action="store_true", help="rehearse on a tiny shape, and report no speeds")
    add("--reports", type=Path, default=Path("reports"), metavar="FOLDER")
    add("--seconds", type=int, default=520, help="for the whole lane (default: %(default)s)")
    add("--part", action="append", choices=PARTS, help="run only this part")
    add("--case", action="append", default=[], metavar="ID", help="only these conformance cases")
    asked = parser.parse_args()
    if asked.seconds < 1:
        parser.error(f"--seconds must be at least 1, not {asked.seconds}")
    return asked


def main() -> None:
    asked = parse_arguments()
    # Parts are in sessions of their own, so they must be ended from here.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("terminated"))
    try:
        with tempfile.TemporaryDirectory() as scratch:
            report = run_lane(asked, Path(scratch))
    except OSError as error:
        sys.exit(f"Error: {error}")
    print(report.render())
    sys.exit(1 if report.failed else 0)


if __name__ == "__main__":
    main()
