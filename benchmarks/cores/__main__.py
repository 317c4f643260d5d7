"""Counts a step's barriers and tasks on many threads, and models its time on that many cores.

The real kernels run on each number of threads, however few cores there are, and record the CPU time
of every task. The model then gives each thread a core. Where this machine has enough cores, its own
costs are measured, and the model is checked against the clock.
"""

import argparse
import json
import logging
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from benchmarks.cores.machine import Machine
from benchmarks.cores.report import Scale, print_phases, print_table
from benchmarks.cores.steps import Kernel, Step, StepRunner, Timing, fastest_kernels
from benchmarks.growth import step_seconds
from manyrail import LLM
from manyrail_platforms.cpu.shares import default_threads

STEPS = {
    "decode": Step(num_sequences=1, new_tokens=1, context=1024),
    "batch": Step(num_sequences=32, new_tokens=1, context=1024),
    "prefill": Step(num_sequences=1, new_tokens=512, context=512),
}
REAL_SIZES = {  # layers and vocabulary
    "random-llama-8b": (32, 128_256),
    "random-qwen3-30b-a3b": (48, 151_936),
}


def read_scale(folder: Path) -> Scale:
    config = json.loads((folder / "config.json").read_text())
    num_layers = config["num_hidden_layers"]
    vocab_size = config["vocab_size"]
    real_layers, real_vocab_size = REAL_SIZES.get(folder.name, (num_layers, vocab_size))
    return Scale(num_layers, real_layers, vocab_size, real_vocab_size)


def report_step(
    runner: StepRunner, step: Step, machines: Sequence[Machine], scale: Scale, num_rounds: int
) -> None:
    runner.prepare(step)
    traces: dict[int, list[list[Kernel]]] = defaultdict(list)
    timings: dict[int, list[Timing]] = defaultdict(list)
    counts = [machine.num_cores for machine in machines]
    local_counts = [count for count in counts if count <= default_threads()]
    for _ in range(num_rounds):  # interleaved, as the machine's speed drifts
        for count in local_counts:
            traces[count].append(runner.trace(count))
            timings[count].append(runner.time(count))
    for count in counts[len(local_counts) :]:  # last, so that no timing follows a crowded run
        traces[count] = [runner.trace(count) for _ in range(num_rounds)]
    kernels = {num_cores: fastest_kernels(runs) for num_cores, runs in traces.items()}
    print_phases(machines[-1], kernels[machines[-1].num_cores], scale)

    python_seconds = np.min([timing.python_seconds for timing in timings[1]], axis=0)
    num_regions = len(python_seconds) - 1
    host_seconds = python_seconds.sum() + step_seconds(step.num_sequences, 0)
    real_regions = num_regions
    if num_regions == len(kernels[1]):  # no graph, so every further layer runs Python too
        layer_seconds = python_seconds[scale.last_layer(kernels[1])]
        further_layers = scale.real_layers - scale.num_layers
        host_seconds += further_layers * layer_seconds.sum()
        real_regions += further_layers * len(layer_seconds)

    rows = []
    for machine in machines:
        own = kernels[machine.num_cores]
        cost = scale.cost(machine, own)
        sync_seconds = cost.barriers + real_regions * machine.region_seconds
        parts = [cost.busy, cost.idle, sync_seconds, host_seconds]
        row = [
            str(machine.num_cores),
            f"{sum(parts) * 1e3:.1f}",
            f"{step.num_sequences * step.new_tokens / sum(parts):.1f}",
            *(f"{part / sum(parts):.1%}" for part in parts),
            f"{_work_seconds(own) / _work_seconds(kernels[1]):.2f}x",
            "",
        ]
        if timings[machine.num_cores]:
            modelled = sum(sum(machine.cost(kernel)) for kernel in own)
            modelled += num_regions * machine.region_seconds
            measured = min(timing.kernel_seconds for timing in timings[machine.num_cores])
            row[-1] = f"{modelled / measured:.2f}"
        rows.append(row)
    print(f"The host's serial time is {host_seconds * 1e3:.2f} ms a step.\n")
    header = ["Cores", "Step ms", "Tokens/s", "Busy", "Idle", "Barriers", "Host", "CPU time"]
    print_table([*header, "Model / clock"], rows)


def _work_seconds(kernels: Sequence[Kernel]) -> float:
    return sum(phase.work_seconds for kernel in kernels for phase in kernel.phases)


def make_machines(args: argparse.Namespace, library: object) -> list[Machine]:
    machines = []
    for num_cores in sorted({1, *args.cores}):
        if num_cores > default_threads():
            machines.append(Machine.assume(num_cores, args.bandwidth * 1e9, args.round_us * 1e-6))
            continue
        machine = Machine.measure(num_cores, library)
        machines.append(machine)
        print(
            f"Measured on {num_cores} of the cores: {machine.bytes_per_second / 1e9:.1f} GB/s, "
            f"{machine.barrier_seconds * 1e9:.0f} ns a barrier, "
            f"{machine.region_seconds * 1e9:.0f} ns a parallel region.\n"
        )
    return machines


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.cores", description=__doc__)
    parser.add_argument("folders", nargs="+", type=Path, help="checkpoints with equal layers")
    parser.add_argument("--quantization")
    parser.add_argument("--steps", nargs="+", choices=STEPS, default=list(STEPS))
    parser.add_argument("--cores", nargs="+", type=int, default=[2, 8, 16, 32, 64])
    parser.add_argument("--bandwidth", type=float, default=400, help="assumed, in GB/s")
    parser.add_argument("--round-us", type=float, default=0.5, help="assumed, of a barrier")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    logging.disable(logging.INFO)

    machines: list[Machine] = []
    for folder in args.folders:
        with LLM(folder, platform="cpu", quantization=args.quantization, max_model_len=2048) as llm:
            runner = StepRunner(llm)
            machines = machines or make_machines(args, runner.probe.library)
            for name in args.steps:
                print(f"## {folder.name}: {name}\n")
                report_step(runner, STEPS[name], machines, read_scale(folder), args.rounds)


if __name__ == "__main__":
    main()
