"""The object that every check is given."""

import statistics
import time
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from manyrail import sdk
from manyrail.worker.kernel_selector import KernelBuilder
from manyrail_conformance.harness.assertions import Mismatch, NotDeclared, expect
from manyrail_conformance.harness.platform import PlatformUnderTest
from manyrail_conformance.harness.scale import Scale
from manyrail_conformance.harness.suppliers import RecordingSuppliers
from manyrail_conformance.harness.tolerance import Measurement, identical, measure

KernelFlag = Literal["invariant", "capturable"]

_NUM_TIMED_ROUNDS = 5
_NUM_CALLS_PER_ROUND = 4


def torch_dtype(name: str) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, name)
    return dtype


class CaseContext:
    """One run of one case: builds its kernels, makes its inputs, and compares its results.

    Its random numbers depend only on the seed and the case's id, so a case that is run alone gets
    the same inputs as in a whole run.
    """

    def __init__(
        self,
        under_test: PlatformUnderTest,
        case_id: str,
        kernel_sets: Mapping[str, sdk.KernelSet],
        seed: int,
        timed: bool = False,
        op: str | None = None,
    ) -> None:
        self.under_test = under_test
        self.platform = under_test.platform
        self.capabilities = under_test.capabilities
        self.rng = np.random.default_rng([seed, zlib.crc32(case_id.encode())])
        self.suppliers = RecordingSuppliers(kernel_sets)
        self.kernel_limits = self.suppliers.limits_of(op)
        """What the kernels under test declare, by op."""
        self.scale = Scale([self.capabilities.limits, *self.kernel_limits.values()])
        self.index_dtype = torch_dtype(self.capabilities.index_dtype)
        self.worst_measurement: Measurement | None = None
        """The comparison that used the largest share of its tolerance."""
        self.kernel_seconds: float | None = None
        """The total of `benchmark`'s timings."""
        self._timed = timed
        self._builders: list[KernelBuilder] = []

    # Kernels

    def build_kernel(
        self,
        dtype: torch.dtype,
        contract: Any,
        *args: Any,
        allow_bfloat16: bool = False,
        allow_int16: bool = False,
    ) -> Any:
        """The kernel that an engine would get for an op, such as `sdk.Linear`."""
        builder = KernelBuilder(
            self.platform,
            self.suppliers,
            dtype,
            allow_bfloat16=allow_bfloat16,
            allow_int16=allow_int16,
        )
        self._builders.append(builder)
        kernel = builder(contract, *args)
        self.kernel_limits |= {
            use.op: use.limits
            for use in builder.uses
            if use.op in self.kernel_limits and use.limits.declared()
        }
        self.scale.restrict(use.limits for use in builder.uses)
        return kernel

    def kernels_declare(self, flag: KernelFlag) -> bool:
        """Whether every kernel built so far sets `flag`, as do the kernels that it is made of."""
        return all(getattr(kernel, flag) for builder in self._builders for kernel in builder.built)

    def require_declared(self, flag: KernelFlag) -> None:
        """Skips the case unless its kernels set `flag`."""
        if not self.kernels_declare(flag):
            raise NotDeclared(f"the kernel is not declared {flag}")

    def require_capture(self) -> sdk.Capture:
        """The platform's graph capture. Skips the case if it has none."""
        capture = self.platform.capture()
        if capture is None or not self.capabilities.token_buckets:
            raise NotDeclared("the platform does not capture steps")
        return capture

    # Shapes

    def at_scale(self, **sizes: int) -> None:
        """States the sizes that the case checks, by the axes of `sdk.Limits`.

        They are proved if it passes. Skips the case if one is beyond a declared limit.
        """
        self.scale.claim(sizes)

    def fit(self, axis: str, size: int) -> int:
        """`size`, or the declared limit if that is lower, so that the limit itself is tested."""
        return self.scale.fit(axis, size)

    @property
    def max_step_tokens(self) -> int:
        """The most tokens that the platform can run in one step."""
        return self.capabilities.token_buckets[-1] if self.capabilities.static_shapes else 2**31

    def bucket_for(self, num_tokens: int) -> int:
        """The smallest token bucket that holds `num_tokens`, or `num_tokens` if none does."""
        for bucket in self.capabilities.token_buckets:
            if bucket >= num_tokens:
                return bucket
        return num_tokens

    def valid_num_tokens(self, num_tokens: int) -> int:
        """`num_tokens`, or a bucket's size on a platform that runs only static shapes."""
        if not self.capabilities.static_shapes:
            return num_tokens
        return self.bucket_for(min(num_tokens, self.max_step_tokens))

    # Tensors

    def randn(self, *shape: int, dtype: torch.dtype, scale: float = 1.0) -> Tensor:
        values = self.rng.standard_normal(shape, dtype=np.float32)
        return (torch.from_numpy(values) * scale).to(dtype)

    def to_device(self, tensor: Tensor) -> Tensor:
        """A copy on the device. Integers go through `Platform.upload`, as a step's inputs do."""
        if tensor.is_floating_point():
            return tensor.clone().to(self.platform.device)
        return self.platform.upload([tensor.numpy().copy()])[0]

    def to_host(self, label: str, result: Any, dtype: torch.dtype, shape: Sequence[int]) -> Tensor:
        """A host copy of a kernel's result, once its dtype, shape and device have been checked."""
        expect(isinstance(result, Tensor), f"{label} is a {type(result).__name__}, not a tensor")
        actual = (result.dtype, tuple(result.shape), result.device.type)
        expected = (dtype, tuple(shape), self.platform.device.type)
        expect(actual == expected, f"{label} has dtype, shape and device {actual}, not {expected}")
        copy: Tensor = result.cpu().clone()
        return copy

    # Comparisons

    def expect_close(self, label: str, actual: Tensor, exact: Tensor, baseline: Tensor) -> None:
        """Fails the case unless `actual` is within tolerance of `exact`.

        `exact` is the oracle's formula in float64. `baseline` is the same formula in the dtype
        under test, and its error sets the tolerance.
        """
        measured = measure(actual, exact, baseline)
        worst = self.worst_measurement
        if worst is None or measured.error / measured.allowed > worst.error / worst.allowed:
            self.worst_measurement = measured
        if measured.error > measured.allowed:
            index = measured.worst_index
            raise Mismatch(
                f"{label}: {list(index)} is {float(actual[index]):.8g}, "
                f"not {float(exact[index]):.8g}; "
                f"an error of {measured.error:.2e} where {measured.allowed:.2e} is allowed"
            )

    def expect_equal(self, label: str, actual: Tensor, expected: Tensor) -> None:
        """Fails the case unless the two are exactly equal. NaN equals NaN."""
        expect(
            actual.shape == expected.shape,
            f"{label}: the shape is {tuple(actual.shape)}, not {tuple(expected.shape)}",
        )
        wrong_indices = (~identical(actual, expected)).nonzero()
        if len(wrong_indices):
            index = tuple(wrong_indices[0].tolist())
            raise Mismatch(
                f"{label}: {len(wrong_indices)} of {actual.numel()} values differ; "
                f"{list(index)} is {actual[index].item():.9g}, not {expected[index].item():.9g}"
            )

    def benchmark(self, call: Callable[[], Tensor]) -> None:
        """Under `--perf`, adds the median time of a call to `kernel_seconds`."""
        if not self._timed:
            return
        timings = []
        for _ in range(_NUM_TIMED_ROUNDS):
            start = time.perf_counter()
            results = [call() for _ in range(_NUM_CALLS_PER_ROUND)]
            results[-1][:1].cpu()  # waits for the device
            timings.append((time.perf_counter() - start) / _NUM_CALLS_PER_ROUND)
        self.kernel_seconds = (self.kernel_seconds or 0.0) + statistics.median(timings)
