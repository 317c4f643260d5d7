"""How much of this machine the process may really use, containers included."""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path

from manyrail.sdk.platform import Memory

_ROOT = Path("/")


def host_threads() -> int:
    """The least of CPU affinity, cgroup quota, physical cores and `OMP_NUM_THREADS`."""
    import psutil

    limits = [psutil.cpu_count(logical=False) or os.cpu_count() or 1, *_cpu_quotas()]
    if hasattr(os, "sched_getaffinity"):
        limits.append(len(os.sched_getaffinity(0)))
    if (asked := os.environ.get("OMP_NUM_THREADS", "")).isdecimal():
        limits.append(int(asked))
    return max(1, min(limits))


def host_memory() -> Memory:
    """Free and total memory, within every cgroup limit that applies."""
    bounds = [_machine_memory(), *_memory_limits()]
    return Memory(min(bound.free for bound in bounds), min(bound.total for bound in bounds))


def _machine_memory() -> Memory:
    try:
        import psutil
    except ImportError:  # a bare checkout on a GPU machine; the page cache then counts as used
        pages = (os.sysconf(name) for name in ("SC_AVPHYS_PAGES", "SC_PHYS_PAGES"))
        return Memory(*(count * os.sysconf("SC_PAGE_SIZE") for count in pages))
    machine = psutil.virtual_memory()
    return Memory(machine.available, machine.total)


def _cpu_quotas() -> Iterator[int]:
    for folder in _cgroups("cpu"):
        words = _read(folder, "cpu.max") or (
            _read(folder, "cpu.cfs_quota_us") + _read(folder, "cpu.cfs_period_us")
        )
        if len(words) == 2 and words[0].isdecimal():  # "max" and -1 mean no quota
            yield int(words[0]) // int(words[1])


def _memory_limits() -> Iterator[Memory]:
    for folder in _cgroups("memory"):
        limit = _read(folder, "memory.max") or _read(folder, "memory.limit_in_bytes")
        usage = _read(folder, "memory.current") or _read(folder, "memory.usage_in_bytes")
        if limit and usage and limit[0].isdecimal():
            words = _read(folder, "memory.stat")
            stat = dict(zip(words[::2], map(int, words[1::2]), strict=False))
            # The page cache counts as usage, but is given up on demand.
            reclaimable = sum(
                stat.get(f"total_{kind}", stat.get(kind, 0))
                for kind in ("inactive_file", "active_file")
            )
            yield Memory(max(0, int(limit[0]) - int(usage[0]) + reclaimable), int(limit[0]))


def _cgroups(controller: str) -> Iterator[Path]:
    """The folders of this process's cgroup and of its ancestors, in version 1 or 2."""
    for line in _read(_ROOT, "proc/self/cgroup"):
        _, _, rest = line.partition(":")
        controllers, _, path = rest.partition(":")
        if path and (not controllers or controller in controllers.split(",")):
            mount = _ROOT / "sys/fs/cgroup" / (controller if controllers else "")
            relative = Path(path.lstrip("/"))
            yield from (mount / folder for folder in (relative, *relative.parents))


def _read(folder: Path, name: str) -> list[str]:
    try:
        return (folder / name).read_text().split()
    except OSError:
        return []
