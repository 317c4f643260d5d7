"""What an engine turned out to be, once it has started."""

from dataclasses import dataclass, field

from manyrail.planning.kv_cache import PoolPlan
from manyrail.scheduling.encoder_cache import ImageLimits
from manyrail.scheduling.kv_cache.group import (
    PoolFactory,
    blocks_spanned,
    empty_group,
    empty_state_group,
)
from manyrail.scheduling.kv_cache.manager import KVCacheManager
from manyrail.scheduling.kv_cache.states import StateManager, num_reserved_blocks
from manyrail.sdk.block_pool import LruBlockPool
from manyrail.utils.numbers import ceil_div, format_bytes

_TYPICAL_BLOCKS_PER_SNAPSHOT = 64


@dataclass(frozen=True, kw_only=True)
class EngineInfo:
    """An engine's device, resolved settings and KV cache plan."""

    platform: str
    device: str
    weight_dtype: str
    dtype: str
    cache_dtype: str
    block_size: int
    num_blocks: int
    bytes_per_block: int
    """These two count all of a worker's layers, so their product is the most cache on any one."""
    pools: list[PoolPlan]
    """How the cache groups share that."""
    state_pool: PoolPlan | None = None
    bytes_per_state: int = 0
    enable_prefix_caching: bool
    max_model_len: int
    max_num_seqs: int
    max_num_batched_tokens: int
    max_steps_in_flight: int
    memory_bound_tokens: int
    suppliers: dict[str, list[str]]
    """Who supplies each op that the model uses."""
    not_invariant: list[str]
    """The kernels, or the transformers backend, whose results can depend on the batch."""
    rank_weight_bytes: list[int] = field(default_factory=list)
    computes_on_host: bool = False
    image_limits: ImageLimits | None = None
    no_images_reason: str = ""
    """Why the engine takes no images, if `image_limits` is None."""

    @property
    def all_pools(self) -> list[PoolPlan]:
        """In the order in which swaps number them."""
        return [*self.pools, self.state_pool] if self.state_pool else self.pools

    @property
    def takes_snapshots(self) -> bool:
        """Whether recurrent states are kept for later requests."""
        return self.state_pool is not None and self.enable_prefix_caching

    @property
    def num_cacheable_blocks(self) -> int:
        """About how many blocks of tokens the prefix cache can remember."""
        if not self.all_pools:
            return 0
        pool = self.all_pools[0]
        if self.pools:
            return self.num_blocks + pool.num_host_blocks
        return (pool.num_blocks + pool.num_host_blocks) * _TYPICAL_BLOCKS_PER_SNAPSHOT

    @property
    def max_running_seqs(self) -> int:
        """`max_num_seqs`, or fewer if the recurrent states run out first."""
        pool = self.state_pool
        if pool is None:
            return self.max_num_seqs
        num_reserved = num_reserved_blocks(pool.num_blocks) if self.takes_snapshots else 0
        return min(self.max_num_seqs, pool.num_blocks - num_reserved)

    @property
    def num_whole_contexts(self) -> int:
        """How many sequences of `max_model_len` can decode at once, if they share no prefix."""
        num_full = ceil_div(self.max_model_len, self.block_size)
        counts = [self.max_running_seqs]
        for pool in self.pools:
            num_held = blocks_spanned(pool.window, self.block_size) if pool.window else num_full
            counts.append(pool.num_blocks // min(num_held, num_full))
        return min(counts)

    def summary(self) -> str:
        """One line, for the start-up log."""
        dtypes = f"{self.weight_dtype} weights, {self.dtype} activations"
        parts = [f"{self.platform} ({self.device}): {dtypes}"]
        if self.pools:
            size = format_bytes(self.num_blocks * self.bytes_per_block)
            parts.append(
                f"{self.cache_dtype} cache of {size} = {self.num_blocks:,} blocks x "
                f"{self.block_size} tokens{self._describe_pools()}{_describe_host(self.pools[0])}"
            )
        if pool := self.state_pool:
            size = format_bytes(pool.num_blocks * self.bytes_per_state)
            parts.append(
                f"recurrent states of {size} = {pool.num_blocks:,} blocks{_describe_host(pool)}"
            )
        parts.append(f"context {self.max_model_len:,}")
        if self.image_limits:
            parts.append(f"image tiles of up to {self.image_limits.max_tile_tokens:,} tokens")
        num_seqs = self.max_running_seqs
        parts.append(
            f"up to {num_seqs} sequences and {self.max_num_batched_tokens:,} tokens a step"
        )
        return "; ".join(parts)

    def _describe_pools(self) -> str:
        if not any(pool.window for pool in self.pools):
            return ""
        shares = []
        for pool in self.pools:
            kind = f"a window of {pool.window:,}" if pool.window else "full attention"
            shares.append(f"{pool.num_blocks:,} for {kind}")
        return f" ({', '.join(dict.fromkeys(shares))})"


def new_kv_cache_manager(info: EngineInfo, new_pool: PoolFactory = LruBlockPool) -> KVCacheManager:
    """The scheduler's view of the planned cache."""
    groups = [
        empty_group(
            index, pool.num_blocks, info.block_size, pool.window, pool.num_host_blocks, new_pool
        )
        for index, pool in enumerate(info.pools)
    ]
    pool = info.state_pool
    if pool is None:
        return KVCacheManager(groups)
    states = empty_state_group(
        len(groups), pool.num_blocks, info.block_size, pool.num_host_blocks, new_pool
    )
    return KVCacheManager(groups, StateManager(states))


def _describe_host(pool: PoolPlan) -> str:
    count = pool.num_host_blocks
    return f", and {count:,} blocks in host memory" if count else ""
