"""Prints the host's time for one decode step, alone or beside another commit's."""

import argparse
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from statistics import median

from benchmarks.host_time.scenarios import SCENARIOS
from benchmarks.rounds import describe_ratio, run_interleaved

_REPOSITORY = Path(__file__).parents[2]
_SOURCE_ROOTS = ("core", "platforms", "kernels_cpu", "kernels_triton", "kernels_cuda")
_OURS = "This tree"

Engine = subprocess.Popen[str]


@contextmanager
def start_engine(revision: str | None) -> Iterator[Engine]:
    """Starts a process with the packages of that commit, or else of this tree."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        _install_null_platform(folder)
        tree = _REPOSITORY
        if revision:
            tree = folder
            _extract(revision, tree)
        paths = [folder, *(tree / root for root in _SOURCE_ROOTS), _REPOSITORY]
        with subprocess.Popen(
            [sys.executable, "-m", "benchmarks.host_time.engine_main"],
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, paths))},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        ) as engine:
            yield engine


def ask(engine: Engine, command: str, scenario: str) -> float:
    assert engine.stdin and engine.stdout
    print(command, scenario, file=engine.stdin, flush=True)
    answer = engine.stdout.readline()
    if not answer:
        sys.exit(f"the engine failed in the scenario {scenario!r}")
    return float(answer)


def _install_null_platform(folder: Path) -> None:
    metadata = folder / "null_platform-0.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Name: null-platform\nVersion: 0\n")
    (metadata / "entry_points.txt").write_text(
        "[manyrail]\nnull = benchmarks.host_time.null_platform\n"
    )


def _extract(revision: str, folder: Path) -> None:
    archive = subprocess.run(
        ["git", "-C", _REPOSITORY, "archive", revision, *_SOURCE_ROOTS], capture_output=True
    )
    if archive.returncode:
        sys.exit(f"--beside {revision}: {archive.stderr.decode().strip()}")
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.host_time", description=__doc__)
    parser.add_argument("--beside", metavar="REV", help="a commit to time in the same run")
    parser.add_argument("--scenarios", nargs="+", choices=SCENARIOS, default=list(SCENARIOS))
    parser.add_argument("--rounds", type=int, choices=range(1, 16), default=7, metavar="1..15")
    return parser.parse_args()


def main() -> None:
    args = _parse_arguments()
    table = [["Decode step", "Launches", f"{_OURS}, ms"]]
    with ExitStack() as stack:
        engines = {_OURS: stack.enter_context(start_engine(None))}
        if args.beside:
            engines[args.beside] = stack.enter_context(start_engine(args.beside))
            table[0] += [f"{args.beside}, ms", "Ratio"]
        for name in args.scenarios:
            measurements = {key: partial(ask, engines[key], "time", name) for key in engines}
            times = run_interleaved(measurements, args.rounds)
            num_launches = ask(engines[_OURS], "count", name)
            row = [SCENARIOS[name].title, f"{num_launches:.0f}"]
            row += [f"{median(each):.3g}" for each in times.values()]
            if args.beside:
                row.append(describe_ratio(times[args.beside], times[_OURS]))
            table.append(row)

    table.insert(1, ["---"] + ["---:"] * (len(table[0]) - 1))
    for row in table:
        print("|", " | ".join(row), "|")


if __name__ == "__main__":
    main()
