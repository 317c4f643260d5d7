"""The suite checks the scheduler and the block pool that the command names."""

from manyrail import sdk

FAULTS = "manyrail_conformance.faults.scheduling"


class Idle(sdk.Scheduler):
    def schedule(self):
        pass


def test_a_named_scheduler_is_checked_and_reported(conformance):
    name = f"{FAULTS}.NeverPreempts"
    cases = ["--case", "scheduling/no_leak/plain", "--case", "scheduling/no_leak/images"]
    run = conformance("--platform", "reference", "--scheduler-cls", name, *cases)

    assert run.code == 1
    assert run.report["scheduling"] == {"scheduler_cls": name}
    stalled, undeclared = run.cases.values()
    assert "NeverPreempts schedules nothing" in stalled["detail"]
    assert f"--scheduler-cls {name}" in stalled["repeat"]
    assert undeclared["outcome"] == "unsupported"


def test_a_named_pool_is_checked(conformance):
    flags = ["--platform", "reference", "--case", "scheduling/no_double_use/plain"]
    assert conformance(*flags).code == 0
    (case,) = conformance(*flags, "--block-pool-cls", f"{FAULTS}.StaleHashes").cases.values()
    assert "finds other content" in case["detail"]
    assert "unknown block_pool_cls 'lfu'" in conformance(*flags, "--block-pool-cls", "lfu").error


def test_the_engine_level_runs_under_a_named_scheduler(conformance):
    flags = ["--platform", "reference", "--case", "engine/oracle/llama/float32"]
    (case,) = conformance(*flags, "--scheduler-cls", f"{__name__}.Idle").cases.values()
    assert "Idle schedules nothing" in case["detail"]
