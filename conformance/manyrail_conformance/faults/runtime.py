"""Platforms that break the contract outside their kernels."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch import Tensor

from manyrail import sdk
from manyrail.worker.shapes import StepShapes
from manyrail_conformance.faults.correct import Platform
from manyrail_conformance.faults.fault import Fault, make_caught_by

FAULTS: list[Fault] = []
caught_by = make_caught_by(FAULTS)


@caught_by("contract/imports")
class ImportsCore(Platform):
    """The plugin imports from core, as this module does."""


class _Patching(Platform):
    """The patch is harmless, and lasts until the platform is closed."""

    patch_target: tuple[Any, str]

    def __init__(self, kernels: Sequence[type[sdk.Op]]) -> None:
        super().__init__(kernels)
        owner, name = self.patch_target
        original = getattr(owner, name)
        self._undo = ExitStack()
        patch = mock.patch.object(owner, name, lambda *args, **kwargs: original(*args, **kwargs))
        self._undo.enter_context(patch)

    def close(self) -> None:
        self._undo.close()


@caught_by("contract/unpatched/core")
class PatchesCore(_Patching):
    """The plugin replaces a method in core."""

    patch_target = StepShapes, "padded"


@caught_by("contract/unpatched/torch")
class PatchesTorch(_Patching):
    """The plugin replaces a function in torch."""

    patch_target = torch.nn.functional, "silu"


@caught_by("contract/transfers")
class NarrowsIndices(Platform):
    """The declared int64 indices are uploaded through int32."""

    def upload(self, arrays: Sequence[np.ndarray]) -> list[Tensor]:
        tensors = super().upload(arrays)
        return [x.int().long() if x.dtype == torch.int64 else x for x in tensors]


@caught_by("contract/steps_in_flight")
class OneDownloadBuffer(Platform):
    """Two steps are declared in flight, but their downloads share a buffer."""

    def download(self, tensors: Sequence[Tensor]) -> Callable[[], list[np.ndarray]]:
        self._buffer = super().download(tensors)()
        return lambda: self._buffer


@caught_by("contract/memory")
class SwappedMemory(Platform):
    """Free and total memory change places."""

    def memory(self) -> sdk.Memory:
        return sdk.Memory(free=2**33, total=2**32)


@caught_by("contract/limits")
class BucketAboveLimit(Platform):
    """A token bucket is larger than the declared limit on a step."""

    capabilities = replace(Platform.capabilities, limits=sdk.Limits(num_tokens=16))


@caught_by("contract/capture")
class StaleReplay(Platform):
    """A replay returns what was computed during capture."""

    def capture(self) -> sdk.Capture:
        return lambda step: step().clone


@caught_by("engine/captured/qwen3/float32")
class LateReplay(Platform):
    """A replay returns before it has run, with the result of the one before."""

    def capture(self) -> sdk.Capture:
        def record(step: Callable[[], Tensor]) -> Callable[[], Tensor]:
            results = [step()]

            def replay() -> Tensor:
                results.append(step())
                return results.pop(0)

            return replay

        return record
