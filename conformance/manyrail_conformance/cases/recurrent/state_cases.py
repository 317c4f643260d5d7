"""Pairs the checks of a state cache with each op's variants and dtypes."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from manyrail import sdk
from manyrail_conformance.cases.recurrent import checks, large_checks
from manyrail_conformance.cases.recurrent.config import (
    ConvConfig,
    DeltaRuleConfig,
    PoolConfig,
    ScanConfig,
    StateConfig,
)
from manyrail_conformance.harness.case import Case

_conv = partial(sdk.CausalConvSpec, 2)
_delta_rule = partial(sdk.GatedDeltaRuleSpec, 2)
_scan = partial(sdk.Mamba2ScanSpec, 2)
_pool = partial(sdk.GatedPoolSpec, 2)

_MANDATORY = (checks.check_nan_in_unused_blocks, checks.check_no_targets)
_OFFSETS = {"2GiB": 2**31, "4GiB": 2**32, "8GiB": 2**33, "16GiB": 2**34}
_NUM_LAYERS = 130


@dataclass(frozen=True)
class _Variants:
    """The specs with which an op is tested, by their names in case ids."""

    config_class: Callable[[Any, str], StateConfig]
    main: Mapping[str, sdk.StateSpec]
    """Each is likely to have a code path of its own, and so gets every check of a step."""
    odd: Mapping[str, sdk.StateSpec]
    """Other options, and sizes that no vector width or tile divides."""
    models: Mapping[str, sdk.StateSpec]
    widest: Mapping[str, sdk.StateSpec]
    """More heads or features than any model has."""
    longest_chunk: int = 16_500
    """Shorter where a token costs more on the reference, which takes them in turn."""


_OPS = (
    _Variants(
        ConvConfig,
        main={"4-silu": _conv(72, 4, "silu"), "3-dilated": _conv(40, 3, dilation=3)},
        odd={
            "2": _conv(13, 2),
            "3": _conv(203, 3),
            "5-silu-dilated": _conv(131, 5, "silu", dilation=2),
            "9-silu": _conv(64, 9, "silu"),
            "3-narrow": _conv(6, 3),
        },
        models={
            "4-silu-8192": _conv(8192, 4, "silu"),
            "3-2048": _conv(2048, 3),
            "4-silu-dilated-10240": _conv(10_240, 4, "silu", dilation=3),
        },
        widest={"4-silu-66000": _conv(66_000, 4, "silu")},
        longest_chunk=33_000,
    ),
    _Variants(
        DeltaRuleConfig,
        main={
            "grouped": _delta_rule(2, 4, 32, 16),
            "by_channel": _delta_rule(2, 2, 16, 32, decays_by_channel=True),
        },
        odd={
            "3-9x13x7": _delta_rule(3, 9, 13, 7),
            "1-2x40x72": _delta_rule(1, 2, 40, 72),
            "bounded": _delta_rule(2, 4, 16, 16, min_log_decay=-2.5),
            "by_channel-bounded": _delta_rule(2, 6, 24, 40, True, min_log_decay=-5.0),
        },
        models={
            "16-32x128x128": _delta_rule(16, 32, 128, 128),
            "6-6x96x192": _delta_rule(6, 6, 96, 192),
            "by_channel-32x128x128": _delta_rule(32, 32, 128, 128, decays_by_channel=True),
        },
        widest={
            "16-272x16x16": _delta_rule(16, 272, 16, 16),
            "16-80x128x128": _delta_rule(16, 80, 128, 128),
            "by_channel-136x16x16": _delta_rule(136, 136, 16, 16, decays_by_channel=True),
        },
    ),
    _Variants(
        ScanConfig,
        main={"grouped": _scan(4, 16, 2, 32)},
        odd={
            "3-9x7x13": _scan(9, 7, 3, 13),
            "3-3x40x72": _scan(3, 40, 3, 72),
            "limits": _scan(6, 16, 1, 16, min_step=0.02, max_step=0.3),
        },
        models={
            "8-64x64x128": _scan(64, 64, 8, 128, min_step=0.001),
            "1-24x64x128": _scan(24, 64, 1, 128),
            "1-8x128x256": _scan(8, 128, 1, 256),
        },
        widest={"8-136x64x128": _scan(136, 64, 8, 128), "34-272x16x16": _scan(272, 16, 34, 16)},
    ),
    _Variants(
        PoolConfig,
        main={"span4": _pool(72, 4), "span4-overlaps": _pool(40, 4, overlaps=True)},
        odd={
            "span7": _pool(13, 7),
            "span1": _pool(16, 1),
            "span3-overlaps": _pool(203, 3, overlaps=True),
            "span128-overlaps": _pool(24, 128, overlaps=True),
        },
        models={
            "span16-128": _pool(128, 16),
            "span4-overlaps-512": _pool(512, 4, overlaps=True),
            "span128-512": _pool(512, 128),
        },
        widest={"span4-overlaps-4200": _pool(4200, 4, overlaps=True)},
        longest_chunk=4200,
    ),
)


def cases(capabilities: sdk.Capabilities) -> Iterator[Case]:
    for op in _OPS:
        for dtype in capabilities.dtypes:
            yield from _step_cases(op, dtype, quick=dtype == capabilities.dtypes[0])
        yield from _cache_cases(op, capabilities.dtypes[0])
        # The state is float32 in any dtype, and the tolerance for outputs is tightest in it.
        yield from _length_cases(op, "float32" if "float32" in capabilities.dtypes else dtype)
        yield from (replace(case, large=True) for case in _large_cases(op, capabilities.dtypes[0]))


def _step_cases(op: _Variants, dtype: str, quick: bool) -> Iterator[Case]:
    for name, spec in op.main.items():
        config = op.config_class(spec, dtype)
        yield replace(_case(checks.check_tiny, name, config), quick=quick)
        for check in (
            checks.check_mixed,
            checks.check_decodes,
            checks.check_nan_in_unused_blocks,
            checks.check_shared_source,
            checks.check_targets,
            checks.check_no_targets,
            checks.check_steps,
            checks.check_extremes,
            checks.check_isolation,
            checks.check_padding,
            checks.check_capture,
            checks.check_invariance,
        ):
            yield _case(check, name, config)
    for name, spec in op.odd.items():
        for check in (checks.check_mixed, checks.check_extremes):
            yield _case(check, name, op.config_class(spec, dtype))
    for name, spec in op.models.items():
        yield _case(checks.check_sizes, name, op.config_class(replace(spec, num_layers=1), dtype))


def _length_cases(op: _Variants, dtype: str) -> Iterator[Case]:
    for name, spec in op.main.items():
        config = op.config_class(replace(spec, num_layers=1), dtype)
        for boundary in (16, 64, 128):
            yield _case(checks.check_lengths, f"{name}-{boundary}", config, boundary=boundary)
        yield _case(checks.check_long, name, config)


def _cache_cases(op: _Variants, dtype: str) -> Iterator[Case]:
    name, spec = next(iter(op.main.items()))
    config = op.config_class(replace(spec, num_layers=3), dtype)
    for check in (checks.check_export, checks.check_copy, checks.check_bytes_per_block):
        yield replace(_case(check, name, config), quick=True)
    yield _case(checks.check_reallocation, name, config)

    # With one layer, a block's offset is the same in any layout.
    config = op.config_class(replace(next(iter(op.odd.values())), num_layers=1), dtype)
    yield _case(checks.check_high_blocks, "65536", config, first_block=2**16)
    for name, offset in _OFFSETS.items():
        case = _case(checks.check_high_offsets, name, config, offset=offset)
        yield replace(case, large=True, quick=name == "8GiB")


def _large_cases(op: _Variants, dtype: str) -> Iterator[Case]:
    name, spec = next(iter(op.main.items()))
    config = op.config_class(replace(spec, num_layers=1), dtype)
    deep = op.config_class(replace(spec, num_layers=_NUM_LAYERS), dtype)
    quick = [
        _case(large_checks.check_busy, f"{name}-1100", config, num_seqs=1100),
        _case(large_checks.check_many_blocks, f"{name}-1100", config, num_blocks=1100),
        _case(large_checks.check_extent, f"{name}-{_NUM_LAYERS}-layers", deep),
    ]
    for variant, wide_spec in op.widest.items():
        wide = op.config_class(replace(wide_spec, num_layers=1), dtype)
        quick.append(_case(large_checks.check_extent, variant, wide))
    yield from (replace(case, quick=True) for case in quick)

    for variant, main_spec in op.main.items():
        main = op.config_class(replace(main_spec, num_layers=1), dtype)
        yield _case(large_checks.check_busy_targets, f"{variant}-270", main, num_seqs=270)
    yield _case(large_checks.check_serving, f"{name}-1100", config, num_replays=1100)
    yield _case(large_checks.check_far_rows, name, config)
    longest = op.longest_chunk
    yield _case(large_checks.check_long_chunk, f"{name}-{longest}", config, num_tokens=longest)


def _case(check: Callable[..., None], variant: str, config: StateConfig, **kwargs: Any) -> Case:
    op = config.contract.name
    return Case(
        f"recurrent/{op}/{check.__name__.removeprefix('check_')}/{variant}/{config.dtype}",
        partial(check, config=config, **kwargs),
        op=op,
        quick=False,
        mandatory=check in _MANDATORY,
    )
