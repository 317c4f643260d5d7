"""The hardware lane: conformance and the benchmarks, on a GPU, straight from a checkout.

It installs nothing and needs no network. It needs only some of Manyrail's dependencies, and first
names any that are missing. Each part is a process with a time limit, so that a crash or a hang
costs only that part. Exits with 1 if a part fails; a missed target is reported, and is no failure.
"""

import argparse
import contextlib
import os
import shlex
import signal
import subprocess
import sys
import tempfile
import time
import tomllib
from importlib.util import find_spec
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))

from benchmarks.gpu.job import Job  # noqa: E402
from benchmarks.gpu.report import LaneReport  # noqa: E402

# The parts in the order in which they run, with their shares of the time. Time that one part does
# not use is divided among the later ones.
PARTS = {"conformance": 18, "attention": 5, "engine": 12, "transformers": 8, "vendor_matmul": 9}

# Every package that the parts import, and its name for pip.
REQUIRED_PACKAGES = {
    "huggingface_hub": "huggingface_hub",
    "jinja2": "jinja2",
    "msgspec": "msgspec",
    "numpy": "numpy",
    "PIL": "pillow",
    "pluggy": "pluggy",
    "psutil": "psutil",
    "rich": "rich",
    "safetensors": "safetensors",
    "tokenizers": "tokenizers",
    "torch": "torch",
    "tqdm": "tqdm",
    "transformers": "transformers",
    "triton": "triton",
    "typer": "typer",
    "yaml": "pyyaml",
}


def check_required_packages() -> None:
    """Exits with the pip command that installs every missing package, if any is missing."""
    missing = [name for module, name in REQUIRED_PACKAGES.items() if find_spec(module) is None]
    if not missing:
        return
    command = shlex.join([sys.executable, "-m", "pip", "install", *missing])
    message = f"Error: the lane needs {', '.join(missing)}. Run:\n  {command}"
    if "torch" in missing or "triton" in missing:
        message += (
            "\nFor rocm and xpu, take torch from the vendor instead: it brings its own Triton."
        )
    sys.exit(message)


def write_dist_info(folder: Path, name: str, entry_points: dict[str, dict[str, str]]) -> None:
    """Writes the metadata that an install would, by which plugins and commands are found."""
    from manyrail import __version__

    dist_info = folder / f"{name}-{__version__}.dist-info"
    dist_info.mkdir()
    metadata = f"Metadata-Version: 2.1\nName: {name}\nVersion: {__version__}\n"
    (dist_info / "METADATA").write_text(metadata)
    lines = []
    for group, entries in entry_points.items():
        lines.append(f"[{group}]")
        lines += [f"{key} = {value}" for key, value in entries.items()]
    (dist_info / "entry_points.txt").write_text("\n".join(lines) + "\n")


def checkout_environment(scratch: Path, emulated: bool) -> dict[str, str]:
    """The environment in which a child imports this checkout, ahead of any installed Manyrail."""
    pyproject = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))
    folders = pyproject["tool"]["setuptools"]["packages"]["find"]["where"]
    source_roots = [str(ROOT / folder) for folder in folders]
    sys.path[:0] = source_roots

    entry_points = pyproject["project"]["entry-points"]
    if emulated:
        entry_points["manyrail"]["emulators"] = "benchmarks.gpu.emulators"
    write_dist_info(scratch, pyproject["project"]["name"], entry_points)

    python_path = [str(scratch), *source_roots, str(ROOT)]
    if os.environ.get("PYTHONPATH"):
        python_path.append(os.environ["PYTHONPATH"])
    return {
        **os.environ,
        "HF_HUB_OFFLINE": "1",
        "PYTHONSAFEPATH": "1",
        "PYTHONPATH": os.pathsep.join(python_path),
    }


def run_with_timeout(command: list[str], environment: dict[str, str], seconds: float) -> str | None:
    """Runs a command, and returns what went wrong, if anything. No child of it survives."""
    with subprocess.Popen(command, env=environment, start_new_session=True) as process:
        try:
            status = process.wait(seconds)
        except subprocess.TimeoutExpired:
            return f"stopped after {seconds:.0f} s"
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
    return f"exited with {status}" if status else None


def run_lane(args: argparse.Namespace, scratch: Path) -> LaneReport:
    deadline = time.monotonic() + args.seconds
    environment = checkout_environment(scratch, args.emulate)
    name = f"{args.platform}-rehearsal" if args.emulate else args.platform
    stem = str(args.reports.resolve() / name)
    report = LaneReport(Path(f"{stem}-lane.json"), args.platform, args.emulate)

    pending = {part: share for part, share in PARTS.items() if part in (args.part or PARTS)}
    if "conformance" in pending:  # an earlier run's reports must not pass for this one's
        for suffix in ("json", "html"):
            Path(f"{stem}.{suffix}").unlink(missing_ok=True)
    for part in list(pending):
        start = time.monotonic()
        total_shares = sum(pending.values())
        seconds = max(0, deadline - start) * pending.pop(part) / total_shares
        print(f"== {part}, for at most {seconds:.0f} s", flush=True)
        job = Job(
            platform=args.platform,
            emulated=args.emulate,
            cases=args.case,
            report_stem=stem,
            results_file=str(scratch / f"{part}.jsonl"),
            deadline=time.time() + seconds,
        )
        command = [sys.executable, "-u", "-m", "benchmarks.gpu", part, job.to_json()]
        failure = run_with_timeout(command, environment, seconds)
        report.add(part, job.read_results(), failure, time.monotonic() - start)
    return report


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--platform", choices=("cuda", "rocm", "xpu"), default="cuda")
    add("--emulate", action="store_true", help="run a tiny model without a GPU; report no speeds")
    add("--reports", type=Path, default=Path("reports"), metavar="FOLDER")
    add("--seconds", type=int, default=520, help="for the whole lane (default: %(default)s)")
    add("--part", action="append", choices=PARTS, help="run only this part")
    add("--case", action="append", default=[], metavar="ID", help="only these conformance cases")
    args = parser.parse_args()
    if args.seconds < 1:
        parser.error(f"--seconds must be at least 1, not {args.seconds}")
    return args


def main() -> None:
    args = parse_arguments()
    check_required_packages()
    # A signal to this process does not reach the parts. Exiting by an exception kills them.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("terminated"))
    try:
        with tempfile.TemporaryDirectory() as scratch:
            report = run_lane(args, Path(scratch))
    except OSError as error:
        sys.exit(f"Error: {error}")
    print(report.render())
    sys.exit(1 if report.failed else 0)


if __name__ == "__main__":
    main()
