"""Chooses the launches to compile for a target, since all on every target would take too long."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch

from lanes.compiling.cases import COMMON_CASES, Case
from lanes.compiling.launches import Launch, record, specializations
from lanes.compiling.targets import Target


class Job(NamedTuple):
    """Names one launch, which itself cannot be sent to another process."""

    target: Target
    case: Case
    specialization: str

    def launch(self) -> Launch:
        """Also activates the target."""
        return _launches(self.target, self.case)[self.specialization]


def choose_jobs(target: Target, cases: Iterable[Case], exhaustive: bool) -> Iterator[Job]:
    """Every target gets each kernel, and each tile of 16-bit attention, at least once."""
    chosen = set()
    covered = set()
    for case in cases:
        is_float32 = case.dtype == torch.float32
        if is_float32 and (case.head_size or 0) > target.max_float32_head_size:
            continue
        is_whole = exhaustive or _gets_every_launch(target, case)
        # A case's last launches are those of a full batch, which take the most registers.
        for specialization, launch in reversed(_launches(target, case).items()):
            name = launch.kernel.__name__
            has_own_tile = name.startswith("attend") and not is_float32
            subject = (name, launch.tile if has_own_tile else None)
            if specialization not in chosen and (is_whole or subject not in covered):
                chosen.add(specialization)
                covered |= {subject, (name, None)}
                yield Job(target, case, specialization)


def _gets_every_launch(target: Target, case: Case) -> bool:
    if target.borrowed_table or target.is_sampled:
        return False
    has_slow_compiler = target.backend == "xpu"
    return case in COMMON_CASES or not (target.is_variant or has_slow_compiler)


def _launches(target: Target, case: Case) -> dict[str, Launch]:
    target.activate()
    return specializations(record(target, case), target)
