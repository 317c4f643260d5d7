"""What is measured beside each of Manyrail's turns: the machine's peaks, and a profile."""

import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext

from benchmarks.processes import Server
from benchmarks.versus.peaks import Peaks
from benchmarks.versus.profile import sampling

_COOL_DOWN_SECONDS = 0.05  # lets the meter's threads stop spinning


class Observer:
    """A shared machine's peaks drift, so each turn has its own."""

    def __init__(self, measure_peaks: Callable[[], Peaks], should_profile: bool) -> None:
        self._measure_peaks = measure_peaks
        self._should_profile = should_profile
        self.peaks: list[Peaks] = []
        self.samples: Counter[str] = Counter()

    @contextmanager
    def watch(self, server: Server) -> Iterator[None]:
        with sampling(server.pids(), self.samples) if self._should_profile else nullcontext():
            self.peaks.append(self._measure_peaks())
            time.sleep(_COOL_DOWN_SECONDS)
            yield
