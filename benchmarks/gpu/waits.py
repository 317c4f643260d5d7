"""Checks that a step waits for the device once: for its results, behind the next step's launch."""

import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch

from benchmarks.gpu.engine import Engine

_WARNING = "called a synchronizing"  # how the warning of torch's sync debug mode begins
_SAMPLING: dict[str, dict[str, Any]] = {
    "greedy": {},
    "sampled": {
        "temperature": 0.8,
        "top_k": 40,
        "top_p": 0.9,
        "repetition_penalty": 1.1,
        "logprobs": 5,
        "seed": 0,
    },
}


def check_waits(engine: Engine) -> None:
    requests = engine.ctx.config.crowd()
    for name, sampling in _SAMPLING.items():
        if not engine.ctx.job.emulated:
            engine.generate(requests, **sampling)  # a first use may compile, or capture
        with WaitCounter(engine.platform).counting() as counter:
            engine.generate(requests, **sampling)
        engine.ctx.job.record_check(f"waits_{name}", *counter.verdict(len(engine.plans)))


class WaitCounter:
    """Counts the waits for downloads, and all others that torch's sync debug mode can see."""

    def __init__(self, platform: Any) -> None:
        self._platform = platform
        self._download = platform.download
        self._has_debug_mode = platform.device.type == "cuda"  # ROCm's too, but not Intel's
        self._num_downloads = 0
        self._others: Counter[str] | None = None
        """By the line that waited. None if they could not be seen."""

    @contextmanager
    def counting(self) -> Iterator["WaitCounter"]:
        with (
            patch.object(self._platform, "download", self._counted_download),
            warnings.catch_warnings(record=True) as caught,
            self._debug_mode("warn"),
        ):
            warnings.simplefilter("always")
            torch.zeros(1, device=self._platform.device).item()  # shows whether the mode works
            can_see = bool(_lines_that_waited(caught))
            caught.clear()
            yield self
        self._others = _lines_that_waited(caught) if can_see else None

    def verdict(self, num_steps: int) -> tuple[bool | None, str]:
        detail = f"{self._num_downloads} waits for results in {num_steps} steps"
        is_once = self._num_downloads == num_steps
        if self._others is None:
            return None if is_once else False, f"{detail}; other waits cannot be seen here"
        lines = ", ".join(f"{count} at {line}" for line, count in self._others.most_common())
        return is_once and not lines, f"{detail}; other waits: {lines or 'none'}"

    def _counted_download(self, tensors: Sequence[torch.Tensor]) -> Callable[[], object]:
        wait = self._download(tensors)

        def counted_wait() -> object:
            self._num_downloads += 1
            with self._debug_mode("default"):
                return wait()

        return counted_wait

    @contextmanager
    def _debug_mode(self, mode: str) -> Iterator[None]:
        if not self._has_debug_mode:
            yield
            return
        previous = torch.cuda.get_sync_debug_mode()
        torch.cuda.set_sync_debug_mode(mode)
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode(previous)


def _lines_that_waited(caught: Sequence[warnings.WarningMessage]) -> Counter[str]:
    return Counter(
        f"{Path(warning.filename).name}:{warning.lineno}"
        for warning in caught
        if _WARNING in str(warning.message)
    )
