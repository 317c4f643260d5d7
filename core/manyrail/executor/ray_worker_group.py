"""The `ray` backend. Ray places and starts the workers, and steps go to them over ZeroMQ."""

import contextlib
import logging
import os
import shutil
import socket
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from manyrail.config.engine import EngineSettings
from manyrail.config.placement import Placement
from manyrail.discovery import Plugins
from manyrail.executor.ray_cluster import LocalRank, ReplicaPlacementGroup, connect_to_cluster
from manyrail.executor.worker_group import (
    ProcessStatus,
    WorkerGroup,
    WorkerProcesses,
    file_rendezvous,
)
from manyrail.ipc.child_process import make_private_folder
from manyrail.sdk.errors import EngineError
from manyrail.utils.logs import configure_logging, logging_environment

logger = logging.getLogger(__name__)

_STOP_TIMEOUT_SECONDS = 2.0
_LEASE_TICK_SECONDS = 0.5
_LEASE_IN_RANK_TIMEOUTS = 3  # more than one, since the engine must be the first to give up


class StageActor(WorkerProcesses):
    """A Ray actor that holds one pipeline stage's devices. The stage's workers are its children.

    It exits, and they with it, if the engine has not called `poll` for `lease_seconds`.
    """

    def __init__(self, lease_seconds: float) -> None:
        super().__init__()
        self._lease_seconds = lease_seconds
        self._seconds_since_poll = 0.0

    def get_ip_and_free_port(self) -> tuple[str, int]:
        ip = ray.util.get_node_ip_address()
        with socket.create_server((ip, 0)) as probe:
            return ip, probe.getsockname()[1]

    def start_workers(
        self,
        command_endpoints: Mapping[int, str],
        status_endpoint: str,
        folder: Path | None,
        omp_num_threads: str | None,
        logging_env: Mapping[str, str],
    ) -> None:
        """Starts the stage's workers, with the engine's own `OMP_NUM_THREADS` if it has one."""
        os.environ.update(logging_env)
        configure_logging()
        # Ray sets it to the number of CPUs reserved, but the workers divide the whole node.
        env = dict(os.environ)
        env.pop("OMP_NUM_THREADS", None)
        if omp_num_threads:
            env["OMP_NUM_THREADS"] = omp_num_threads
        self.start(command_endpoints, status_endpoint, folder, env)
        threading.Thread(target=self._exit_when_lease_expires, daemon=True).start()

    def poll(self) -> list[ProcessStatus]:
        self._seconds_since_poll = 0
        return super().poll()

    def _exit_when_lease_expires(self) -> None:
        """Frees the devices of a node that is cut off, which Ray would take minutes to do."""
        while self._seconds_since_poll < self._lease_seconds:
            time.sleep(_LEASE_TICK_SECONDS)
            self._seconds_since_poll += _LEASE_TICK_SECONDS
        logger.error("Ending the ranks: no word from their engine for %g s", self._lease_seconds)
        os._exit(1)  # the workers exit with their parent


class RayWorkerGroup(WorkerGroup):
    """Workers on a Ray cluster, under one `StageActor` for each pipeline stage."""

    def __init__(self, settings: EngineSettings, plugins: Plugins, replica_index: int) -> None:
        self._tp_size = settings.tensor_parallel_size
        self._timeout = settings.step_timeout
        self._folder: Path | None = None

        # These are by stage.
        self._actors: list[Any] = []
        self._pending_polls: list[Any] = []
        self._statuses: list[list[ProcessStatus]] = []

        connect_to_cluster(settings)
        self._placement_group = ReplicaPlacementGroup(settings, plugins, replica_index)
        try:
            with _as_engine_errors():
                local_ranks = self._placement_group.wait_for_local_ranks()
                self._create_actors(_LEASE_IN_RANK_TIMEOUTS * settings.rank_timeout)
                self._assign_placements(local_ranks)
        except BaseException:
            self.stop()
            raise

    def start(self, command_endpoints: Sequence[str], status_endpoint: str) -> None:
        omp_num_threads = os.environ.get("OMP_NUM_THREADS")
        pending_starts = []
        for stage, actor in enumerate(self._actors):
            ranks = range(stage * self._tp_size, (stage + 1) * self._tp_size)
            endpoints = {rank: command_endpoints[rank] for rank in ranks}
            pending_starts.append(
                actor.start_workers.remote(
                    endpoints, status_endpoint, self._folder, omp_num_threads, logging_environment()
                )
            )
        with _as_engine_errors():
            ray.get(pending_starts, timeout=self._timeout)
        self._pending_polls = [actor.poll.remote() for actor in self._actors]
        self._statuses = [[ProcessStatus()] * self._tp_size for _ in self._actors]

    def poll(self) -> list[ProcessStatus]:
        statuses = []
        for stage in range(len(self._actors)):
            self._update_statuses(stage)
            statuses += self._statuses[stage]
        return statuses

    def stop(self) -> None:
        if ray.is_initialized():  # otherwise these calls would start a new cluster
            pending_stops = [actor.stop.remote() for actor in self._actors]
            if pending_stops:
                ray.wait(
                    pending_stops, num_returns=len(pending_stops), timeout=_STOP_TIMEOUT_SECONDS
                )
            self._placement_group.remove()  # which kills the actors
        if self._folder is not None:
            shutil.rmtree(self._folder, ignore_errors=True)

    def _create_actors(self, lease_seconds: float) -> None:
        group = self._placement_group.group
        actor_class = ray.remote(StageActor)
        for stage in range(group.bundle_count):
            strategy = PlacementGroupSchedulingStrategy(group, stage)
            options = self._placement_group.actor_options | {"scheduling_strategy": strategy}
            self._actors.append(actor_class.options(**options).remote(lease_seconds))

    def _assign_placements(self, local_ranks: Sequence[LocalRank]) -> None:
        """Sets `placements` and `bind_address`, by the nodes that the actors are on."""
        pending = [actor.get_ip_and_free_port.remote() for actor in self._actors]
        ips_and_ports = ray.get(pending, timeout=self._timeout)
        stage_ips = [ip for ip, _ in ips_and_ports]
        engine_ip = ray.util.get_node_ip_address()
        if set(stage_ips) == {engine_ip}:  # all on this machine, so nothing listens on the network
            self._folder = make_private_folder()
            self.bind_address = self._folder
            rendezvous = file_rendezvous(self._folder)
            stage_ips = ["127.0.0.1"] * len(stage_ips)
        else:
            self.bind_address = engine_ip
            master_ip, master_port = ips_and_ports[0]
            rendezvous = f"tcp://{master_ip}:{master_port}"
        self.placements = [
            Placement(
                rank=rank,
                local_rank=local_rank,
                local_world_size=local_world_size,
                rendezvous=rendezvous,
                address=stage_ips[rank // self._tp_size],
            )
            for rank, (local_rank, local_world_size) in enumerate(local_ranks)
        ]

    def _update_statuses(self, stage: int) -> None:
        """Takes the answer to the last poll of a stage's actor, if it has come, and polls again."""
        if not ray.is_initialized():
            self._mark_stage_lost(stage, "was lost when this process left its Ray cluster")
            return
        ready, _ = ray.wait([self._pending_polls[stage]], timeout=0)
        if not ready:
            return
        try:
            self._statuses[stage] = ray.get(self._pending_polls[stage])
            self._pending_polls[stage] = self._actors[stage].poll.remote()
        except ray.exceptions.RayError as error:
            cause = type(error).__name__
            self._mark_stage_lost(stage, f"was lost with its Ray node or worker ({cause})")

    def _mark_stage_lost(self, stage: int, exit_reason: str) -> None:
        self._statuses[stage] = [ProcessStatus(exit_reason=exit_reason)] * self._tp_size


@contextlib.contextmanager
def _as_engine_errors() -> Iterator[None]:
    try:
        yield
    except ray.exceptions.RayError as error:
        raise EngineError(f"Ray could not start the ranks: {error}") from error
