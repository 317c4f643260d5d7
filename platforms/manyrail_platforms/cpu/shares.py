"""Decides which CPUs, and how many threads, each of an engine's processes gets on one machine."""

from typing import NamedTuple

from manyrail.sdk import PlatformError, host_threads
from manyrail_platforms.cpu import topology
from manyrail_platforms.cpu.topology import Core

AUTO = "auto"
NOBIND = "nobind"


class Share(NamedTuple):
    """One process's `cpu.bind` and `cpu.threads`."""

    bind: str
    threads: int


def default_threads() -> int:
    """One thread for each physical core, within the process's limits."""
    num_cores = len(topology.allowed_cores())
    return min(host_threads(), num_cores) if num_cores else host_threads()


def share_of(bind: str, threads: int | None, local_rank: int, num_processes: int) -> Share:
    """The share of one process. Shares are equal, since ranks run at the pace of the slowest."""
    cores = topology.allowed_cores()
    num_threads = default_threads()
    even_threads = max(1, num_threads // num_processes) if threads is None else threads
    if bind == NOBIND or (bind == AUTO and len(cores) < num_processes):
        return Share(bind, even_threads)

    fills_machine = threads is None and num_threads == len(cores)
    if bind == AUTO:
        cpus = _automatic_cpus(cores, local_rank, num_processes, fills_machine)
    else:
        cpus = listed_cpus(bind, num_processes)[local_rank]
    num_cores = sum(1 for core in cores if core.cpus & cpus)
    if threads is None:
        threads = num_cores if fills_machine else min(num_cores, even_threads)
    return Share(topology.format_list(cpus), threads)


def listed_cpus(bind: str, num_processes: int) -> list[frozenset[int]]:
    """Reads `cpu.bind`'s lists, of which there must be one for each process."""
    try:
        lists = [topology.parse_list(part) for part in bind.split("|")]
    except ValueError:
        raise PlatformError(
            f"cpu.bind must be {AUTO}, {NOBIND} or each process's CPUs, "
            f"as in '0-31|32-63', not {bind!r}"
        ) from None
    if len(lists) != num_processes:
        raise PlatformError(
            f"cpu.bind needs a list of CPUs for each rank on this machine: "
            f"{num_processes}, not {len(lists)}"
        )
    allowed = topology.cpus_of(topology.allowed_cores())
    if not allowed:
        raise PlatformError("cpu.bind can list CPUs only on Linux")
    if outside := frozenset().union(*lists) - allowed:
        raise PlatformError(
            f"cpu.bind lists CPUs {topology.format_list(outside)}, "
            f"but this process may use only {topology.format_list(allowed)}"
        )
    return lists


def _automatic_cpus(
    cores: list[Core], local_rank: int, num_processes: int, fills_machine: bool
) -> frozenset[int]:
    own = topology.divide(cores, num_processes)[local_rank]
    if fills_machine:
        return topology.cpus_of(own)
    # Another server may have the rest of the machine, and would choose the same cores. So a rank
    # keeps only to its nodes, within which the system finds the idle ones.
    nodes = topology.nodes_of(own)
    return topology.cpus_of(core for core in cores if core.node in nodes)
