"""Runs the model, replaying a captured step where the platform can."""

from collections.abc import Callable, Sequence

import numpy as np
from torch import Tensor

from manyrail import sdk
from manyrail.execution.inputs import ForwardInputs
from manyrail.models.decoder import Decoder


class ForwardPass:
    """Captures each bucket when it first occurs. Other steps run eagerly."""

    def __init__(
        self,
        model: Decoder,
        caches: Sequence[sdk.Attention],
        buckets: Sequence[int],
        capture: sdk.Capture | None,
    ) -> None:
        self._model, self._caches, self._capture = model, caches, capture
        self._buckets = set(buckets)
        self._captured: dict[int, tuple[ForwardInputs[Tensor], Callable[[], Tensor]]] = {}

    def __call__(self, host: ForwardInputs[np.ndarray], packed: Tensor) -> Tensor:
        """`packed` is the device's copy of the host's inputs."""
        num_tokens = host.layout.num_tokens
        if num_tokens in self._captured:
            fixed, replay = self._captured[num_tokens]
            fixed.packed.copy_(packed)
            self._plan(host, fixed)
            return replay()

        model, device = self._model, host.layout.unpack(packed)
        self._plan(host, device)

        def run() -> Tensor:
            return model(device.token_ids, device.positions)

        if self._capture is None or num_tokens not in self._buckets:
            return run()
        replay = self._capture(run)
        self._captured[num_tokens] = (device, replay)  # this step's inputs become the buffers
        return replay()

    def _plan(self, host: ForwardInputs[np.ndarray], device: ForwardInputs[Tensor]) -> None:
        for group, cache in enumerate(self._caches):
            cache.plan(host.batches[group], device.batches[group])
