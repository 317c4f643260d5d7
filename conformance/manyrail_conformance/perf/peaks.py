"""Measures a device's bandwidth and peak: the best that torch or its `Linear` kernel reaches."""

import math
from collections.abc import Callable
from contextlib import suppress
from functools import partial

import torch

from manyrail import sdk
from manyrail_conformance.harness.assertions import NotDeclared
from manyrail_conformance.harness.memory import require_memory
from manyrail_conformance.perf.clock import Clock
from manyrail_conformance.perf.matmuls import Linear
from manyrail_conformance.perf.workload import WEIGHT_DTYPE, Call, Setup
from manyrail_conformance.timings import Peaks

_NUM_ROUNDS = 7
_ROUND_SECONDS = 0.02  # beside which one wait for the device is nothing
_MATRIX_SIZES = (512, 1024, 2048, 4096, 8192)

Probe = Callable[[], float]


def measure_peaks(setup: Setup, clock: Clock) -> Peaks:
    return _peaks_of(_bandwidth_probes(setup, clock), _flops_probes(setup, clock))


def raise_peaks(earlier: Peaks, setup: Setup, clock: Clock) -> Peaks:
    """The best of `earlier`, of the clock's sums since, and of the peak now.

    A device's speed drifts, and a slow moment at the start must not flatter every op.
    """
    bandwidth_probes: dict[str, Probe] = {
        f"{earlier.bandwidth_probe}, at the start": lambda: earlier.bytes_per_second,
        "torch's sum": lambda: clock.buffer.nbytes / clock.best_sum_seconds,
    }
    flops_probes = _flops_probes(setup, clock)
    flops_probes[f"{earlier.flops_probe}, at the start"] = lambda: earlier.flops_per_second
    return _peaks_of(bandwidth_probes, flops_probes)


def _peaks_of(bandwidth_probes: dict[str, Probe], flops_probes: dict[str, Probe]) -> Peaks:
    bandwidth, bandwidth_probe = _best_of(bandwidth_probes)
    flops, flops_probe = _best_of(flops_probes)
    return Peaks(
        bytes_per_second=bandwidth,
        bandwidth_probe=bandwidth_probe,
        flops_per_second=flops,
        flops_probe=flops_probe,
    )


def _bandwidth_probes(setup: Setup, clock: Clock) -> dict[str, Probe]:
    buffer = clock.buffer

    def rate(call: Call) -> float:
        return buffer.nbytes / _best_seconds(clock, call)

    def linear() -> float:
        in_features = buffer.shape[1]
        out_features = buffer.nbytes // (in_features * WEIGHT_DTYPE.itemsize)
        return rate(_linear_call(setup, setup.ctx.valid_num_tokens(1), in_features, out_features))

    half = len(buffer) // 2
    return {
        "torch's sum": partial(rate, buffer.sum),
        "torch's copy": partial(rate, lambda: buffer[:half].copy_(buffer[-half:])),
        "torch's matrix-vector product": partial(rate, lambda: buffer @ buffer[0]),
        "the linear kernel": linear,
    }


def _flops_probes(setup: Setup, clock: Clock) -> dict[str, Probe]:
    def rate(square_product: Callable[[int], Call]) -> float:
        best = 0.0
        for size in _MATRIX_SIZES:
            try:
                seconds = _best_seconds(clock, square_product(size))
            except NotDeclared:
                continue
            best = max(best, 2 * size**3 / seconds)
            if seconds > _ROUND_SECONDS:
                break
        return best

    def matmul(dtype: torch.dtype, size: int) -> Call:
        matrix = setup.random(size, size, dtype=dtype).to(setup.ctx.platform.device)
        return partial(torch.nn.functional.linear, matrix, matrix.clone())

    def linear(size: int) -> Call:
        return _linear_call(setup, size, size, size)

    dtypes = [setup.dtype, torch.bfloat16] if setup.allow_bfloat16 else [setup.dtype]
    probes: dict[str, Probe] = {
        f"torch's {str(dtype).removeprefix('torch.')} matmul": partial(rate, partial(matmul, dtype))
        for dtype in dtypes
    }
    return probes | {"the linear kernel": partial(rate, linear)}


def _linear_call(setup: Setup, num_tokens: int, in_features: int, out_features: int) -> Call:
    if setup.ctx.valid_num_tokens(num_tokens) != num_tokens:
        raise NotDeclared(f"the platform has no step of {num_tokens} tokens")
    workload = Linear(in_features, out_features)
    setup.require_within_limits(workload.sizes | {"num_tokens": num_tokens})
    require_memory(setup.ctx, 2 * workload.weight_bytes, host_bytes=workload.weight_bytes)
    kernel = setup.build(sdk.Linear, workload.weights(setup))
    return partial(kernel, setup.activations(num_tokens, in_features))


def _best_seconds(clock: Clock, call: Call) -> float:
    clock.seconds(call)  # which may compile it
    num_calls = math.ceil(_ROUND_SECONDS / clock.seconds(call))
    return min(clock.seconds(call, num_calls) for _ in range(_NUM_ROUNDS))


def _best_of(probes: dict[str, Probe]) -> tuple[float, str]:
    """The highest rate, and its probe's name. A device need not be able to run them all."""
    rates = []
    for name, probe in probes.items():
        with suppress(NotDeclared, RuntimeError, MemoryError):
            rates.append((probe(), name))
    if not any(rate for rate, _ in rates):
        raise NotDeclared(f"the device runs none of: {', '.join(probes)}")
    return max(rates)
