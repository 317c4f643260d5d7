"""Scales a traced step to the real model's depth and vocabulary, and prints it as tables."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from benchmarks.cores.machine import Cost, Machine
from benchmarks.cores.steps import Kernel

_HEAD = ["norm", "linear", "sample"]


@dataclass(frozen=True)
class Scale:
    """A checkpoint's sizes, and those of the model that it stands for."""

    num_layers: int
    real_layers: int
    vocab_size: int
    real_vocab_size: int

    def last_layer(self, kernels: Sequence[Kernel]) -> slice:
        """Where its kernels lie among a step's."""
        names = [kernel.name for kernel in kernels]
        embedding = _embedding(kernels)
        end = len(names) - len(_HEAD)
        layer = slice(end - (end - len(embedding)) // self.num_layers, end)
        if names != [*embedding, *names[layer] * self.num_layers, *_HEAD]:
            raise SystemExit(f"expected an embedding, equal layers and a head, not {names}")
        return layer

    def repeats(self, kernels: Sequence[Kernel]) -> list[float]:
        """How many of the real model's kernels each of these stands for."""
        first = len(_embedding(kernels))
        in_layers = self.last_layer(kernels).stop - first
        return [*[1] * first, *[self.real_layers / self.num_layers] * in_layers, 1, 1, 1]

    def cost(self, machine: Machine, kernels: Sequence[Kernel]) -> Cost:
        """That of the real model's kernels."""
        costs = [machine.cost(kernel) for kernel in kernels]
        repeats = self.repeats(kernels)
        vocab_factor = self.real_vocab_size / self.vocab_size
        factors = [*repeats[:-2], vocab_factor, vocab_factor]
        return Cost(
            busy=sum(cost.busy * factor for cost, factor in zip(costs, factors, strict=True)),
            idle=sum(cost.idle * factor for cost, factor in zip(costs, factors, strict=True)),
            barriers=sum(cost.barriers * n for cost, n in zip(costs, repeats, strict=True)),
        )


def _embedding(kernels: Sequence[Kernel]) -> list[str]:
    """The kernels before the layers. In a graph, one of them zeroes the residual."""
    return ["embed", "add_rows"] if kernels[1].name == "add_rows" else ["embed"]


def print_phases(machine: Machine, kernels: Sequence[Kernel], scale: Scale) -> None:
    """The last layer's phases and the head's. Each ends in a barrier."""
    layer = scale.last_layer(kernels)
    per_layer = sum(len(kernel.phases) for kernel in kernels[layer])
    repeats = scale.repeats(kernels)
    per_step = sum(len(kernel.phases) * n for kernel, n in zip(kernels, repeats, strict=True))
    print(f"{machine.num_cores} threads: {per_layer} barriers a layer, {per_step:.0f} a step.\n")

    rows = []
    for kernel in kernels[layer.start :]:
        memory_us = kernel.read_bytes / machine.bytes_per_second * 1e6
        for index, phase in enumerate(kernel.phases):
            longest = machine.makespan(phase)
            rows.append(
                [
                    "" if index else kernel.name,
                    " + ".join(map(str, sorted({task.loop_size for task in phase.tasks}))),
                    str(len(phase.tasks)),
                    f"{min(phase.tasks.values(), default=0) * 1e6:.1f}",
                    f"{min(phase.outside_loops.values()) * 1e6:.1f}",
                    f"{longest * 1e6:.1f}",
                    f"{longest * machine.num_cores / phase.work_seconds:.1f}x" if longest else "",
                    "" if index or not memory_us else f"{memory_us:.1f}",
                ]
            )
    header = ["Kernel", "Items", "Tasks", "Smallest µs", "Repeated µs", "Longest thread µs"]
    print_table([*header, "Imbalance", "Memory µs"], rows)


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    for row in (header, ["---"] * len(header), *rows):
        print("|", " | ".join(row), "|")
    print(flush=True)
