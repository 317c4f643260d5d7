"""The cores and NUMA nodes that this process may use, as Linux's sysfs describes them."""

import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain, groupby
from pathlib import Path

from manyrail.sdk import Memory

_ROOT = Path("/")
_MAX_CPUS = 1 << 16
_FREE_MEMORY_KEYS = ("MemFree", "Active(file)", "Inactive(file)", "SReclaimable")
# Ranks keep to node boundaries unless that leaves one with less than this part of an even share.
_MIN_PART_OF_EVEN_SHARE = 0.75


@dataclass(frozen=True)
class Core:
    """A physical core, with those of its hardware threads that this process may use."""

    node: int
    cpus: frozenset[int]


def allowed_cores() -> list[Core]:
    """The cores within the calling thread's affinity, by node. Empty on other systems than Linux.

    The kernel keeps the affinity within the cgroup's cpuset.
    """
    if not hasattr(os, "sched_getaffinity"):
        return []
    allowed = os.sched_getaffinity(0)
    node_of = {
        cpu: node
        for node in _read_list("node/online")
        for cpu in _read_list(f"node/node{node}/cpulist")
    }
    cores = set()
    for cpu in allowed:
        siblings = _read_list(f"cpu/cpu{cpu}/topology/thread_siblings_list") | {cpu}
        cores.add(Core(node_of.get(cpu, 0), siblings & allowed))
    return sorted(cores, key=lambda core: (core.node, min(core.cpus)))


def cpus_of(cores: Iterable[Core]) -> frozenset[int]:
    return frozenset(cpu for core in cores for cpu in core.cpus)


def nodes_of(cores: Iterable[Core]) -> frozenset[int]:
    return frozenset(core.node for core in cores)


def split_by_node(cores: Sequence[Core]) -> list[list[Core]]:
    return [list(group) for _, group in groupby(cores, lambda core: core.node)]


def divide(cores: Sequence[Core], num_shares: int) -> list[list[Core]]:
    """Divides all the cores: into whole nodes, or parts of one node, where the numbers allow."""
    nodes = split_by_node(cores)
    if num_shares % len(nodes) == 0:
        shares = [part for node in nodes for part in _slices(node, num_shares // len(nodes))]
    elif len(nodes) % num_shares == 0:
        step = len(nodes) // num_shares
        shares = [list(chain(*nodes[i : i + step])) for i in range(0, len(nodes), step)]
    else:
        return _slices(cores, num_shares)
    is_balanced = min(map(len, shares)) >= _MIN_PART_OF_EVEN_SHARE * (len(cores) // num_shares)
    return shares if is_balanced else _slices(cores, num_shares)


def nodes_with_memory() -> frozenset[int]:
    return _read_list("node/has_memory")


def allowed_memory_nodes() -> frozenset[int]:
    """The nodes that have memory, within the cgroup's cpuset."""
    match = re.search(r"^Mems_allowed_list:\s*(\S+)", _read("proc/self/status"), re.MULTILINE)
    return nodes_with_memory() & parse_list(match[1]) if match else nodes_with_memory()


def memory_of(nodes: Iterable[int]) -> Memory:
    """These nodes' memory. What the kernel can reclaim counts as free."""
    free_kib = 0
    total_kib = 0
    for node in nodes:
        meminfo = _read(f"sys/devices/system/node/node{node}/meminfo")
        sizes = {key: int(kib) for key, kib in re.findall(r"(\S+):\s+(\d+) kB", meminfo)}
        free_kib += sum(sizes.get(key, 0) for key in _FREE_MEMORY_KEYS)
        total_kib += sizes.get("MemTotal", 0)
    return Memory(free_kib << 10, total_kib << 10)


def parse_list(text: str) -> frozenset[int]:
    """Reads Linux's notation for CPUs and nodes, as in `0-3,8`. Raises ValueError."""
    numbers: set[int] = set()
    for part in text.split(","):
        first, dash, last = part.partition("-")
        start = int(first)
        end = int(last) if dash else start
        if not start <= end < _MAX_CPUS:
            raise ValueError(part)
        numbers.update(range(start, end + 1))
    return frozenset(numbers)


def format_list(numbers: Iterable[int]) -> str:
    parts = []
    # Within a run of consecutive numbers, each is equally far from its index.
    for _, run in groupby(enumerate(sorted(numbers)), lambda pair: pair[1] - pair[0]):
        first, *rest = (number for _, number in run)
        parts.append(f"{first}-{rest[-1]}" if rest else str(first))
    return ",".join(parts)


def _slices(cores: Sequence[Core], count: int) -> list[list[Core]]:
    size = len(cores)
    return [list(cores[size * i // count : size * (i + 1) // count]) for i in range(count)]


def _read_list(name: str) -> frozenset[int]:
    text = _read(f"sys/devices/system/{name}").strip()
    return parse_list(text) if text else frozenset()


def _read(name: str) -> str:
    try:
        return (_ROOT / name).read_text()
    except OSError:
        return ""
