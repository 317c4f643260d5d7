"""The cases that every op with a paged cache has."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from manyrail import sdk
from manyrail.planning.resolve import EIGHT_BIT_CACHES, widens_bfloat16
from manyrail_conformance.cases.attention import checks
from manyrail_conformance.cases.attention.config import CacheConfig
from manyrail_conformance.harness.case import Case

_MAX_QUICK_LENGTH = 256
_MAX_PREFILL_LENGTH = 512

MANY_DECODES = [(7 * index % 90, 2 if index % 3 == 2 else 1) for index in range(70)]


def make_case(
    name: str, check: Callable[..., None], config: CacheConfig, quick: bool = False, **kwargs: Any
) -> Case:
    dtypes = config.dtype
    if config.cache_dtype != config.dtype:
        dtypes += f"-{config.cache_dtype}"
    if config.allow_bfloat16:
        dtypes += "-rounded"
    return Case(
        f"{config.group}/{name}/{dtypes}",
        partial(check, config=config, **kwargs),
        op=config.contract.name,
        quick=quick,
        mandatory=check in (checks.check_nan_in_unused_slots, checks.check_writes),
    )


def length_cases(
    base: CacheConfig, boundaries: Iterable[int], quick: bool = False
) -> Iterator[Case]:
    """Decodes, later chunks and prefills that end around each likely tile or block boundary."""
    for boundary in sorted(boundaries):
        around = (boundary - 1, boundary, boundary + 1)
        steps = {
            "decode": [(length - 1, 1) for length in around],
            "chunk": [(boundary - 1, 2), (boundary, 5), (boundary - 7, 7), (boundary + 1, 18)],
        }
        steps["chunk"].append((boundary - 2, 4))  # the least of a tile that needs a causal mask
        if boundary <= _MAX_PREFILL_LENGTH:
            steps["prefill"] = [(0, length) for length in around]
        is_quick = quick and boundary <= _MAX_QUICK_LENGTH
        for kind, lengths in steps.items():
            name = f"lengths/{kind}-{boundary}"
            yield make_case(name, checks.check_lengths, base, is_quick, lengths=lengths)


def tiny_case(capabilities: sdk.Capabilities, base: CacheConfig) -> Case:
    """A step that is small enough for `--quick` in an emulator."""
    quick = base.dtype == capabilities.dtypes[0]
    return make_case("mixed/tiny", checks.check_mixed, base, quick, lengths=[(40, 1), (30, 3)])


def common_cases(capabilities: sdk.Capabilities, base: CacheConfig) -> Iterator[Case]:
    """Every kind of step on `base`, and a few with each other cache dtype and block size."""
    yield tiny_case(capabilities, base)
    yield from length_cases(base, {64, 128, 1024})
    yield make_case("mixed/many", checks.check_mixed, base, lengths=MANY_DECODES)
    yield make_case("isolation", checks.check_isolation, base)
    yield make_case("shared_prefix", checks.check_shared_prefix, base)
    yield make_case("shared_decodes", checks.check_shared_decodes, base)
    yield make_case("high_slots", checks.check_high_slots, base)

    two_layers = replace(base, num_layers=2)
    yield make_case("steps", checks.check_steps, two_layers)
    yield make_case("padding", checks.check_padding, base)
    yield make_case("capture", checks.check_capture, two_layers)
    yield make_case("reallocation", checks.check_reallocation, two_layers)

    for cache_dtype in dict.fromkeys([base.cache_dtype, *capabilities.cache_dtypes]):
        if cache_dtype != "int8" or base.contract is sdk.Attention:
            yield from _cache_dtype_cases(replace(two_layers, cache_dtype=cache_dtype))
    if allows_bfloat16(capabilities, base):
        yield from _cache_dtype_cases(replace(two_layers, allow_bfloat16=True))
    for block_size in capabilities.block_sizes:
        config = replace(base, block_size=block_size)
        yield make_case(f"declared/block{block_size}", checks.check_declared, config)


def read_cases(capabilities: sdk.Capabilities, base: CacheConfig) -> Iterator[Case]:
    """Fewer than `common_cases`, for another way to read a cache that has all of those."""
    yield tiny_case(capabilities, base)
    yield from length_cases(base, {128, 1024})
    for check in (
        checks.check_nan_in_unused_slots,
        checks.check_isolation,
        checks.check_padding,
        checks.check_capture,
        checks.check_invariance,
    ):
        yield make_case(check.__name__.removeprefix("check_"), check, base)


def allows_bfloat16(capabilities: sdk.Capabilities, config: CacheConfig) -> bool:
    """Whether an engine may build this kernel with `allow_bfloat16`."""
    dtypes = (config.dtype, config.cache_dtype)
    return widens_bfloat16(capabilities) and dtypes == ("float32", "bfloat16")


def _cache_dtype_cases(config: CacheConfig) -> Iterator[Case]:
    yield make_case("mixed/few", checks.check_mixed, config)
    yield make_case("nan_in_unused_slots", checks.check_nan_in_unused_slots, config)
    yield make_case("invariance", checks.check_invariance, replace(config, num_layers=1))
    yield make_case("writes", checks.check_writes, config)
    yield make_case("export", checks.check_export, config)
    yield make_case("copy", checks.check_copy, config)
    yield make_case("bytes_per_block", checks.check_bytes_per_block, config)
    if config.cache_dtype in EIGHT_BIT_CACHES:
        yield make_case("extreme_heads", checks.check_extreme_heads, config)
    if config.cache_dtype == "float16" and config.dtype != "float16":
        yield make_case("saturation", checks.check_saturation, config)
