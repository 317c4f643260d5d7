"""Ranks' cores and memory on made-up sysfs trees, and the real system calls on this machine."""

import logging
import os
import sys
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch

from manyrail import LLM, sdk
from manyrail.config.placement import Placement
from manyrail.discovery import discover
from manyrail.sdk.errors import ManyrailError
from manyrail.worker.platform import open_platform
from manyrail_platforms.cpu import memory_policy, shares, topology
from manyrail_platforms.cpu.memory_policy import MemoryPolicy
from manyrail_platforms.cpu.topology import format_list, parse_list
from tests.parallel.processes import start
from tests.support.compare import greedy, random_prompt

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="affinity and NUMA are Linux's")

GIB = 2**30
INTERLEAVE = memory_policy.INTERLEAVE | memory_policy.STATIC_NODES
TWO_NODES = ["0-7", "8-15"]
FOUR_NODES = ["0-3", "4-7", "8-11", "12-15"]


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Makes a machine with 6 of 8 GiB free on each node. Returns its thread's CPUs and policy."""
    thread = SimpleNamespace()
    monkeypatch.setattr(topology, "_ROOT", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(thread.cpus))
    monkeypatch.setattr(os, "sched_setaffinity", lambda _, cpus: vars(thread).update(cpus=cpus))
    monkeypatch.setattr(memory_policy, "get_policy", lambda: thread.policy)
    monkeypatch.setattr(memory_policy, "set_policy", lambda new: vars(thread).update(policy=new))
    monkeypatch.setattr(shares, "host_threads", lambda: min(thread.quota, len(thread.cpus)))
    monkeypatch.setattr("torch.set_num_threads", lambda _: None)

    def write(name, text):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")

    def create(nodes, smt=False, cpuset=None, memoryless=(), mems="0-63", quota=1000):
        """With `smt`, CPU `i + 100` is the sibling of CPU `i`."""
        system = "sys/devices/system"
        with_memory = set(range(len(nodes))) - set(memoryless)
        write(f"{system}/node/online", format_list(range(len(nodes))))
        write(f"{system}/node/has_memory", format_list(with_memory))
        write("proc/self/status", f"Name:\tpython\nMems_allowed_list:\t{mems}")
        all_cpus = set()
        for node, cores in enumerate(nodes):
            cpus = set()
            for core in parse_list(cores) if cores else ():
                siblings = {core, core + 100} if smt else {core}
                cpus |= siblings
                for cpu in siblings:
                    write(
                        f"{system}/cpu/cpu{cpu}/topology/thread_siblings_list",
                        format_list(siblings),
                    )
            write(f"{system}/node/node{node}/cpulist", format_list(cpus))
            sizes = {"MemTotal": 8, "MemFree": 4, "Active(anon)": 2, "Inactive(file)": 2}
            lines = [f"Node {node} {key}:   {gib << 20} kB" for key, gib in sizes.items()]
            write(f"{system}/node/node{node}/meminfo", "\n".join(lines))
            all_cpus |= cpus
        memory = sdk.Memory(6 * GIB * len(with_memory), 8 * GIB * len(with_memory))
        monkeypatch.setattr(sdk, "host_memory", lambda: memory)
        thread.cpus = parse_list(cpuset) if cpuset else all_cpus
        thread.policy = MemoryPolicy()
        thread.quota = quota
        return thread

    return create


def open_rank(rank=0, num_ranks=1, **options):
    plugins = discover()
    placement = Placement(local_rank=rank, local_world_size=num_ranks)
    return open_platform(plugins, plugins.platforms["cpu"], {"cpu": options}, placement)[0]


def placed(thread, num_ranks, **options):
    """Each rank's threads and CPUs, as in `4@0-3`."""
    results = []
    for rank in range(num_ranks):
        platform = open_rank(rank, num_ranks, **options)
        num_threads = platform.describe().split()[1]
        results.append(f"{num_threads}@{format_list(thread.cpus)}")
        platform.close()
    return " ".join(results)


@pytest.mark.parametrize(
    ("nodes", "traits", "expected"),
    [
        (TWO_NODES, {}, "8@0-7 8@8-15"),
        (TWO_NODES, {}, "4@0-3 4@4-7 4@8-11 4@12-15"),
        (TWO_NODES, {}, "5@0-4 5@5-9 6@10-15"),
        (FOUR_NODES, {}, "8@0-7 8@8-15"),
        (["0,2,4,6", "1,3,5,7"], {}, "4@0,2,4,6 4@1,3,5,7"),
        (TWO_NODES, {"smt": True}, "8@0-7,100-107 8@8-15,108-115"),
        (TWO_NODES, {"smt": True, "cpuset": "0-3,100-103"}, "4@0-3,100-103"),
        (TWO_NODES, {"smt": True, "cpuset": "0-3,100"}, "2@0-1,100 2@2-3"),
        (TWO_NODES, {"cpuset": "2-15"}, "6@2-7 8@8-15"),
        (
            TWO_NODES,
            {"cpuset": "0-9"},
            "5@0-4 5@5-9",
        ),  # a rank of two cores would hold up the other
        (TWO_NODES, {"cpuset": "0-1"}, "1@0-1 1@0-1 1@0-1"),
        (["0-7", "", "8-15", ""], {}, "8@0-7 8@8-15"),
        (FOUR_NODES, {"memoryless": [1, 3]}, "4@0-3 4@4-7 4@8-11 4@12-15"),
        (TWO_NODES, {}, "16@0-15"),
    ],
)
def test_ranks_divide_the_cores(machine, nodes, traits, expected):
    assert placed(machine(nodes, **traits), len(expected.split())) == expected


def test_a_server_that_leaves_cores_for_others_keeps_only_to_nodes(machine):
    assert placed(machine(TWO_NODES), 4, threads=2) == "2@0-7 2@0-7 2@8-15 2@8-15"
    assert placed(machine(TWO_NODES, quota=6), 2) == "3@0-7 3@8-15"
    assert placed(machine(["0-15"], quota=6), 2) == "3@0-15 3@0-15"
    assert placed(machine(TWO_NODES), 1, threads=2) == "2@0-15"


def test_without_sysfs_each_cpu_is_a_core(machine, monkeypatch, tmp_path):
    thread = machine(TWO_NODES, cpuset="0-3")
    monkeypatch.setattr(topology, "_ROOT", tmp_path / "missing")
    assert placed(thread, 2) == "2@0-1 2@2-3"


def test_the_option_overrides(machine):
    thread = machine(TWO_NODES, smt=True)
    assert placed(thread, 2, bind="12-15,112|0-1") == "4@12-15,112 2@0-1"
    assert placed(thread, 1, bind="4-6") == "3@4-6"
    assert placed(thread, 2, bind="nobind") == "8@0-15,100-115 8@0-15,100-115"
    open_rank(bind="nobind")
    assert thread.policy == MemoryPolicy()


@pytest.mark.parametrize(
    ("bind", "num_ranks", "message"),
    [
        ("all", 1, "must be auto, nobind or each process's CPUs"),
        ("3-1", 1, "must be auto"),
        ("0-3|", 2, "must be auto"),
        ("0-99999999999", 1, "must be auto"),
        ("0-3", 2, "for each rank on this machine: 2, not 1"),
        ("0-3|4-7", 1, "for each rank on this machine: 1, not 2"),
        ("14-17|0-3", 2, "lists CPUs 16-17, but this process may use only 0-15"),
    ],
)
def test_a_bad_option_is_refused(machine, bind, num_ranks, message):
    machine(TWO_NODES)
    with pytest.raises(sdk.PlatformError, match=rf"cpu\.bind .*{message}"):
        open_rank(num_ranks - 1, num_ranks, bind=bind)


@pytest.mark.parametrize(
    ("nodes", "traits", "rank", "num_ranks", "interleaved"),
    [
        (TWO_NODES, {}, 0, 1, {0, 1}),
        (TWO_NODES, {}, 1, 2, None),
        (TWO_NODES, {"quota": 8}, 0, 1, None),  # the threads fit one node
        (TWO_NODES, {"mems": "1"}, 0, 1, None),
        (FOUR_NODES, {}, 1, 2, {2, 3}),
        (FOUR_NODES, {"memoryless": [1]}, 0, 1, {0, 2, 3}),
        (["0-7", "8-15", ""], {}, 0, 1, {0, 1}),
    ],
)
def test_a_rank_on_several_nodes_interleaves(machine, nodes, traits, rank, num_ranks, interleaved):
    thread = machine(nodes, **traits)
    platform = open_rank(rank, num_ranks)
    assert thread.policy == ((INTERLEAVE, interleaved) if interleaved else MemoryPolicy())
    platform.close()
    assert thread.policy == MemoryPolicy()


def test_the_users_policy_stays_but_not_one_inherited_from_an_engine(machine):
    thread = machine(FOUR_NODES)
    thread.policy = users = MemoryPolicy(memory_policy.INTERLEAVE, frozenset({0, 3}))
    open_rank()
    assert thread.policy == users
    thread.policy = MemoryPolicy(INTERLEAVE, frozenset({0, 1}))
    open_rank(3, 4)
    assert thread.policy == MemoryPolicy()


def test_a_rank_on_several_nodes_gets_a_hint_and_survives_a_refusal(machine, monkeypatch, caplog):
    def refuse(_):
        raise PermissionError(1, "Operation not permitted")

    machine(FOUR_NODES)
    monkeypatch.setattr(memory_policy, "set_policy", refuse)
    monkeypatch.setattr(logging.getLogger("manyrail"), "propagate", True)
    with caplog.at_level(logging.INFO, "manyrail"):
        open_rank(0, 4).close()
        assert not caplog.text
        assert "16 threads" in open_rank().describe()
    assert "tensor_parallel_size or data_parallel_size by 4" in caplog.text
    assert "Cannot interleave memory over NUMA nodes (Operation not permitted)" in caplog.text


def test_the_budget_counts_only_nodes_that_may_be_used(machine, monkeypatch):
    monkeypatch.setattr("manyrail_platforms.cpu.platform._private_bytes", lambda: 0)
    machine(FOUR_NODES)
    assert open_rank(0, 4).memory() == (6 * GIB, 8 * GIB)
    machine(FOUR_NODES, mems="0-1")
    assert open_rank(0, 4).memory() == (3 * GIB, 4 * GIB)
    machine(FOUR_NODES).policy = MemoryPolicy(memory_policy.BIND, frozenset({2}))
    assert open_rank().memory() == (6 * GIB, 8 * GIB)


@pytest.mark.parametrize(
    ("options", "settings", "message"),
    [
        ({"isa": "mmx"}, {}, "cpu.isa"),
        ({}, {"attention_backend": "absent"}, "attention_backend"),
        ({}, {"num_kv_blocks": 2, "max_model_len": 128}, "max_model_len"),
    ],
    ids=["opening", "loading", "planning"],
)
def test_a_failed_start_leaves_the_thread_as_it_was(machine, tiny, options, settings, message):
    thread = machine(["0", "1", "2"])
    with pytest.raises(ManyrailError, match=message):
        LLM(tiny, platform_options={"cpu": options | {"bind": "0-1"}}, **settings)
    assert (thread.cpus, thread.policy) == ({0, 1, 2}, MemoryPolicy())


def test_a_pool_that_already_runs_is_bound_and_released():
    allowed = os.sched_getaffinity(0)
    if len(allowed) < 2:
        pytest.skip("it needs two CPUs")
    cpu = min(allowed)

    def num_bound_threads():
        torch.ones(1 << 20).sum()
        return sum(os.sched_getaffinity(each.id) == {cpu} for each in psutil.Process().threads())

    former_threads = torch.get_num_threads()
    torch.set_num_threads(2)
    before = num_bound_threads()
    platform = open_rank(bind=str(cpu), threads=2)
    during = num_bound_threads()
    platform.close()
    after = num_bound_threads()
    torch.set_num_threads(former_threads)
    assert (during - before, after - before) == (2, 0)


def test_linux_takes_the_policy():
    nodes = topology.allowed_memory_nodes()
    former = memory_policy.get_policy()
    try:
        memory_policy.set_policy(MemoryPolicy(INTERLEAVE, nodes))
    except OSError as error:
        pytest.skip(f"no memory policies here: {error}")
    try:
        assert memory_policy.get_policy() == (INTERLEAVE, nodes)
        maps = Path("/proc/thread-self/numa_maps").read_text()
    finally:
        memory_policy.set_policy(former)
    assert f"interleave=static:{format_list(nodes)}" in maps


@pytest.mark.slow
def test_two_real_ranks_get_their_own_cores_beside_a_draft_model(tiny, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    if not 2 <= len(topology.allowed_cores()) <= sdk.host_threads():
        pytest.skip("it needs two cores, and no quota")
    allowed = os.sched_getaffinity(0)
    drafts = {"model": str(tiny), "num_speculative_tokens": 2}
    llm, ranks = start(tiny, 2, speculative_config=drafts)
    with llm:
        (result,) = llm.generate(random_prompt(9, 0), greedy(4), use_tqdm=False)
        first, second = (os.sched_getaffinity(rank.pid) for rank in ranks)
        assert os.sched_getaffinity(0) == allowed
    assert len(result.outputs[0].token_ids) == 4
    assert first.isdisjoint(second)
    assert first | second == allowed
