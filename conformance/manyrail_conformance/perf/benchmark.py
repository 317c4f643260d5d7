"""The `perf` cases, each of which times one layer of a model, and the table that they fill."""

from collections.abc import Iterator
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from manyrail import sdk
from manyrail.worker.kernel_selector import REFERENCE
from manyrail_conformance.harness.assertions import NotDeclared, expect
from manyrail_conformance.harness.case import Case
from manyrail_conformance.harness.context import CaseContext
from manyrail_conformance.harness.memory import require_memory
from manyrail_conformance.harness.platform import PlatformUnderTest
from manyrail_conformance.perf.clock import Clock
from manyrail_conformance.perf.models import MODELS, steps_for
from manyrail_conformance.perf.peaks import measure_peaks, raise_peaks
from manyrail_conformance.perf.workload import Call, Cost, Setup, Step, Workload
from manyrail_conformance.timings import LEVEL, Peaks, SpeedTable, Timing

# A round runs copies of a layer in turn, as a model does, so that one wait weighs little on each.
_ROUND_SECONDS = 0.002
_MAX_COPIES = 32


class _Device(NamedTuple):
    setup: Setup
    clock: Clock
    peaks: Peaks


class _Measurement(NamedTuple):
    """One call of a workload, in whichever model."""

    supplier: str
    fallback: str
    captured: bool
    cost: Cost
    seconds: float


class Benchmark:
    """Keeps what the cases of one run share: the device's peaks, and the timings so far."""

    def __init__(self, under_test: PlatformUnderTest) -> None:
        self._under_test = under_test
        self._by_workload: dict[Workload, dict[Step, _Measurement]] = {}
        self._by_step: dict[tuple[str, Step], dict[str, _Measurement]] = {}
        """For each model and step, by layer."""

    def cases(self) -> list[Case]:
        return [
            Case(f"{LEVEL}/{model}/{layer}", partial(self._time_layer, model, layer), large=True)
            for model, shape in MODELS.items()
            for layer in shape.layers()
        ]

    def table(self) -> SpeedTable | None:
        """None if nothing was timed."""
        if not self._by_step:
            return None
        device = self._device
        with torch.inference_mode():
            peaks = raise_peaks(device.peaks, device.setup, device.clock)
        timings = [
            timing
            for (model, step), by_layer in self._by_step.items()
            for timing in _timings_of(model, step, by_layer, peaks)
        ]
        return SpeedTable(peaks=peaks, timings=timings)

    @cached_property
    def _device(self) -> _Device:
        # In a context of its own, or the probes' kernels would count among a case's.
        under_test = self._under_test
        setup = Setup(CaseContext(under_test, LEVEL, under_test.suppliers.sets, seed=0))
        clock = Clock(setup)
        return _Device(setup, clock, measure_peaks(setup, clock))

    def _time_layer(self, model: str, layer: str, ctx: CaseContext) -> None:
        """A layer of a real model runs, with finite results, and is timed."""
        if self._under_test.emulate:
            raise NotDeclared("an emulator's times mean nothing")
        workload = MODELS[model].layers()[layer].workload
        loads_whole_models = type(ctx.platform).load_model is not sdk.Platform.load_model
        op = workload.contract.name
        if loads_whole_models and ctx.suppliers.first_choices()[op] == REFERENCE:
            raise NotDeclared(f"the platform runs whole models, and has no {op} kernel to time")
        if workload not in self._by_workload:
            setup = Setup(ctx)
            setup.require_within_limits(workload.sizes)
            timer = _LayerTimer(setup, workload, self._device)
            self._by_workload[workload] = {step: timer.time(step) for step in steps_for(ctx)}
        for step, measurement in self._by_workload[workload].items():
            self._by_step.setdefault((model, step), {})[layer] = measurement


def _timings_of(
    model: str, step: Step, by_layer: dict[str, _Measurement], peaks: Peaks
) -> Iterator[Timing]:
    layers = MODELS[model].layers()
    seconds = {name: layers[name].num_calls * each.seconds for name, each in by_layer.items()}
    is_whole = by_layer.keys() == layers.keys()
    for name, measured in by_layer.items():
        cost = measured.cost
        memory_seconds = cost.num_bytes / peaks.bytes_per_second
        compute_seconds = cost.flops / peaks.flops_per_second
        yield Timing(
            model=model,
            step=str(step),
            layer=name,
            op=layers[name].workload.contract.name,
            supplier=measured.supplier,
            fallback=measured.fallback,
            captured=measured.captured,
            num_calls=layers[name].num_calls,
            num_bytes=cost.num_bytes,
            flops=cost.flops,
            seconds=measured.seconds,
            bound="memory" if memory_seconds >= compute_seconds else "compute",
            roofline_share=max(memory_seconds, compute_seconds) / measured.seconds,
            step_share=seconds[name] / sum(seconds.values()) if is_whole else None,
        )


class _LayerTimer:
    """Times one workload in each step, with the same kernels."""

    def __init__(self, setup: Setup, workload: Workload, device: _Device) -> None:
        self._setup = setup
        self._workload = workload
        self._clock = device.clock
        self._peaks = device.peaks
        self._kernels: list[Any] = []

    def time(self, step: Step) -> _Measurement:
        ctx = self._setup.ctx
        cost = self._workload.cost(self._setup, step)
        calls = self._bind_copies(step, cost)
        run: Call = partial(_run_in_turn, calls)
        expect(run().cpu().isfinite().all(), f"the result of a {step} is not finite")
        is_bucket = step.num_tokens in ctx.capabilities.token_buckets
        may_capture = self._workload.in_graph and is_bucket and ctx.kernels_declare("capturable")
        capture = ctx.platform.capture() if may_capture else None
        if capture:
            run = capture(run)
            self._clock.seconds(run)  # a graph's first replay may upload it

        op = self._workload.contract.name
        return _Measurement(
            supplier=ctx.suppliers.supplier_of(op),
            fallback=ctx.suppliers.fallback_reason(op) or "",
            captured=capture is not None,
            cost=cost,
            seconds=self._clock.cold_seconds(run) / len(calls),
        )

    def _bind_copies(self, step: Step, cost: Cost) -> list[Call]:
        """A call for each copy of the layer, with weights and inputs of its own."""
        setup = self._setup
        workload = self._workload
        copy_bytes = max(cost.num_bytes, workload.weight_bytes)
        copy_seconds = max(
            copy_bytes / self._peaks.bytes_per_second, cost.flops / self._peaks.flops_per_second
        )
        num_copies = max(1, min(_MAX_COPIES, int(_ROUND_SECONDS / copy_seconds)))
        if num_new := max(0, num_copies - len(self._kernels)):
            # A kernel may widen its weights to float32.
            require_memory(setup.ctx, device_bytes=2 * num_new * copy_bytes)
            arguments = workload.arguments(setup)
            self._kernels += [setup.build(workload.contract, *arguments) for _ in range(num_new)]
        setup.require_within_limits(step.sizes)  # the kernels' own are known only now
        return [workload.bind(setup, kernel, step) for kernel in self._kernels[:num_copies]]


def _run_in_turn(calls: list[Call]) -> Tensor:
    for call in calls:
        result = call()
    return result
