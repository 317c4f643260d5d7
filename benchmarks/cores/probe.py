"""Stands between the kernels' wrappers and the extension, to trace steps on any thread count."""

import ctypes
import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple


class Call(NamedTuple):
    """One call of a kernel."""

    name: str
    weight_bytes: int


class Probe:
    """Takes the place of `NativeRuntime.library`, and counts what runs since the last `reset`."""

    def __init__(self, library: Any) -> None:
        self.library = library
        self.num_threads = 1
        self._graphs: dict[object, list[Call]] = {}
        self.reset()

    def reset(self) -> None:
        self.calls: list[Call] = []
        self.native_seconds = 0.0
        self.python_seconds: list[float] = []
        """The CPU time before each parallel region, less the probe's own."""
        self._python_start = time.thread_time()

    def end_python_time(self) -> None:
        self.python_seconds.append(time.thread_time() - self._python_start)

    def start_recording(self) -> None:
        self._first_recorded = len(self.calls)
        self.library.start_recording()

    def stop_recording(self) -> object:
        graph = self.library.stop_recording()
        self._graphs[graph] = self.calls[self._first_recorded :]
        return graph

    def replay(self, _num_threads: int, graph: object) -> object:
        self.end_python_time()
        self.calls += self._graphs[graph]
        return self._run_region(self.library.replay, graph)

    def __getattr__(self, name: str) -> Callable[..., object]:
        return partial(self._call_kernel, name)

    def _call_kernel(self, name: str, _num_threads: int, *args: Any) -> object:
        self.end_python_time()
        self.calls.append(Call(name, self._weight_bytes(name, args)))
        return self._run_region(getattr(self.library, name), *args)

    def _run_region(self, function: Callable[..., object], *args: object) -> object:
        start = time.perf_counter()
        result = function(self.num_threads, *args)
        self.native_seconds += time.perf_counter() - start
        self._python_start = time.thread_time()
        return result

    def _weight_bytes(self, name: str, args: tuple[Any, ...]) -> int:
        packed_bytes: Callable[[int], int] = self.library.packed_bytes
        if name == "linear":
            return packed_bytes(args[0])
        if name == "fused_moe":
            gate_ups, downs, _, _, num_rows, _, ids, _, top_k, _ = args
            experts = set((ctypes.c_int32 * (num_rows * top_k)).from_address(ids))
            return len(experts) * (packed_bytes(gate_ups) + packed_bytes(downs))
        return 0
