"""Keeps one tenant's burst from delaying the others, or from flushing their cached prompts."""

from manyrail import sdk
from manyrail_fair_share.block_pool import FrequencyBlockPool
from manyrail_fair_share.scheduler import FairShareScheduler

MANYRAIL_CONTRACT = 1


@sdk.hookimpl
def manyrail_schedulers() -> dict[str, type[sdk.Scheduler]]:
    return {"fair_share": FairShareScheduler}


@sdk.hookimpl
def manyrail_block_pools() -> dict[str, type[sdk.BlockPool]]:
    return {"frequency": FrequencyBlockPool}
