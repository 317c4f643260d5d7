"""The cases of an encoder's attention. Each check's docstring describes its cases in reports."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from manyrail import sdk
from manyrail.planning.resolve import widens_bfloat16
from manyrail_conformance.cases.attention.encoder_runner import EncoderConfig, EncoderRunner
from manyrail_conformance.cases.large_caches import NUM_FAR_ROWS, check_replays, fit_lengths
from manyrail_conformance.harness.case import Case
from manyrail_conformance.harness.context import CaseContext

_MIXED = (37, 1, 70, 2, 19)
_TILE_SIZES = (16, 32, 64, 128, 256, 512)


def cases(capabilities: sdk.Capabilities) -> Iterator[Case]:
    bases = [EncoderConfig(dtype=dtype) for dtype in capabilities.dtypes]
    if widens_bfloat16(capabilities):
        bases.append(EncoderConfig(dtype="float32", allow_bfloat16=True))
    for base in bases:
        yield from _tiny_cases(base, quick=base is bases[0])
        yield from _shape_cases(base)
        yield from _score_cases(base)
        yield from _batch_cases(base)
        if not base.allow_bfloat16:
            for case in _large_cases(base, quick=base is bases[0]):
                yield replace(case, large=True)


def _case(
    name: str, check: Callable[..., None], config: EncoderConfig, quick: bool = False, **kwargs: Any
) -> Case:
    dtypes = f"{config.dtype}-rounded" if config.allow_bfloat16 else config.dtype
    return Case(
        f"attention/encoder/{name}/{dtypes}",
        partial(check, config=config, **kwargs),
        op=sdk.EncoderAttention.name,
        quick=quick,
    )


def _tiny_cases(base: EncoderConfig, quick: bool) -> Iterator[Case]:
    """Steps that are small enough for `--quick` in an emulator."""
    yield _case("mixed/tiny", _values, replace(base, head_size=72), quick, lengths=(21, 0, 3))
    local = replace(base, num_kv_heads=1, head_size=32, max_distance=5, bias_reach=3)
    yield _case("mixed/tiny_local", _values, local, quick, lengths=(2, 21))


def _shape_cases(base: EncoderConfig) -> Iterator[Case]:
    for size in _TILE_SIZES:
        yield _case(f"lengths/{size}", _values, base, lengths=(size + 1, size - 1, size))
    yield _case("lengths/short", _values, base, lengths=[1 + 7 * index % 15 for index in range(70)])
    one_head = replace(base, num_heads=1, num_kv_heads=1)
    yield _case("long/full", _values, one_head, lengths=(3, 2100))
    yield _case("long/local", _values, replace(one_head, max_distance=64), lengths=(3, 4200))
    for size in (12, 32, 72, 80, 128, 256):
        yield _case(f"sizes/head{size}", _values, replace(base, head_size=size))
    for num_heads, num_kv_heads in ((12, 12), (3, 1), (6, 2), (16, 8)):
        config = replace(base, num_heads=num_heads, num_kv_heads=num_kv_heads, head_size=32)
        yield _case(f"heads/{num_heads}-over-{num_kv_heads}", _values, config)


def _score_cases(base: EncoderConfig) -> Iterator[Case]:
    for distance in (0, 1, 15, 16, 63, 64, 65, 128, 1000):
        config = replace(base, max_distance=distance)
        lengths = (2, min(distance, 100) + 2, 270)
        yield _case(f"max_distance/{distance}", _max_distance, config, lengths=lengths)
    for reach in (0, 5, 128, 512):
        config = replace(base, num_heads=4, bias_reach=reach)
        yield _case(f"relative_bias/{reach}", _relative_bias, config)
    yield _case("relative_bias/local", _relative_bias, replace(base, bias_reach=9, max_distance=40))
    yield _case("scale/flat", _scale, replace(base, scale_factor=0.3))
    yield _case("scale/sharp", _scale, replace(base, scale_factor=40.0))
    yield _case("scale/negative", _negative_scores, base)


def _batch_cases(base: EncoderConfig) -> Iterator[Case]:
    yield _case("layouts", _layouts, replace(base, num_heads=4))
    yield _case("empty", _empty, base)
    yield _case("steps", _steps, base)
    configs = {
        "full": base,
        "head72": replace(base, head_size=72),
        "local": replace(base, num_kv_heads=1, max_distance=20, bias_reach=9),
    }
    for name, config in configs.items():
        yield _case(f"isolation/{name}", _isolation, config)
        yield _case(f"invariance/{name}", _invariance, config)


def _large_cases(base: EncoderConfig, quick: bool) -> Iterator[Case]:
    base = replace(base, num_heads=1, num_kv_heads=1, head_size=32)
    yield _case("large/tokens/8300-in-one", _large, base, quick, lengths=[3, 8300])
    local = replace(base, max_distance=64, bias_reach=40)
    yield _case("large/tokens/33k-in-one", _large, local, quick, lengths=[33_000])
    crowd = [1 + 37 * index % 63 for index in range(1100)]
    yield _case("large/sequences/1100", _large, base, quick, lengths=crowd)
    for distance in (512, 2048):
        config = replace(base, max_distance=distance, bias_reach=distance // 2 + 9)
        lengths = [distance + 700]
        yield _case(f"large/max_distance/{distance}", _large, config, quick, lengths=lengths)
    for num_heads, num_kv_heads in ((72, 72), (72, 1)):
        config = replace(base, num_heads=num_heads, num_kv_heads=num_kv_heads, bias_reach=9)
        name = f"large/heads/{num_heads}-over-{num_kv_heads}"
        yield _case(name, _large, config, quick, lengths=[70])
    yield _case("large/far_rows", _far_rows, base)
    yield _case("large/serving/300", _serving, base, num_replays=300)


def _large(ctx: CaseContext, config: EncoderConfig, lengths: Sequence[int]) -> None:
    """Sampled queries are right, among many tokens, sequences or heads."""
    _values(ctx, config, [new for _, new in fit_lengths(ctx, [(0, new) for new in lengths])])


def _far_rows(ctx: CaseContext, config: EncoderConfig) -> None:
    """The last tokens' inputs lie more than 2**31 elements after the first's."""
    encoder = EncoderRunner(ctx, config)
    sequences = encoder.make_sequences([NUM_FAR_ROWS // 4] * 4)
    encoder.check(sequences[-1:], encoder.run(sequences, "far")[-1:])


def _serving(ctx: CaseContext, config: EncoderConfig, num_replays: int) -> None:
    """Nothing goes stale or leaks over many calls, as batches grow and shrink."""
    encoder = EncoderRunner(ctx, config)
    batches = ((9, 4), (4, 9), (9, 4), (2,), (40, 1, 7))
    replays = [encoder.replay(encoder.make_sequences(lengths)) for lengths in batches]
    check_replays(ctx, replays, num_replays)


def _values(ctx: CaseContext, config: EncoderConfig, lengths: Sequence[int] = _MIXED) -> None:
    """Each query sees all of its own sequence and nothing else, and the inputs stay as they are."""
    encoder = EncoderRunner(ctx, config)
    sequences = encoder.make_sequences(lengths)
    encoder.check(sequences, encoder.run(sequences))


def _max_distance(ctx: CaseContext, config: EncoderConfig, lengths: Sequence[int]) -> None:
    """A query sees exactly the keys within `max_distance` of it, on either side."""
    _values(ctx, config, lengths)


def _relative_bias(ctx: CaseContext, config: EncoderConfig) -> None:
    """Each query head's bias follows the signed distance, and its ends serve all beyond them."""
    _values(ctx, config, (4, 150, 11))


def _scale(ctx: CaseContext, config: EncoderConfig) -> None:
    """The spec's scale is used, and scores beyond the range of `exp` do not overflow."""
    _values(ctx, config)


def _negative_scores(ctx: CaseContext, config: EncoderConfig) -> None:
    """A query whose every score underflows `exp` still gets a softmax of its own keys."""
    encoder = EncoderRunner(ctx, config)
    sequences = encoder.make_sequences(_MIXED)
    for query, key, _ in map(encoder.split, sequences):
        key[..., 0] = 32
        query[..., 0] = -4 / config.spec().scale
    encoder.check(sequences, encoder.run(sequences))


def _layouts(ctx: CaseContext, config: EncoderConfig) -> None:
    """Queries, keys and values may each have a stride of their own."""
    encoder = EncoderRunner(ctx, config)
    sequences = encoder.make_sequences(_MIXED)
    encoder.check(sequences, encoder.run(sequences, "dense"))
    encoder.check(sequences, encoder.run(sequences, "rotated"))


def _empty(ctx: CaseContext, config: EncoderConfig) -> None:
    """Empty sequences may come first, last and between others, or be all that a batch has."""
    encoder = EncoderRunner(ctx, config)
    encoder.run(encoder.make_sequences((0, 0)), num_padding_tokens=3)
    sequences = encoder.make_sequences((0, 0, 16, 0, 35, 0, 0, 1, 0))
    encoder.check(sequences, encoder.run(sequences))


def _steps(ctx: CaseContext, config: EncoderConfig) -> None:
    """One kernel serves batches of the same shape but other lengths, and then a larger one."""
    encoder = EncoderRunner(ctx, config)
    for lengths in ((30, 10), (7, 33), (90, 5, 45)):
        sequences = encoder.make_sequences(lengths)
        encoder.check(sequences, encoder.run(sequences))


def _isolation(ctx: CaseContext, config: EncoderConfig) -> None:
    """NaN in the sequences on both sides, in padding and in an earlier call reaches no output."""
    encoder = EncoderRunner(ctx, config)
    sequences = encoder.make_sequences((90, 37, 3, 1, 20, 70))
    for sequence in sequences[::2]:
        sequence.fill_(torch.nan)
    encoder.run(sequences[::2])
    outputs = encoder.run(sequences, num_padding_tokens=11)
    encoder.check(sequences[1::2], outputs[1::2])


def _invariance(ctx: CaseContext, config: EncoderConfig) -> None:
    """Declared invariant: a sequence has the same bits alone, and anywhere in any batch."""
    encoder = EncoderRunner(ctx, config)
    ctx.require_declared("invariant")
    sequences = encoder.make_sequences((5, 300, 1, 70, 17))
    batched = encoder.run(sequences)
    reordered = encoder.run(sequences[::-1], num_padding_tokens=9)[::-1]
    for sequence, *outputs in zip(sequences, batched, reordered, strict=True):
        (alone,) = encoder.run([sequence], "dense")
        for output in outputs:
            ctx.expect_equal(f"{len(sequence)} tokens in a batch", output, alone)
