"""The entries of a launch table that the sweep tunes, and the work that each is scored on."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from benchmarks.gpu.attention import AttentionWorkload
from benchmarks.gpu.context import DTYPE, BenchmarkContext, require_close, require_same_bits
from manyrail import sdk
from manyrail_kernels_triton.launch import LaunchConfig, LaunchTable

_GROUP_SIZE = 32
_BOUNDS = {
    "block_m": (16, 256),
    "block_n": (16, 256),
    "block_k": (16, 256),
    "num_warps": (1, 32),
    "num_stages": (1, 9),
}
# A larger tile often fits its registers only with more warps, so those also change together.
_SCALED_FIELDS = (
    ("block_m",),
    ("block_n",),
    ("block_k",),
    ("num_warps",),
    ("block_m", "num_warps"),
    ("block_n", "num_warps"),
)


class Workload(NamedTuple):
    run: Callable[[], Tensor]
    check: Callable[[], None]
    """Raises `WrongResultError`."""


@dataclass(frozen=True)
class Tunable(ABC):
    """One entry: `getattr(table, field)[key]`."""

    field: str
    key: int | tuple[int, int]

    def __str__(self) -> str:
        return f"{self.field}[{self.key}]"

    def config_in(self, table: LaunchTable) -> LaunchConfig:
        config: LaunchConfig = getattr(table, self.field)[self.key]
        return config

    def table_with(self, table: LaunchTable, config: LaunchConfig) -> LaunchTable:
        changes: dict[str, Any] = {self.field: {**getattr(table, self.field), self.key: config}}
        return replace(table, **changes)

    def source_line(self, config: LaunchConfig) -> str:
        """The entry, as a table's source has it."""
        block_m, block_n, *_ = config
        options = [
            f"{name}={value!r}"
            for name, value in list(config._asdict().items())[2:]
            if name not in config._field_defaults or value != config._field_defaults[name]
        ]
        return f"{self.key}: LaunchConfig({block_m}, {block_n}, {', '.join(options)}),"

    @abstractmethod
    def workloads(self, ctx: BenchmarkContext, kernels: sdk.KernelSet) -> dict[str, Workload]:
        """By shape. Inputs are drawn anew, or memory could hold an earlier candidate's answers."""


@dataclass(frozen=True)
class AttentionEntry(Tunable):
    key: tuple[int, int]

    def workloads(self, ctx: BenchmarkContext, kernels: sdk.KernelSet) -> dict[str, Workload]:
        _, head_size = self.key
        built = {
            str(shape): AttentionWorkload(ctx, kernels, head_size, shape)
            for shape in ctx.config.sweep_attention
        }
        return {name: Workload(each.run_kernel, each.check) for name, each in built.items()}


@dataclass(frozen=True)
class MatmulEntry(Tunable):
    """Scored on a layer's four projections in turn, which together outgrow the device's cache."""

    def workloads(self, ctx: BenchmarkContext, kernels: sdk.KernelSet) -> dict[str, Workload]:
        shapes = ctx.config.projections()
        layers = [self._random_layer(ctx, kernels, outputs, inputs) for outputs, inputs in shapes]

        def workload(num_tokens: int) -> Workload:
            inputs = [
                torch.randn(num_tokens, width, dtype=DTYPE, device=ctx.device)
                for _, width in shapes
            ]

            def run() -> Tensor:
                return [layer(x) for (layer, _), x in zip(layers, inputs, strict=True)][-1]

            def check() -> None:
                for (layer, weight), x in zip(layers, inputs, strict=True):
                    actual = layer(x)
                    require_close(actual, x @ weight.T, self.field)
                    require_same_bits(layer(x[-1:]), actual[-1:], self.field)

            return Workload(run, check)

        return {f"batch {count}": workload(count) for count in ctx.config.sweep_matmul_tokens}

    def _random_layer(
        self, ctx: BenchmarkContext, kernels: sdk.KernelSet, outputs: int, inputs: int
    ) -> tuple[Callable[[Tensor], Tensor], Tensor]:
        """A layer, and its weight. That is drawn on the device, as the host would take seconds."""
        weight = torch.randn(outputs, inputs, dtype=DTYPE, device=ctx.device)
        return ctx.build(kernels, sdk.Linear, sdk.LinearWeights(weight)), weight


@dataclass(frozen=True)
class QuantizedMatmulEntry(MatmulEntry):
    """Scored on int4 weights."""

    def _random_layer(
        self, ctx: BenchmarkContext, kernels: sdk.KernelSet, outputs: int, inputs: int
    ) -> tuple[Callable[[Tensor], Tensor], Tensor]:
        codes = torch.randint(256, (outputs, inputs // 2), dtype=torch.uint8, device=ctx.device)
        scales = torch.randn(outputs, inputs // _GROUP_SIZE, dtype=torch.float16, device=ctx.device)
        groups = torch.stack([codes & 15, codes >> 4], -1).view(outputs, -1, _GROUP_SIZE).half()
        weight = groups.sub_(8).mul_(scales[..., None]).flatten(1).to(DTYPE)
        weights = sdk.QuantizedWeights("int4", codes, _GROUP_SIZE, scales)
        return ctx.build(kernels, sdk.QuantizedLinear, weights), weight


TIERS: tuple[tuple[Tunable, ...], ...] = (
    (
        AttentionEntry("attention", (DTYPE.itemsize, 128)),
        MatmulEntry("matmul", DTYPE.itemsize),
    ),
    (
        AttentionEntry("attention", (DTYPE.itemsize, 64)),
        QuantizedMatmulEntry("quantized_matmul", DTYPE.itemsize),
    ),
)
"""The entries that the benchmark's model uses come first."""


def neighbours(config: LaunchConfig) -> list[LaunchConfig]:
    """The configs one change away. Attention's `block_k` stays 0 if it is."""
    return [
        config._replace(**change)
        for change in _changes(config)
        if all(_BOUNDS[name][0] <= value <= _BOUNDS[name][1] for name, value in change.items())
    ]


def _changes(config: LaunchConfig) -> Iterator[dict[str, Any]]:
    for factor in (2, 0.5):
        for names in _SCALED_FIELDS:
            yield {name: int(getattr(config, name) * factor) for name in names}
    for step in (1, -1, 2, -2):  # with a block table to read, one more tile ahead takes two stages
        yield {"num_stages": config.num_stages + step}
