"""Keeps a process's compute threads on its CPUs, and its memory on their NUMA nodes."""

import ctypes
import logging
import os
import threading
from contextlib import suppress

from manyrail import sdk
from manyrail_platforms.cpu import memory_policy, topology
from manyrail_platforms.cpu.memory_policy import MemoryPolicy
from manyrail_platforms.cpu.shares import AUTO, NOBIND, default_threads, listed_cpus

logger = logging.getLogger("manyrail.platforms.cpu")

# numactl does not set this flag unasked, so it tells our policy from the user's.
_OUR_INTERLEAVE = memory_policy.INTERLEAVE | memory_policy.STATIC_NODES
_OMP_PAUSE_SOFT = 1


class Binding:
    """Binds the calling thread, its OpenMP pool, and the threads that it goes on to start.

    On one node, first touch keeps memory local. Across several, pages are interleaved, since any
    thread may read any weight. Either way, a full node spills to the others.
    """

    def __init__(self, bind: str, num_threads: int | None) -> None:
        self.cpus: frozenset[int] | None = None
        """None if the affinity is unchanged."""
        self._thread_id = threading.get_native_id()
        self._former_policy: MemoryPolicy | None = None
        if bind not in (AUTO, NOBIND):
            self._set_affinity(*listed_cpus(bind, 1))
        self.num_threads = num_threads or default_threads()
        if bind != NOBIND:
            self._place_memory()
        self._renew_pool()

    def release(self) -> None:
        """Gives the thread that was bound its former CPUs and policy, if it is the caller."""
        if threading.get_native_id() != self._thread_id:
            return
        with suppress(OSError):  # the cpuset may have changed since
            if self.cpus is not None:
                os.sched_setaffinity(0, self._former_cpus)
            if self._former_policy is not None:
                memory_policy.set_policy(self._former_policy)
        self._renew_pool()

    def _renew_pool(self) -> None:
        """Ends OpenMP's idle threads, which keep the CPUs and policy that they started with."""
        if self.cpus is None and self._former_policy is None:
            return
        if pause := getattr(ctypes.CDLL(None), "omp_pause_resource_all", None):
            pause(_OMP_PAUSE_SOFT)

    def _set_affinity(self, cpus: frozenset[int]) -> None:
        self._former_cpus = os.sched_getaffinity(0)
        if cpus == self._former_cpus:
            return
        try:
            os.sched_setaffinity(0, cpus)
        except OSError as error:
            logger.warning("Cannot bind to CPUs %s: %s", topology.format_list(cpus), error.strerror)
        else:
            self.cpus = cpus

    def _place_memory(self) -> None:
        cores = topology.allowed_cores()
        nodes = topology.nodes_of(cores)
        largest_node = max(map(len, topology.split_by_node(cores)), default=0)
        spans_nodes = len(nodes) > 1 and self.num_threads > largest_node
        if spans_nodes:
            logger.info(
                "One rank's threads span NUMA nodes %s, so much of its memory is remote. For a "
                "rank on each node, multiply tensor_parallel_size or data_parallel_size by %d",
                topology.format_list(nodes),
                len(nodes),
            )

        local_memory = nodes & topology.allowed_memory_nodes()
        should_interleave = spans_nodes and len(local_memory) > 1
        wanted = MemoryPolicy()
        if should_interleave:
            wanted = MemoryPolicy(_OUR_INTERLEAVE, local_memory)
        current = memory_policy.get_policy()
        if current == wanted or current.mode not in (memory_policy.DEFAULT, _OUR_INTERLEAVE):
            return
        try:
            memory_policy.set_policy(wanted)
        except OSError as error:
            logger.warning(
                "Cannot interleave memory over NUMA nodes (%s). In Docker, add --cap-add SYS_NICE",
                error.strerror,
            )
        else:
            self._former_policy = current


def usable_memory() -> sdk.Memory:
    """The host's memory, less that of nodes which a cpuset or `numactl --membind` rules out."""
    host = sdk.host_memory()
    nodes = topology.allowed_memory_nodes()
    policy = memory_policy.get_policy()
    if policy.is_strict:
        nodes &= policy.nodes
    if nodes == topology.nodes_with_memory():
        return host
    local = topology.memory_of(nodes)
    if not local.total:  # the nodes do not say
        return host
    return sdk.Memory(min(host.free, local.free), min(host.total, local.total))
