"""Builds the scheduler's view of a planned cache."""

from manyrail.engine.info import EngineInfo
from manyrail.scheduling.block_pool import LruBlockPool
from manyrail.scheduling.cache import CacheManager
from manyrail.scheduling.groups import CacheGroup


def empty_cache(info: EngineInfo) -> CacheManager:
    return CacheManager(
        [CacheGroup(LruBlockPool(p.num_blocks), info.block_size, p.window) for p in info.pools]
    )
