"""What the hardware lane's parts do when a device misbehaves, or there are speeds to report."""

import os
import sys
import time
import warnings
from types import SimpleNamespace

import pytest
import torch

from benchmarks.gpu import conformance, sweep
from benchmarks.gpu.conformance import ListedCase, Listing, Tally
from benchmarks.gpu.context import BenchmarkContext, require_close
from benchmarks.gpu.invariance import compare
from benchmarks.gpu.job import Job
from benchmarks.gpu.profiles import summarize
from benchmarks.gpu.report import LaneReport
from benchmarks.gpu.tunables import MatmulEntry, Workload, neighbours
from benchmarks.gpu.waits import WaitCounter
from benchmarks.gpu.workers import Crash, WorkerPool
from manyrail.sdk.errors import ManyrailError
from manyrail_conformance.report import NO_MEMORY, Report, Result, read_report
from manyrail_kernels_triton.launch import LaunchConfig, Launcher

MATMUL = MatmulEntry("matmul", 2)
START = LaunchConfig(64, 64, num_warps=4, num_stages=4, block_k=64)


@pytest.fixture
def job(tmp_path):
    return Job(
        platform="cuda",
        emulated=False,
        cases=[],
        report_stem=tmp_path / "cuda",
        engine_kernel_cache=tmp_path / "kernels",
        results_file=tmp_path / "results",
        deadline=time.monotonic() + 600,
    )


def report_of(job):
    report = LaneReport(job.report_stem, "cuda", emulated=False)
    report.add("part", job.read_results(), None, 1)
    return report


class InlinePool:
    """Stands for a `WorkerPool`. `answer` gets each function's name, item and number of workers."""

    def __init__(self, answer):
        self._answer = answer

    def map(self, function, shards, num_workers):
        items = [item for shard in shards for item in shard]
        return [(item, self._answer(function.__name__, item, num_workers)) for item in items]

    def stop_workers(self):
        pass


def test_results_survive_a_kill_in_mid_line(job):
    assert job.read_results() == {}
    job.record("speeds", {"first": 1})
    job.record("speeds", {"second": 2})
    with job.results_file.open("a") as file:
        file.write('["spe')
    assert job.read_results() == {"speeds": {"first": 1, "second": 2}}


def misbehave(done, item):
    """Returns all that this worker has been given."""
    done.append(item)
    if item == "crash":
        os._exit(7)
    if item == "hang":
        time.sleep(600)
    if item == "raise":
        raise ManyrailError("illegal memory access")
    return list(done)


def test_a_crash_or_an_error_costs_one_item_and_its_worker():
    with WorkerPool(list, item_seconds=600, deadline=time.monotonic() + 600) as pool:
        results = dict(pool.map(misbehave, [["a", "b", "crash", "c"], ["raise", "d"]], 1))
        with pytest.raises(ManyrailError, match="illegal memory access"):
            pool.call(misbehave, "raise")
    assert results == {
        "a": ["a"],
        "b": ["a", "b"],
        "crash": Crash("its process exited with 7"),
        "c": ["c"],
        "raise": Crash("ManyrailError: illegal memory access"),
        "d": ["d"],
    }


def test_a_hang_holds_up_no_other_worker():
    with WorkerPool(list, item_seconds=600, deadline=time.monotonic() + 600) as pool:
        results = pool.map(misbehave, [["hang"], ["a"], ["b"]], num_workers=2)
        assert [next(results)[0], next(results)[0]] == ["a", "b"]
        results.close()


def test_a_hang_fails_at_its_own_limit_but_is_only_left_out_at_the_deadline():
    with WorkerPool(list, item_seconds=0.1, deadline=time.monotonic() + 600) as pool:
        assert dict(pool.map(misbehave, [["hang"]], 1)) == {"hang": ("it was stopped after 0 s",)}
    with WorkerPool(list, item_seconds=600, deadline=time.monotonic() + 0.1) as pool:
        assert dict(pool.map(misbehave, [["hang", "a"]], 1)) == {}


QUICK = ListedCase("attention/quick", "attention", required=True)
LARGE = ListedCase("attention/large", "attention", required=False)
EMPTY_REPORT = Report(platform="cuda", device="mock", emulated=False, scope="full", cases=[])
LISTING = Listing([QUICK, LARGE], EMPTY_REPORT, num_workers=16)


@pytest.mark.parametrize(
    ("result", "failed"),
    [
        (Result(id=QUICK.id, outcome="passed", op="attention"), False),
        (Result(id=QUICK.id, outcome="fallback", op="embedding"), False),
        (Result(id=QUICK.id, outcome="fallback", op="attention"), True),
        (Result(id=QUICK.id, outcome="failed", op="attention"), True),
        (Crash("its process exited with -11"), True),
    ],
)
def test_a_failure_a_crash_or_a_slow_fallback_fails_the_lane(job, result, failed):
    conformance.run_shards(InlinePool(lambda *_: result), [[QUICK]], Tally(job, LISTING))
    report = report_of(job)
    assert report.failed == failed
    assert (QUICK.id in report.render()) == failed


def test_a_later_part_adds_to_the_report_and_a_crowded_out_case_runs_alone(job):
    def answer(_function, case, num_workers):
        if case == LARGE and num_workers > 1:
            return Result(id=case.id, outcome="unsupported", detail=f"{NO_MEMORY}: 16 GiB")
        return Result(id=case.id, outcome="passed")

    for case, scope in ((QUICK, "quick"), (LARGE, "full")):
        tally = Tally(job, LISTING)
        assert tally.not_run()[0] == case
        conformance.run_shards(InlinePool(answer), [[case]], tally)
        assert read_report(job.report_path(".json")).scope == scope
    assert job.read_results()["conformance"]["outcomes"]["passed"] == 2


def test_a_run_without_every_quick_case_is_partial(job):
    passes = InlinePool(lambda _function, case, _workers: Result(id=case.id, outcome="passed"))
    conformance.run_shards(passes, [[LARGE]], Tally(job, LISTING))
    assert read_report(job.report_path(".json")).scope == "partial"
    assert job.read_results()["conformance"]["required_not_run"] == 1


def test_one_bit_or_a_nan_in_an_answer_is_found():
    answer = [[(5, -1.5), (9, -2.0)], [(3, -0.5), (4, -2.0)]]
    assert compare([answer], [answer]) == (True, "4 logprobs of 1 requests are equal")
    is_same, detail = compare([answer], [[answer[0], [(3, -0.5), (4, -2.0000002)]]])
    assert not is_same
    assert detail.startswith("probe 0, output token 1")
    broken = [[[(5, float("nan"))]]]
    assert not compare(broken, broken)[0]


class MockDevice:
    """A platform, with torch's sync debug mode as it behaves on a GPU."""

    device = torch.device("cuda")

    def __init__(self, monkeypatch, mode_works=True):
        self.mode = "default"
        self._mode_works = mode_works
        monkeypatch.setattr(torch.cuda, "get_sync_debug_mode", lambda: self.mode)
        monkeypatch.setattr(torch.cuda, "set_sync_debug_mode", lambda m: setattr(self, "mode", m))
        monkeypatch.setattr(torch, "zeros", lambda *_, device: SimpleNamespace(item=self.wait))

    def wait(self):
        if self.mode == "warn" and self._mode_works:
            warnings.warn("called a synchronizing CUDA operation", stacklevel=2)

    def download(self, _tensors):
        return self.wait


@pytest.mark.parametrize(
    ("downloads", "others", "mode_works", "passed", "detail"),
    [
        (3, 0, True, True, "3 waits for results in 3 steps; other waits: none"),
        (6, 0, True, False, "6 waits for results in 3 steps"),
        (3, 2, True, False, "other waits: 2 at test_hardware_parts.py:"),
        (3, 2, False, None, "cannot be seen"),
    ],
)
def test_waits_are_counted_and_traced(monkeypatch, downloads, others, mode_works, passed, detail):
    device = MockDevice(monkeypatch, mode_works)
    with WaitCounter(device).counting() as counter:
        for _ in range(downloads):
            device.download([])()
        for _ in range(others):
            device.wait()
    assert counter.verdict(3)[0] is passed
    assert detail in counter.verdict(3)[1]
    assert device.mode == "default"


def test_a_profile_divides_the_span_among_kernels_and_idleness(job):
    spans = [("matmul", 100, 30), ("attend", 130, 10), ("matmul", 160, 30), ("attend", 190, 10)]
    events = [{"name": name, "ts": start, "dur": length} for name, start, length in spans]
    job.record("profiles", {"decode": summarize(events, num_steps=2)})
    summary = report_of(job).render()
    assert "`decode`: 2 x 50 µs, idle for 20.0%." in summary
    assert "| `matmul` | 1.0 | 30.0 | 60.0% |\n| `attend` | 1.0 | 10.0 | 20.0% |" in summary
    with pytest.raises(ManyrailError, match="saw nothing"):
        summarize([], num_steps=1)


def test_a_start_is_called_cold_only_on_an_empty_cache(job):
    start = {"seconds": 61.24, "kernels_on_disk": 0, "kernels_compiled": 30}
    job.record("start_up", {"first": start, "second": start | {"kernels_on_disk": 30}})
    assert "| first | 0 (cold) | 61.2 | 30 |  |\n| second | 30 (warm) |" in report_of(job).render()


def test_a_captured_time_is_that_of_one_call(monkeypatch):
    clock = []
    ctx = BenchmarkContext.__new__(BenchmarkContext)
    ctx.job = SimpleNamespace(emulated=False)
    ctx.config = SimpleNamespace(repeats=3)
    ctx.device = torch.device("cpu")
    ctx.platform = SimpleNamespace(capture=lambda: lambda step: step)
    monkeypatch.setattr("benchmarks.gpu.context.time", SimpleNamespace(perf_counter=clock.__len__))
    assert ctx.captured_seconds(lambda: clock.append(None), num_calls=8) == 1


def test_the_sweep_climbs_past_rejected_candidates_to_a_line_for_the_table(job):
    def answer(function, candidate, num_workers):
        config = candidate.config
        if function == "vet":
            if config.block_n == 32:
                return Crash("illegal memory access")
            return "matmul spills" if config.block_m > 16 * config.num_warps else None
        assert num_workers == 1
        # Taller tiles suit a prefill, but from 256 rows on they cost a decode more than that.
        decode = 4 if config.block_m == 256 else 1
        return {"decode": decode, "prefill": config.num_warps**0.1 * 64 / config.block_m}

    climb = sweep.Climb(MATMUL, START)
    while climb.untried():
        sweep.run_round(InlinePool(answer), 16, [climb], width=None)
    assert climb.best == START._replace(block_m=128, num_warps=8)
    assert climb.rejections[START._replace(block_m=128)] == "matmul spills"
    assert climb.rejections[START._replace(block_n=32)] == "illegal memory access"

    job.record("sweep", {str(MATMUL): climb.summary()})
    line = "2: LaunchConfig(128, 64, num_warps=8, num_stages=4, block_k=64),"
    assert f"converged\n# decode: 1.00x, prefill: 1.87x\n{line}\n" in report_of(job).render()
    assert eval(f"{{{line}}}") == {2: climb.best}


def test_a_gain_within_noise_keeps_the_tables_own_entry():
    climb = sweep.Climb(MATMUL, START)
    climb.timings = {START: {"decode": 1.01}, START._replace(num_stages=3): {"decode": 1}}
    assert climb.best == START


def test_neighbours_keep_an_unset_field_and_valid_tiles():
    found = neighbours(LaunchConfig(16, 32, num_warps=4, max_registers=255))
    assert {(each.block_k, each.max_registers) for each in found} == {(0, 255)}
    assert {each.block_m for each in found} == {16, 32}
    assert {each.num_stages for each in found} == {1, 2, 3}


class MockKernel:
    def __init__(self, n_spills):
        self._compiled = SimpleNamespace(name="matmul", n_spills=n_spills)

    def __getitem__(self, _grid):
        return lambda: self._compiled


@pytest.mark.parametrize(
    ("n_spills", "value", "reason"),
    [
        (0, 1.01, None),
        (2, 1.0, "matmul spills"),
        (0, 1.1, "matmul differs from torch's by 0.1 of a row's largest"),
        (0, float("nan"), "matmul differs from torch's by nan of a row's largest"),
    ],
)
def test_a_candidate_that_spills_or_is_wrong_is_rejected(monkeypatch, n_spills, value, reason):
    def workloads(_candidate, launcher):
        def check():
            launcher.run(MockKernel(n_spills), (1,), (), {})
            require_close(torch.tensor([[1, value]]), torch.ones(1, 2), "matmul")

        return {"batch 1": Workload(check, check)}

    monkeypatch.setitem(sys.modules, "triton", SimpleNamespace(TritonError=SyntaxError))
    bench = sweep.Bench.__new__(sweep.Bench)
    bench._launcher = Launcher(None)
    bench._workloads = workloads
    entry = SimpleNamespace(table_with=lambda table, _config: table)
    assert bench.vet(sweep.Candidate(entry, START)) == reason
