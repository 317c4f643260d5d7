"""The hardware lane: conformance, checks, benchmarks and tuning on a GPU, from a checkout.

It installs nothing and needs no network. It needs only some of Manyrail's dependencies, and first
names any that are missing. Each part is a process with a time limit, so that a crash or a hang
costs only that part. Exits with 1 if a part, a case or a check fails.
"""

import argparse
import importlib
import os
import shlex
import signal
import sys
import tempfile
import time
import tomllib
import zipfile
from importlib.util import find_spec
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
# Without this script's folder: transformers would take its `kernels` for the package of that name.
sys.path[:] = [str(ROOT), *(each for each in sys.path if each != str(ROOT / "lanes"))]

from benchmarks.gpu.schedule import PART_NAMES, select_parts  # noqa: E402

# Every package that the parts import, and its name for pip.
REQUIRED_PACKAGES = {
    "huggingface_hub": "huggingface_hub",
    "jinja2": "jinja2",
    "msgspec": "msgspec",
    "numpy": "numpy",
    "PIL": "pillow",
    "pluggy": "pluggy",
    "psutil": "psutil",
    "regex": "regex",
    "rich": "rich",
    "safetensors": "safetensors",
    "tokenizers": "tokenizers",
    "torch": "torch",
    "tqdm": "tqdm",
    "transformers": "transformers",
    "triton": "triton",
    "yaml": "pyyaml",
}


def check_required_packages() -> None:
    """Exits with the pip command that installs every missing package, if any is missing."""
    missing = [name for module, name in REQUIRED_PACKAGES.items() if find_spec(module) is None]
    if not missing:
        return
    command = shlex.join([sys.executable, "-m", "pip", "install", *missing])
    message = f"Error: the lane needs {', '.join(missing)}. Run:\n  {command}"
    message += "\nWithout a network, download their wheels elsewhere, and pass --wheels FOLDER."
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


def add_to_path(*folders: Path) -> None:
    """Puts folders first on the import path, for this process and for those that it starts."""
    sys.path[:0] = map(str, folders)
    inherited = filter(None, [os.environ.get("PYTHONPATH")])
    os.environ["PYTHONPATH"] = os.pathsep.join([*map(str, folders), *inherited])


def unpack_wheels(folder: Path, site: Path) -> None:
    wheels = sorted(folder.glob("*.whl"))
    if not wheels:
        sys.exit(f"Error: there is no wheel in {folder}")
    for wheel in wheels:
        try:
            with zipfile.ZipFile(wheel) as archive:
                archive.extractall(site)
        except zipfile.BadZipFile:
            sys.exit(f"Error: {wheel} is not a wheel")
    add_to_path(site)


def use_checkout(scratch: Path, emulated: bool) -> None:
    """Makes this checkout importable, ahead of any installed Manyrail."""
    pyproject = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))
    folders = pyproject["tool"]["setuptools"]["packages"]["find"]["where"]
    add_to_path(scratch, *(ROOT / folder for folder in folders), ROOT)
    entry_points = pyproject["project"]["entry-points"]
    if emulated:
        entry_points["manyrail"]["emulators"] = "benchmarks.gpu.emulators"
    write_dist_info(scratch, pyproject["project"]["name"], entry_points)
    importlib.invalidate_caches()
    os.environ.update(HF_HUB_OFFLINE="1", PYTHONSAFEPATH="1")


def run(args: argparse.Namespace, scratch: Path) -> bool:
    """Runs the lane, prints its summary, and returns whether anything failed."""
    deadline = time.monotonic() + args.seconds
    if args.wheels:
        unpack_wheels(args.wheels, scratch / "site")
    check_required_packages()
    use_checkout(scratch, args.emulate)

    args.reports.mkdir(parents=True, exist_ok=True)
    name = f"{args.platform}-rehearsal" if args.emulate else args.platform
    stem = args.reports.resolve() / name
    part_names = args.part or PART_NAMES
    if "conformance" in part_names:  # an earlier run's results must not pass for this one's
        for suffix in ("json", "html"):
            Path(f"{stem}.{suffix}").unlink(missing_ok=True)

    from benchmarks.gpu.lane import run_lane

    report = run_lane(
        select_parts(part_names),
        platform=args.platform,
        emulated=args.emulate,
        cases=args.case,
        report_stem=stem,
        scratch=scratch,
        deadline=deadline,
    )
    print(f"{report.render()}\nThe reports are in {args.reports}.")
    return report.failed


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--platform", choices=("cuda", "rocm", "xpu"), default="cuda")
    add("--emulate", action="store_true", help="run a tiny model without a GPU; report no speeds")
    add("--reports", type=Path, default=Path("reports"), metavar="FOLDER")
    add("--seconds", type=int, default=560, help="for the whole lane (default: %(default)s)")
    add("--part", action="append", choices=PART_NAMES, help="run only this part")
    add("--case", action="append", default=[], metavar="ID", help="only these conformance cases")
    add(
        "--wheels", type=Path, metavar="FOLDER", help="take packages from the wheels in this folder"
    )
    args = parser.parse_args()
    if args.seconds < 1:
        parser.error(f"--seconds must be at least 1, not {args.seconds}")
    return args


def main() -> None:
    args = parse_arguments()
    # A signal to this process does not reach the parts. Exiting by an exception kills them.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("terminated"))
    try:
        with tempfile.TemporaryDirectory() as scratch:
            failed = run(args, Path(scratch))
    except OSError as error:
        sys.exit(f"Error: {error}")
    sys.exit(1 if failed else 0)


if __name__ == "__main__":
    main()
