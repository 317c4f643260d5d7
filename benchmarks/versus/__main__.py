"""Measures Manyrail beside llama.cpp and OpenVINO GenAI, over HTTP, taking turns.

Each row replaces its like in the results file as it finishes. The tables show all that is there.
"""

import argparse
import platform
import re
import tempfile
from pathlib import Path

from benchmarks.versus import chart, tables
from benchmarks.versus.entrants import Lineup
from benchmarks.versus.limits import Shape
from benchmarks.versus.plan import PEERS, PRECISIONS
from benchmarks.versus.results import Conditions, Results, open_results
from benchmarks.versus.run import PARTS, Run
from manyrail.checkpoints.families import describe_model
from manyrail.checkpoints.source import ModelSource
from manyrail.sdk import host_threads


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.versus", description=__doc__)
    add = parser.add_argument
    add("model", help="a name on the hub, or a folder")
    add("folder", type=Path, help="where `make bench-peers` built the peers")
    add("--only", nargs="*", choices=PARTS, default=PARTS, help="with none, it only reports")
    add("--precisions", nargs="+", choices=PRECISIONS, default=list(PRECISIONS))
    add("--peers", nargs="*", choices=PEERS, default=PEERS, help="with none, we run alone")
    add("--turns", type=_positive, default=3, help="doubled where there is only one request")
    add("--resume", action="store_true", help="skip what the results file already has")
    add("--retune", action="store_true", help="let the peers try more of their settings")
    add("--shrink", type=_positive, default=1, help="divide every size by this, to rehearse")
    add("--results", type=Path, help="default: reports/bench-MODEL.json")
    add("--page", type=Path, help="Markdown to write the tables into, with a chart beside it")
    return parser.parse_args()


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not a positive integer")
    return int(text)


def _processor() -> str:
    named = re.search(r"^model name\s*: (.+)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return named[1] if named else platform.machine()


def publish(results: Results, page: Path) -> None:
    picture = page.with_suffix(".svg")
    text = f"![Each engine's share of the limit]({picture.name})\n\n{tables.render(results)}"
    page.write_text(tables.splice(page.read_text(), text))
    chart.draw(results, picture)


def main() -> None:
    args = parse_arguments()
    shape, threads = Shape.of(describe_model(ModelSource.open(args.model))), host_threads()
    path = args.results or Path(f"reports/bench-{Path(args.model).name}.json")
    results = open_results(path, Conditions(args.model, shape, _processor(), threads, args.shrink))
    with tempfile.TemporaryDirectory() as scratch:
        lineup = Lineup(args.model, shape, args.folder, Path(scratch), threads, args.retune)
        run = Run(lineup, results, args.only, args.precisions, args.peers, args.turns, args.resume)
        run.measure(lambda: results.save(path))
    print(tables.render(results))
    if args.page and results.rows:
        publish(results, args.page)


if __name__ == "__main__":
    main()
