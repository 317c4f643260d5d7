"""Processes that share the device and the cores. A crash or a hang costs only the item at hand."""

import contextlib
import functools
import multiprocessing
import os
import time
import traceback
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from multiprocessing.connection import Connection, wait
from typing import Any, Generic, NamedTuple, Self, TypeVar

import torch

from manyrail import sdk
from manyrail.sdk.errors import ManyrailError

State = TypeVar("State")
Item = TypeVar("Item")
T = TypeVar("T")

_BYTES_PER_WORKER = 4 << 30
_WORKERS_IF_MEMORY_IS_UNKNOWN = 2
_SECONDS_TO_DIE = 5


class Crash(NamedTuple):
    """Stands for a result that never came. Its worker is replaced, as a device error is sticky."""

    reason: str


def num_workers_for(platform: sdk.Platform) -> int:
    """One for each core, as far as the host's memory and the device's allow."""
    memory = platform.memory()
    on_device = memory.free // _BYTES_PER_WORKER if memory else _WORKERS_IF_MEMORY_IS_UNKNOWN
    on_host = sdk.host_memory().free // _BYTES_PER_WORKER
    return max(1, min(len(os.sched_getaffinity(0)), on_device, on_host))


class WorkerPool(Generic[State]):
    """Forks workers on demand, so its owner must not have opened the device.

    Each worker calls `start` once, and passes the result to every function that it is sent.
    """

    def __init__(self, start: Callable[[], State], item_seconds: float, deadline: float) -> None:
        self._start = start
        self._item_seconds = item_seconds
        self._deadline = deadline
        self._idle: list[_Worker] = []

    def call(self, function: Callable[[State, Item], T], item: Item) -> T:
        """For work that the rest depends on: raises unless it gives a result."""
        for _, result in self.map(function, [[item]], num_workers=1):
            if isinstance(result, Crash):
                raise ManyrailError(result.reason)
            return result
        raise ManyrailError("there was no time to start; raise --seconds")

    def map(
        self,
        function: Callable[[State, Item], T],
        shards: Iterable[Sequence[Item]],
        num_workers: int,
    ) -> Iterator[tuple[Item, T | Crash]]:
        """Each item with its result, until the deadline. One worker runs a shard, in order."""
        pending = deque(deque(shard) for shard in shards if shard)
        busy: dict[_Worker, deque[Item]] = {}
        try:
            while (pending or busy) and time.monotonic() < self._deadline:
                while pending and len(busy) < num_workers:
                    worker = self._idle.pop() if self._idle else _Worker(self._start)
                    busy[worker] = pending.popleft()
                    worker.send(function, busy[worker][0], self._item_seconds)
                wake_at = min(self._deadline, *(worker.due for worker in busy))
                wait([worker.connection for worker in busy], wake_at - time.monotonic())
                worker_with_result = next((each for each in busy if each.has_result()), None)
                if worker_with_result is None:
                    continue
                shard = busy.pop(worker_with_result)
                result = self._collect(worker_with_result)
                item = shard.popleft()
                if shard:
                    pending.appendleft(shard)
                yield item, result
        finally:
            _stop(busy)

    def stop_workers(self) -> None:
        """Frees their memory. Later work gets new ones."""
        _stop(self._idle)
        self._idle.clear()

    def _collect(self, worker: "_Worker") -> Any:
        result = worker.receive()
        if isinstance(result, Crash):
            _stop([worker])
        else:
            self._idle.append(worker)
        return result

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_exception: object) -> None:
        self.stop_workers()


class _Worker:
    def __init__(self, start: Callable[[], object]) -> None:
        context = multiprocessing.get_context("fork")
        self.connection, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(start, theirs))
        self.process.start()
        theirs.close()

    def send(self, function: Callable[..., object], item: object, seconds: float) -> None:
        self._seconds = seconds
        self.due = time.monotonic() + seconds
        with contextlib.suppress(OSError):  # it died while idle, which `receive` reports
            self.connection.send((function, item))

    def has_result(self) -> bool:
        return self.connection.poll() or time.monotonic() >= self.due

    def receive(self) -> Any:
        if not self.connection.poll():
            return Crash(f"it was stopped after {self._seconds:.0f} s")
        try:
            return self.connection.recv()
        except (EOFError, OSError):
            self.process.join(_SECONDS_TO_DIE)
            return Crash(f"its process exited with {self.process.exitcode}")


def _stop(workers: Collection[_Worker]) -> None:
    for worker in workers:
        worker.process.kill()
    for worker in workers:
        worker.process.join(_SECONDS_TO_DIE)
        worker.connection.close()


def _serve(start: Callable[[], object], connection: Connection) -> None:
    torch.set_num_threads(1)
    get_state = functools.cache(start)
    while True:
        function, item = connection.recv()
        try:
            result = function(get_state(), item)
        except Exception as error:
            if not isinstance(error, ManyrailError):
                traceback.print_exc()
            result = Crash(f"{type(error).__name__}: {error}")
        connection.send(result)
