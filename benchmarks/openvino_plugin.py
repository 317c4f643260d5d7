"""Compares Manyrail on `plugins/openvino` with OpenVINO GenAI over HTTP, in interleaved rounds.

Both run the same OpenVINO runtime, so the ratio shows what the engine and its seam cost. The plugin
must be installed.
"""

import argparse
import tempfile
from pathlib import Path
from statistics import median

from benchmarks.rounds import describe_ratio
from benchmarks.versus.comparison import compare_servers
from benchmarks.versus.engines import MANYRAIL, OPENVINO, ServerConfig, ServerConfigBuilder
from benchmarks.versus.precisions import PRECISIONS, WORKLOADS
from benchmarks.versus.roofline import ModelShape
from manyrail.checkpoints.source import ModelSource
from manyrail.discovery import discover
from manyrail.models.registry import read_model_config
from manyrail.sdk import host_threads

_WORKLOADS = {workload.name: workload for workload in WORKLOADS}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.openvino_plugin", description=__doc__)
    add = parser.add_argument
    add("model", help="a name on the hub, or a folder")
    add("folder", type=Path, help="where `make bench-peers` built the other engines")
    add("--only", nargs="+", choices=_WORKLOADS, default=["single", "prefill", "crowd"])
    add("--precision", choices=["16-bit", "int8"], default="16-bit")
    add("--peer-cache", choices=["bf16", "f16"], default="bf16", help="the plugin's is bf16")
    add("--turns", type=int, default=3, help="rounds")
    add("--shrink", type=int, default=1, help="divide every size by this, for a dry run")
    return parser.parse_args()


def main() -> None:
    args = parse_arguments()
    precision = PRECISIONS[args.precision]
    shape = ModelShape.from_config(read_model_config(ModelSource.open(args.model), discover()))

    rows = ["| Workload | Tokens/s | GenAI's | Ratio |", "|---|---|---|---|"]
    with tempfile.TemporaryDirectory() as scratch:
        builder = ServerConfigBuilder(args.model, shape, args.folder, Path(scratch), host_threads())
        ours = ServerConfig("", [*builder.manyrail(precision).command, "--platform", "openvino"])
        for name in args.only:
            workload = _WORKLOADS[name].shrunk(args.shrink)
            peers = {each.label: each for each in builder.candidates(OPENVINO, precision, workload)}
            configs = {MANYRAIL: ours, OPENVINO: peers[f"{args.peer_cache} cache"]}
            speeds = compare_servers(configs, workload, args.turns)
            medians = " | ".join(f"{median(speeds[engine]):.1f}" for engine in configs)
            ratio = describe_ratio(speeds[MANYRAIL], speeds[OPENVINO])
            rows.append(f"| `{name}` | {medians} | {ratio} |")
    print("\n".join(rows))


if __name__ == "__main__":
    main()
