"""Threads and memory within a container's limits, on made-up cgroup trees."""

import os
from types import SimpleNamespace

import psutil
import pytest

from manyrail import LLM
from manyrail.sdk import Memory, host, host_memory, host_threads

GIB = 2**30
V2 = "0::/pod/app\n"
V1 = "5:memory:/docker/abc\n3:cpu,cpuacct:/docker/abc\n1:name=systemd:/docker/abc\n"


@pytest.fixture
def container(tmp_path, monkeypatch):
    """A machine of 32 cores with 64 hardware threads, and 48 of its 64 GiB free."""
    monkeypatch.setattr(host, "_ROOT", tmp_path)
    monkeypatch.setattr(psutil, "cpu_count", lambda logical=True: 64 if logical else 32)
    machine = SimpleNamespace(available=48 * GIB, total=64 * GIB)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: machine)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(64)), raising=False)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)

    def create(membership, files):
        tree = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
        for name, text in (tree | {"proc/self/cgroup": membership}).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")

    return create


@pytest.mark.parametrize(
    ("membership", "files", "threads"),
    [
        (V2, {}, 32),
        (V2, {"pod/app/cpu.max": "max 100000"}, 32),
        (V2, {"pod/app/cpu.max": "250000 100000"}, 2),
        (V2, {"pod/app/cpu.max": "50000 100000"}, 1),
        (V2, {"pod/app/cpu.max": "800000 100000", "pod/cpu.max": "400000 100000"}, 4),
        ("0::/", {"cpu.max": "300000 100000"}, 3),
        (V1, {"cpu/cpu.cfs_quota_us": 600000, "cpu/cpu.cfs_period_us": 100000}, 6),
        (V1, {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100000}, 32),
    ],
)
def test_threads_follow_the_quota(container, membership, files, threads):
    container(membership, files)
    assert host_threads() == threads


def test_threads_follow_affinity_and_the_environment(container, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 5, 9})
    assert host_threads() == 3
    for asked, threads in [("2", 2), ("99", 3), ("many", 3)]:
        monkeypatch.setenv("OMP_NUM_THREADS", asked)
        assert host_threads() == threads


@pytest.mark.parametrize(
    ("membership", "files", "free", "total"),
    [
        (V2, {"pod/app/memory.max": "max", "pod/app/memory.current": GIB}, 48, 64),
        (V2, {"pod/memory.max": 4 * GIB, "pod/memory.current": GIB}, 3, 4),
        (V2, {"memory.max": GIB, "memory.current": 2 * GIB}, 0, 1),
        (
            V2,
            {"memory.max": 4 * GIB, "memory.current": 3 * GIB}
            | {"memory.stat": f"anon {GIB}\ninactive_file {GIB}\nactive_file {GIB}"},
            3,
            4,
        ),
        (V1, {"memory/memory.limit_in_bytes": 8 * GIB, "memory/memory.usage_in_bytes": GIB}, 7, 8),
        (V1, {"memory/memory.limit_in_bytes": 2**63, "memory/memory.usage_in_bytes": GIB}, 48, 64),
    ],
)
def test_memory_follows_the_limit(container, membership, files, free, total):
    container(membership, files)
    assert host_memory() == Memory(free * GIB, total * GIB)


def test_the_engine_stays_within_its_container(tiny, container):
    container("0::/", {"cpu.max": "100000 100000", "memory.max": 2**25, "memory.current": 0})
    with LLM(tiny) as llm:
        info = llm._core.info
    assert info.device.endswith(" 1 thread")
    assert info.num_blocks * info.bytes_per_block < 2**24


@pytest.mark.skipif(not hasattr(os, "sched_getaffinity"), reason="affinity is Linux's")
def test_no_thread_is_pinned(tiny):
    allowed = os.sched_getaffinity(0)
    with LLM(tiny, platform_options={"cpu.threads": 2}) as llm:
        llm.generate("Hi" * 100, use_tqdm=False)
        assert os.sched_getaffinity(0) == allowed
        assert all(os.sched_getaffinity(t.id) >= allowed for t in psutil.Process().threads())
