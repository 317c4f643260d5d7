"""The data-parallel engines behind one frontend."""

import contextlib
import logging
import signal
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NoReturn

from msgspec.structs import replace

from manyrail.checkpoints.source import ModelSource
from manyrail.config.engine import EngineSettings
from manyrail.engine.core_messages import EngineCoreOutputs, EngineReady
from manyrail.engine.prefilling_requests import read_requests_in_prefill
from manyrail.ipc.child_process import describe_exit
from manyrail.ipc.hang_detector import HangDetector
from manyrail.planning.info import EngineInfo
from manyrail.replicas.engine_process import EngineProcess
from manyrail.scheduling.stats import sum_stats
from manyrail.sdk.errors import EngineError, ManyrailError
from manyrail.sdk.scheduling import RequestUpdate, SchedulerStats

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.1


@dataclass(frozen=True)
class ReplicaFailure:
    """Which replica failed, and why."""

    replica: int
    reason: str
    requests_in_prefill: frozenset[int]
    """The ids of the requests that it was prefilling. One of them may be the cause."""

    @property
    def was_killed(self) -> bool:
        """Whether it, or one of its workers, was killed from outside, and did not crash or hang."""
        return describe_exit(-signal.SIGKILL) in self.reason


@dataclass
class Replica:
    """One engine, and the latest that the frontend knows of it."""

    index: int
    process: EngineProcess
    info: EngineInfo = field(init=False)
    """Set once it has loaded."""
    stats: SchedulerStats = field(default_factory=SchedulerStats)
    seconds_silent: float = 0.0
    """Since its last output or heartbeat, not counting time that the frontend was suspended."""
    seconds_suspended: float = 0.0
    """How long its process has been suspended without a break, as by SIGSTOP or a debugger."""
    is_alive: bool = True


UpdatesCallback = Callable[[list[RequestUpdate]], None]
FailureCallback = Callable[[ReplicaFailure], None]


class ReplicaPool:
    """Starts the engines' processes, receives their outputs, and detects their failures.

    The constructor returns at once, so that the children's imports overlap with the parent's.
    Then call `load`, `wait_until_ready` and `listen`, in that order.
    """

    def __init__(self, settings: EngineSettings) -> None:
        self._settings = settings
        self._is_closing = False
        self._replicas: list[Replica] = []
        self._output_threads: list[threading.Thread] = []
        try:
            for index in range(settings.data_parallel_size):
                self._replicas.append(Replica(index, EngineProcess(index)))
        except BaseException:
            self.close()
            raise

    def __iter__(self) -> Iterator[Replica]:
        return iter(self._replicas)

    def __getitem__(self, index: int) -> Replica:
        return self._replicas[index]

    def alive(self) -> list[Replica]:
        return [replica for replica in self._replicas if replica.is_alive]

    def responsive(self) -> list[Replica]:
        """The live replicas that have sent an output or a heartbeat within `rank_timeout`."""
        heartbeat_timeout = self._settings.rank_timeout  # it applies to workers and replicas alike
        return [replica for replica in self.alive() if replica.seconds_silent <= heartbeat_timeout]

    def total_stats(self) -> SchedulerStats:
        """Sums the replicas' stats, except that `cache_usage` is the mean of the live ones."""
        total = sum_stats([replica.stats for replica in self._replicas])
        return replace(total, cache_usage=total.cache_usage / max(len(self.alive()), 1))

    def load(self, source: ModelSource) -> None:
        """Tells every replica to load the model, and does not wait."""
        for replica in self._replicas:
            replica.process.load(self._settings, source)

    def wait_until_ready(self) -> None:
        """Waits for every replica to load. Raises as soon as any of them fails."""
        loading = list(self._replicas)
        while loading:
            loading = [replica for replica in loading if not self._poll_ready(replica)]
        if len(self._replicas) > 1:
            pids = ", ".join(str(replica.process.pid) for replica in self._replicas)
            logger.info("%d replicas are ready, in processes %s", len(self._replicas), pids)

    def listen(self, on_updates: UpdatesCallback, on_failure: FailureCallback) -> None:
        """Starts a thread for each replica, which receives its outputs and calls the callbacks.

        `on_failure` is called after that replica's last updates.
        """
        for replica in self._replicas:
            thread = threading.Thread(
                target=self._run_output_thread,
                args=(replica, on_updates, on_failure),
                name="manyrail-engine",
                daemon=True,
            )
            thread.start()
            self._output_threads.append(thread)

    def close(self) -> None:
        self._is_closing = True
        for replica in self._replicas:
            replica.process.kill()
        for thread in self._output_threads:
            thread.join()
        for replica in self._replicas:
            replica.process.close()

    def _poll_ready(self, replica: Replica) -> bool:
        try:
            event = replica.process.receive(_POLL_SECONDS)
            self._raise_if_suspended(replica)
        except ManyrailError as error:
            raise type(error)(self._prefix_with_replica(str(error), replica)) from None
        if not isinstance(event, EngineReady):
            return False
        replica.info = event.info
        return True

    def _run_output_thread(
        self, replica: Replica, on_updates: UpdatesCallback, on_failure: FailureCallback
    ) -> None:
        try:
            self._receive_outputs(replica, on_updates)
        except Exception as error:  # whatever it is, the waiting requests must be told
            reason = str(error) if isinstance(error, ManyrailError) else repr(error)

        replica.is_alive = False
        replica.stats = replace(replica.stats, num_running=0, num_waiting=0, cache_usage=0.0)
        replica.process.kill()
        if self._is_closing:
            return
        failure = ReplicaFailure(
            replica.index,
            self._prefix_with_replica(reason, replica),
            read_requests_in_prefill(replica.process.folder),
        )
        # Closed last, since a hung device can delay the exit of the process.
        with contextlib.closing(replica.process):
            on_failure(failure)

    def _receive_outputs(self, replica: Replica, on_updates: UpdatesCallback) -> NoReturn:
        """Passes a replica's outputs on, and raises when it fails, dies or stalls."""
        hang_detector = HangDetector([replica.process.pid], self._settings.rank_timeout)
        while True:
            outputs = replica.process.receive(_POLL_SECONDS)
            if isinstance(outputs, EngineCoreOutputs):
                replica.seconds_silent = 0
                replica.seconds_suspended = 0
                replica.stats = outputs.stats
                if outputs.updates:
                    on_updates(outputs.updates)
            else:
                replica.seconds_silent += _POLL_SECONDS
                self._raise_if_suspended(replica)
                self._raise_if_stalled(replica, hang_detector)

    def _raise_if_suspended(self, replica: Replica) -> None:
        """Raises once the process has been stopped for `rank_timeout`. Call it after each poll."""
        if not replica.process.is_suspended():
            replica.seconds_suspended = 0  # a profiler's short stops must not add up
            return
        replica.seconds_suspended += _POLL_SECONDS
        timeout = self._settings.rank_timeout
        if replica.seconds_suspended > timeout:
            raise EngineError(
                f"the engine's process has been stopped for {timeout:g} s (rank_timeout)"
            )

    def _raise_if_stalled(self, replica: Replica, hang_detector: HangDetector) -> None:
        """Raises if a silent replica has hung, or its step takes too long."""
        rank_timeout = self._settings.rank_timeout
        step_timeout = self._settings.step_timeout
        # A step that is blocked on I/O looks hung too. So the last responsive replica is not judged
        # by its idleness, and gets the whole of `step_timeout`.
        has_fallback = any(other is not replica for other in self.responsive())
        can_detect_hang = has_fallback and replica.info.computes_on_host
        is_hung = can_detect_hang and hang_detector.is_hung(_POLL_SECONDS)
        if replica.seconds_silent <= rank_timeout:
            return
        if is_hung:
            raise EngineError(f"the engine has done no work for {rank_timeout:g} s (rank_timeout)")
        # The margin lets the replica's own watchdog fire first, which can name the stuck rank.
        if replica.seconds_silent > step_timeout + rank_timeout:
            raise EngineError(
                f"the engine has finished no step for {step_timeout:g} s (step_timeout)"
            )

    def _prefix_with_replica(self, message: str, replica: Replica) -> str:
        if len(self._replicas) == 1:
            return message
        return f"replica {replica.index}: {message}"
