"""Compares Manyrail with llama.cpp and OpenVINO GenAI over HTTP, in interleaved rounds.

Each row is saved to the results file as it finishes, replacing any earlier measurement of it.
The printed tables show the whole file.
"""

import argparse
import platform
import re
import tempfile
from pathlib import Path

from benchmarks.versus import tables
from benchmarks.versus.engines import PEERS, ServerConfigBuilder
from benchmarks.versus.peaks import peak_meter
from benchmarks.versus.precisions import PRECISIONS
from benchmarks.versus.results import Conditions, open_results
from benchmarks.versus.roofline import ModelShape
from benchmarks.versus.runner import MEASUREMENTS, BenchmarkRunner
from manyrail.checkpoints.source import ModelSource
from manyrail.discovery import discover
from manyrail.models.registry import read_model_config
from manyrail.sdk import host_threads
from manyrail_kernels_cpu import usable_isas


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.versus", description=__doc__)
    add = parser.add_argument
    add("model", help="a name on the hub, or a folder")
    add("folder", type=Path, help="where `make bench-peers` built the other engines")
    add("--only", nargs="*", choices=MEASUREMENTS, default=MEASUREMENTS, help="none only reports")
    add("--precisions", nargs="+", choices=PRECISIONS, default=list(PRECISIONS))
    add("--peers", nargs="*", choices=PEERS, default=PEERS, help="the engines to compare with")
    add("--turns", type=_positive_int, default=3, help="rounds; doubled for a single request")
    add("--resume", action="store_true", help="skip what the results file already has")
    add("--retune", action="store_true", help="let the other engines try more of their settings")
    add("--profile", action="store_true", help="sample Manyrail's turns with Linux's perf")
    add("--shrink", type=_positive_int, default=1, help="divide every size by this, for a dry run")
    add("--results", type=Path, help="default: reports/bench-MODEL.json")
    add("--page", type=Path, help="a Markdown file to write the tables into")
    return parser.parse_args()


def _positive_int(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not a positive integer")
    return int(text)


def _describe_processor() -> str:
    match = re.search(r"^model name\s*: (.+)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    name = match[1] if match else platform.machine()
    return f"{name}, `{usable_isas()[0]}`"


def main() -> None:
    args = parse_arguments()
    shape = ModelShape.from_config(read_model_config(ModelSource.open(args.model), discover()))
    num_threads = host_threads()
    conditions = Conditions(args.model, shape, _describe_processor(), num_threads, args.shrink)
    results_path = args.results or Path(f"reports/bench-{Path(args.model).name}.json")
    results = open_results(results_path, conditions)

    with (
        tempfile.TemporaryDirectory() as scratch_dir,
        peak_meter(num_threads, shape.weights_read(1) * 2) as measure_peaks,
    ):
        config_builder = ServerConfigBuilder(
            model=args.model,
            shape=shape,
            peers_dir=args.folder,
            scratch_dir=Path(scratch_dir),
            num_threads=num_threads,
            retune=args.retune,
        )
        runner = BenchmarkRunner(
            config_builder=config_builder,
            results=results,
            measurements=args.only,
            precisions=args.precisions,
            peers=args.peers,
            num_rounds=args.turns,
            resume=args.resume,
            measure_peaks=measure_peaks,
            should_profile=args.profile,
        )
        runner.run(save=lambda: results.save(results_path))

    print(tables.render(results))
    if args.page and results.rows:
        args.page.write_text(tables.update_page(args.page.read_text(), results))


if __name__ == "__main__":
    main()
