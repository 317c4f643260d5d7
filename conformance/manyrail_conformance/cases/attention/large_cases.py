"""The sizes of real models and busy servers, and those past each integer width, crossed."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from manyrail import sdk
from manyrail.planning.resolve import EIGHT_BIT_CACHES, default_cache_dtype
from manyrail_conformance.cases.attention import checks, large_checks
from manyrail_conformance.cases.attention.bidirectional_cases import BidirectionalConfig
from manyrail_conformance.cases.attention.common_cases import allows_bfloat16, make_case
from manyrail_conformance.cases.attention.config import CacheConfig
from manyrail_conformance.cases.attention.indexer_config import (
    BlockIndexerConfig,
    PooledIndexerConfig,
    TokenIndexerConfig,
)
from manyrail_conformance.cases.attention.kv_config import (
    AttentionConfig,
    SharedKVConfig,
    SinksConfig,
    SparseConfig,
)
from manyrail_conformance.cases.attention.latent_config import LatentConfig
from manyrail_conformance.cases.attention.multi_query_config import MultiQueryConfig
from manyrail_conformance.cases.attention.paged_cache import Lengths
from manyrail_conformance.harness.case import Case

_MILLION = 2**20 + 4100
_GIB = 2**30
_NUM_LAYERS = 130
_HIGH_PRIOR = 9.0  # about a needle's score


def _crowd(num_seqs: int, num_new: int = 1) -> list[tuple[int, int]]:
    """Short sequences, with up to `num_new` new tokens each."""
    return [(37 * index % 101, num_new - index % (num_new // 4 + 1)) for index in range(num_seqs)]


def _beyond(context: int, num_new: int = 1) -> tuple[int, int]:
    """A sequence that is a few percent longer than `context`."""
    return (context + context // 16 + 5, num_new)


_LONG_DECODES = [[(40, 1), (_MILLION, 1)]]
_LONG_CHUNKS = [[(2**15 - 3, 6), (2**16 - 1, 1), (2**16 - 2, 4), _beyond(2**17, 3)]]
_MANY_SEQUENCES = [[*_crowd(1050), *_crowd(50, 9), _beyond(2**13)]]
_MIXED = [[*_crowd(20), (0, 19), _beyond(2**12, 3)]]


def cases(capabilities: sdk.Capabilities) -> Iterator[Case]:
    for dtype in capabilities.dtypes:
        common: dict[str, Any] = {
            "dtype": dtype,
            "cache_dtype": default_cache_dtype(dtype, capabilities),
            "block_size": capabilities.block_sizes[0],
        }
        narrow: dict[str, Any] = dict(
            common, head_size=_head_size(capabilities, 32), num_kv_heads=1
        )
        base = AttentionConfig(**narrow)
        families = (
            _context_cases(base),
            _window_cases(base),
            _step_cases(base),
            _model_cases(capabilities, base),
            _declared_cases(capabilities, base),
            _lifetime_cases(base),
            _feature_cases(narrow),
            _latent_cases(LatentConfig(latent_size=32, rope_size=8, **common)),
            _multi_query_cases(MultiQueryConfig(head_size=32, prior_mean=_HIGH_PRIOR, **common)),
            _indexer_cases(common),
        )
        for case in (case for family in families for case in family):
            yield replace(case, quick=case.quick and dtype == capabilities.dtypes[0])
        if dtype == capabilities.dtypes[0]:  # tables and selections are the same in any
            yield from _handover_cases(common, narrow)
            yield from _cluster_cases(common, narrow)


def _head_size(capabilities: sdk.Capabilities, wanted: int) -> int:
    """The nearest that the platform has."""
    return min(capabilities.head_sizes or [wanted], key=lambda size: abs(size - wanted))


def _case(
    name: str, check: Callable[..., None], config: CacheConfig, quick: bool = False, **kwargs: Any
) -> Case:
    return replace(make_case(f"large/{name}", check, config, quick, **kwargs), large=True)


def _steps(name: str, config: CacheConfig, steps: Sequence[Lengths], quick: bool = False) -> Case:
    return _case(name, large_checks.check_large_steps, config, quick, steps=steps)


def _offsets(config: CacheConfig, gibibytes: int, quick: bool = False) -> Case:
    """A layer that is a little larger than this."""
    layer_bytes = gibibytes * _GIB * 65 // 64
    name = f"offsets/{gibibytes}GiB"
    return _case(name, large_checks.check_offsets, config, quick, layer_bytes=layer_bytes)


def _serving(config: CacheConfig, num_steps: int, num_replays: int, quick: bool = False) -> Case:
    name = f"serving/{num_replays}"
    check = large_checks.check_serving
    return _case(name, check, config, quick, num_steps=num_steps, num_replays=num_replays)


def _cache_cases(config: CacheConfig, quick: bool = False) -> Iterator[Case]:
    """What every kind of cache gets."""
    yield _offsets(config, 8, quick=True)
    # With a power of two, an offset that wraps lands on the same block of another layer.
    five_layers = replace(config, num_layers=5)
    yield _case("offsets/5x2GiB", large_checks.check_offsets, five_layers, layer_bytes=2 * _GIB)
    yield _case("transfers/4200", large_checks.check_many_blocks, config, quick, num_blocks=4200)
    yield _case("far_rows", large_checks.check_far_rows, replace(config, num_heads=2), quick)
    deep = replace(config, num_layers=_NUM_LAYERS)
    yield _steps(f"layers/{_NUM_LAYERS}", deep, [[(20, 2)]], quick)


def _reader_cases(config: CacheConfig, quick: bool = False) -> Iterator[Case]:
    """What every other way to read a cache gets."""
    yield _steps("context/1M", config, _LONG_DECODES, quick)
    yield _steps("sequences/1100", config, _MANY_SEQUENCES, quick)


def _context_cases(base: AttentionConfig) -> Iterator[Case]:
    yield _steps("context/1M", base, _LONG_DECODES, quick=True)
    yield _steps("context/chunks", base, _LONG_CHUNKS, quick=True)
    yield _steps("context/prefill", replace(base, num_heads=2), [[_beyond(2**16, 130)]], quick=True)
    yield _case("context/flat", large_checks.check_flat, base, quick=True)
    capped = replace(base, num_heads=8, soft_cap=30.0)
    yield _steps("context/soft_cap", capped, [[_beyond(2**16), _beyond(2**13, 5)]], quick=True)
    for cap in (30, 50):  # real ones, which only large scores reach
        config = replace(base, soft_cap=float(cap), scale_factor=40.0)
        yield make_case(f"soft_cap/{cap}", checks.check_soft_cap, config, quick=True)


def _window_cases(base: AttentionConfig) -> Iterator[Case]:
    """Sequences that just fill a window, that have just left it, and that are far longer."""
    for window in (128, 1024, 2048, 4096, 4099, 2**15, 2**17):
        decodes = [(window - 1, 1), (window, 1), (_MILLION, 1)]
        chunks = [(window - 2, 4), (window - 1, 2), (2**16 + window, 3)]
        steps = [decodes, chunks] if window < 2**17 else [decodes[1:]]
        quick = window > 128
        yield _steps(f"window/{window}", replace(base, num_heads=8, window=window), steps, quick)
    capped = replace(base, num_heads=2, window=4096, soft_cap=50.0)
    yield _steps("window/4096-soft_cap", capped, [[*_crowd(260), _beyond(2**16, 600)]], quick=True)


def _step_cases(base: AttentionConfig) -> Iterator[Case]:
    one_head = replace(base, num_heads=1)
    yield _steps("sequences/1100", base, _MANY_SEQUENCES, quick=True)
    yield _steps("sequences/4200-decodes", replace(base, num_heads=16), [_crowd(4200)])
    # Their lengths add up to more than 2**24, and their tables to 2**20 entries.
    far = [(2**16 + 37 * index, 1) for index in range(270)]
    yield _steps("sequences/270-long", replace(base, window=600), [far], quick=True)
    shared = [(4200 + cached, new) for cached, new in _crowd(270)]
    yield _case("sequences/270-shared", large_checks.check_long_prefix, base, lengths=shared)
    yield _steps("tokens/4200-in-one", one_head, [[(30, 1), (0, 4200)]], quick=True)
    yield _steps("tokens/8300-in-one", one_head, [[(100, 8300)]], quick=True)
    yield _steps("tokens/66k-in-one", replace(one_head, window=128), [[(900, 66_000)]])
    yield _steps("tokens/66k", replace(base, num_heads=2), [_crowd(540, 140)], quick=True)


def _model_cases(capabilities: sdk.Capabilities, base: AttentionConfig) -> Iterator[Case]:
    """Heads as real models have them, at thousands of keys."""
    shapes = (
        (96, 8, 128, None),
        (64, 4, 192, None),
        (32, 16, 256, 1024),
        (16, 1, 512, None),
        (71, 1, 64, None),
        (128, 1, 32, 2048),
        (128, 128, 32, 300),
        (40, 40, 32, None),
    )
    for num_heads, num_kv_heads, head_size, window in shapes:
        config = replace(
            base,
            num_heads=num_heads,
            num_kv_heads=num_kv_heads,
            head_size=_head_size(capabilities, head_size),
            window=window,
        )
        name = f"heads/{num_heads}-over-{num_kv_heads}x{config.head_size}"
        steps = [[(30, 1), (0, 2), _beyond(2**12, 2)]]
        yield _steps(name, config, steps, quick=True)


def _declared_cases(capabilities: sdk.Capabilities, base: AttentionConfig) -> Iterator[Case]:
    """Every other cache dtype, block size and head size, since each may have its own kernel."""
    base = replace(base, num_heads=8, num_kv_heads=2)
    steps = [[*_crowd(140), _beyond(2**13, 4), _beyond(2**16)]]
    others = [name for name in capabilities.cache_dtypes if name != base.cache_dtype]
    configs = [replace(base, cache_dtype=name) for name in others]
    if allows_bfloat16(capabilities, base):
        configs.append(replace(base, allow_bfloat16=True))
    for config in configs:
        yield _steps("mixed", config, steps, quick=config.cache_dtype == "int8")
        yield _steps("window/4096", replace(config, window=4096), [[(_MILLION, 2)]])
        yield _offsets(config, 8)
        if config.cache_dtype in EIGHT_BIT_CACHES:  # which have kernels of their own to write
            yield _steps("tokens/8300", replace(config, num_heads=2), [_crowd(70, 140)])
    for block_size in capabilities.block_sizes[1:]:
        config = replace(base, block_size=block_size)
        yield _steps(f"declared/block{block_size}", config, [[(0, 300), _beyond(2**16)]])
    for head_size in capabilities.head_sizes or (64, 128, 256):
        config = replace(base, num_kv_heads=1, head_size=head_size)
        yield _steps(f"declared/head{head_size}", config, [[_beyond(2**15, 2)]], quick=True)


def _lifetime_cases(base: AttentionConfig) -> Iterator[Case]:
    yield from _cache_cases(base, quick=True)
    for gibibytes in (2, 4, 16):
        yield _offsets(base, gibibytes, quick=True)
    yield _serving(base, num_steps=18, num_replays=1100, quick=True)
    yield _serving(replace(base, window=100), num_steps=72, num_replays=4200)
    yield _case("capture", large_checks.check_long_capture, base, quick=True)
    lengths = [*_crowd(300), _beyond(2**16, 9)]
    yield _case("invariance", large_checks.check_large_invariance, base, True, lengths=lengths)


def _feature_cases(narrow: dict[str, Any]) -> Iterator[Case]:
    sinks = SinksConfig(max_sink=_HIGH_PRIOR + 3, **narrow)
    yield _steps("context/chunks", sinks, _LONG_CHUNKS, quick=True)
    real = replace(sinks, num_heads=128, num_kv_heads=8, window=128)
    yield _steps("heads/128-over-8", real, [[*_crowd(40), (_MILLION, 3)]], quick=True)
    yield _steps(f"layers/{_NUM_LAYERS}", replace(sinks, num_layers=_NUM_LAYERS), [[(20, 2)]])

    sparse = SparseConfig(top_k=16, span=128, **narrow)
    yield from _reader_cases(sparse, quick=True)
    yield _offsets(sparse, 8)
    short_spans = replace(sparse, num_heads=64, num_kv_heads=4, top_k=2048, span=4)
    yield _steps("top2048-span4", short_spans, [[_beyond(2**14, 2)]], quick=True)

    shared = SharedKVConfig(num_layers=2, window=1024, **narrow)
    yield _steps("mixed", shared, [[*_crowd(270), _beyond(2**16, 3)]])

    images = BidirectionalConfig(runs=[(300, 1120), (7, 2300)], num_heads=2, **narrow)
    yield _steps("spans/2300", images, [[(0, 3800)]], quick=True)
    windowed = replace(images, window=1024)
    yield _steps("window/1024", windowed, [[*_crowd(270), _beyond(2**17, 1500)]])


def _latent_cases(dense: LatentConfig) -> Iterator[Case]:
    sparse = replace(dense, group="attention/sparse_latent", top_k=2048)
    yield from _cache_cases(dense)
    yield _case("context/flat", large_checks.check_flat, dense)
    yield _steps("tokens/33k", replace(dense, num_heads=2), [_crowd(270, 140)])
    yield _serving(dense, num_steps=6, num_replays=300)
    yield _case("capture", large_checks.check_long_capture, dense)
    yield from _reader_cases(dense, quick=True)
    yield _steps("context/1M", sparse, _LONG_DECODES)
    yield _steps("sequences/1100", replace(sparse, top_k=40), _MANY_SEQUENCES)
    yield _offsets(sparse, 8)
    for config in (dense, sparse):
        real = replace(config, num_heads=128, latent_size=512, rope_size=64)
        yield _steps("heads/128x512", real, [[(30, 1), _beyond(2**13, 2)]], quick=True)


def _multi_query_cases(base: MultiQueryConfig) -> Iterator[Case]:
    window = replace(base, group=f"{base.group}/window", window=128, prior="sinks")
    pooled = replace(base, group=f"{base.group}/pooled", tokens_per_entry=128)
    sparse = replace(base, group=f"{base.group}/sparse_pooled", tokens_per_entry=4, top_k=1024)
    yield from _cache_cases(window)
    yield _steps("window/4096", replace(window, window=4096), [[(4095, 3), (_MILLION, 2)]], True)
    yield _steps("tokens/8300-in-one", replace(window, num_heads=1), [[(900, 8300)]])
    yield _serving(window, num_steps=6, num_replays=300)
    yield _steps("context/1M", pooled, _LONG_DECODES, quick=True)
    yield _offsets(pooled, 2)  # its blocks are so small that float32 cannot hold their ids
    flat = replace(pooled, tokens_per_entry=1, prior="none")
    yield _case("context/flat", large_checks.check_flat, flat)
    yield from _reader_cases(sparse)
    real = replace(sparse, num_heads=128, head_size=512)
    yield _steps("heads/128x512", real, [[(30, 1), _beyond(2**14, 2)]], quick=True)


def _indexer_cases(common: dict[str, Any]) -> Iterator[Case]:
    tokens = TokenIndexerConfig(top_k=2048, **common)
    spans = BlockIndexerConfig(top_k=16, span=128, **common)
    for config in (tokens, spans):
        yield from _cache_cases(replace(config, top_k=12))
        yield _steps("context/1M", config, _LONG_DECODES)
        yield _steps("context/chunks", config, [[(2**15 - 2, 3), _beyond(2**16, 2)]], quick=True)
    few = (replace(tokens, top_k=12), replace(spans, top_k=3, span=4))
    for config in few:
        yield _steps("sequences/1100", config, _MANY_SEQUENCES, quick=True)
        yield _steps("tokens/8300", replace(config, num_heads=2), [_crowd(70, 140)])
    yield _serving(few[0], num_steps=6, num_replays=300)
    yield _steps("top2048", replace(tokens, num_heads=2), [[(2100, 1), (1800, 700)]], quick=True)
    yield _steps("heads/64x128", replace(tokens, num_heads=64, head_size=128), _MIXED)
    pooled = PooledIndexerConfig(top_k=1024, **common)
    yield _steps("context/1M", pooled, _LONG_DECODES, quick=True)


def _handover_cases(common: dict[str, Any], narrow: dict[str, Any]) -> Iterator[Case]:
    lengths = [_beyond(2**12), _beyond(2**14), _beyond(2**12 + 2**10)]
    plain = AttentionConfig(**narrow)
    others = (
        SparseConfig(top_k=16, span=128, **narrow),
        LatentConfig(latent_size=32, rope_size=8, **common),
        _sparse_latent(common),
        MultiQueryConfig(group="attention/multi_query/window", head_size=32, window=4096, **common),
        _sparse_pooled(common),
        TokenIndexerConfig(top_k=2048, **common),
        PooledIndexerConfig(top_k=512, **common),
        BlockIndexerConfig(top_k=16, span=128, **common),
    )
    check = large_checks.check_handovers
    yield _case("handovers/full", check, plain, quick=True, lengths=lengths)
    yield _case("handovers/window", check, replace(plain, window=4096), lengths=lengths)
    for config in others:
        yield _case("handovers", check, config, lengths=lengths)


def _cluster_cases(common: dict[str, Any], narrow: dict[str, Any]) -> Iterator[Case]:
    configs = (
        ("top16", SparseConfig(top_k=16, span=128, **narrow)),
        ("top2048", SparseConfig(top_k=2048, span=4, **narrow)),
        ("top2048", _sparse_latent(common)),
        ("top1024", _sparse_pooled(common)),
        ("top2048", TokenIndexerConfig(top_k=2048, signed_weights=False, **common)),
        ("top1024", PooledIndexerConfig(top_k=1024, signed_weights=False, **common)),
        ("top16", BlockIndexerConfig(top_k=16, span=128, **common)),
        ("top2048", BlockIndexerConfig(top_k=2048, span=4, **common)),
    )
    lengths = [_beyond(2**14, 2), _beyond(2**15)]
    for name, config in configs:
        yield _case(f"clusters/{name}", large_checks.check_clusters, config, lengths=lengths)


def _sparse_latent(common: dict[str, Any]) -> LatentConfig:
    group = "attention/sparse_latent"
    return LatentConfig(group=group, latent_size=32, rope_size=8, top_k=2048, **common)


def _sparse_pooled(common: dict[str, Any]) -> MultiQueryConfig:
    group = "attention/multi_query/sparse_pooled"
    return MultiQueryConfig(group=group, head_size=32, tokens_per_entry=4, top_k=1024, **common)
