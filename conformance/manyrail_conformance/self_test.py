"""Tests the suite: a sound plugin must pass the very cases that each broken one must fail."""

from collections.abc import Sequence
from contextlib import closing

from rich.console import Console
from rich.text import Text

from manyrail_conformance.faults import FAULTS, PLATFORM_NAME, Fault
from manyrail_conformance.report import Result
from manyrail_conformance.suite import Plan, Suite
from manyrail_conformance.target import Target


def run_self_test(seed: int = 0, faults: Sequence[Fault] = FAULTS) -> bool:
    """Prints a line for each fault, and returns whether all is well."""
    console = Console(highlight=False, soft_wrap=True)
    false_alarms = []
    for control in dict.fromkeys(fault.control for fault in faults):
        patterns = [fault.caught_by for fault in faults if fault.control == control]
        false_alarms += _failures(control, Plan(patterns=patterns, seed=seed))
    for result in false_alarms:
        line = f"the sound plugin fails {result.id}: {result.detail}"
        console.print(Text.assemble(("WRONG  ", "bold red"), line))
    num_caught = 0
    for fault in faults:
        plan = Plan(patterns=[fault.caught_by], seed=seed, stop_at_failure=True)
        failure = next(iter(_failures(fault, plan)), None)
        if failure and not failure.traceback:  # a crash would prove nothing about the check
            num_caught += 1
            console.print(
                Text.assemble(("caught ", "green"), fault.name, (f": {failure.id}", "dim"))
            )
        else:
            why = f"crashed: {failure.detail}" if failure else f"passes {fault.caught_by}"
            console.print(Text.assemble(("MISSED ", "bold red"), f"{fault.name}: {why}"))
    console.print(f"{num_caught} of {len(faults)} faults caught, {len(false_alarms)} false alarms")
    return num_caught == len(faults) and not false_alarms


def _failures(fault: Fault, plan: Plan) -> list[Result]:
    target = Target(PLATFORM_NAME, plugin=fault.plugin())
    with closing(target.platform):
        return [result for result in Suite(target, plan).run().cases if result.outcome == "failed"]
