"""The cases of `attend_bidirectional`, in which the tokens of a span see one another."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import cycle, pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from manyrail import sdk
from manyrail.planning.resolve import default_cache_dtype
from manyrail_conformance.cases.attention import checks
from manyrail_conformance.cases.attention.common_cases import (
    allows_bfloat16,
    length_cases,
    make_case,
    tiny_case,
)
from manyrail_conformance.cases.attention.config import LayerInputs
from manyrail_conformance.cases.attention.kv_config import AttentionConfig
from manyrail_conformance.cases.attention.paged_cache import CacheUnderTest, make_step
from manyrail_conformance.cases.attention.sequences import Chunk
from manyrail_conformance.cases.head_sizes import head_sizes
from manyrail_conformance.harness.assertions import NotDeclared
from manyrail_conformance.harness.case import Case
from manyrail_conformance.harness.context import CaseContext


@dataclass(frozen=True, kw_only=True)
class BidirectionalConfig(AttentionConfig):
    """Attention over sequences in which causal text and bidirectional spans take turns."""

    group: str = "attention/bidirectional"
    runs: Sequence[tuple[int, int]] = ((3, 21), (0, 2), (2, 14), (9, 70))
    """The lengths of some text and of the span after it, repeated to a sequence's end."""
    max_lookahead: int = 2**20
    """If a span is longer than this, its queries see different numbers of keys."""

    def build(self, ctx: CaseContext) -> Any:
        kernel = super().build(ctx)
        if "bidirectional" not in kernel.features:
            raise NotDeclared("the kernel does not declare bidirectional")
        return kernel

    def read(self, kernel: sdk.Attention, layer: int, inputs: LayerInputs) -> Tensor:
        if inputs.key_ends is None:
            return super().read(kernel, layer, inputs)
        (query,) = inputs.queries
        return kernel.attend_bidirectional(layer, query, inputs.key_ends)

    def key_ends(self, ctx: CaseContext, length: int) -> np.ndarray:
        causal = np.arange(length) + 1
        key_ends = causal.copy()
        runs = cycle(self.runs)
        end = 0
        while end < length:
            text_length, span_length = next(runs)
            start = end + text_length
            end = start + min(span_length, ctx.max_step_tokens)
            key_ends[start:end] = min(end, length)
        return key_ends.clip(max=causal + self.max_lookahead)


def cases(capabilities: sdk.Capabilities) -> Iterator[Case]:
    for dtype in capabilities.dtypes:
        base = BidirectionalConfig(
            dtype=dtype,
            cache_dtype=default_cache_dtype(dtype, capabilities),
            block_size=capabilities.block_sizes[0],
            head_size=head_sizes(capabilities)[0],
        )
        yield tiny_case(capabilities, base)
        yield from _shape_cases(capabilities, base)
        configs = [base]
        if allows_bfloat16(capabilities, base):
            configs.append(replace(base, allow_bfloat16=True))
        for config in configs:
            yield from _mask_cases(config)
        others = (name for name in capabilities.cache_dtypes if name != base.cache_dtype)
        for config in (*configs, *(replace(base, cache_dtype=name) for name in others)):
            yield make_case("nan_in_unused_slots", checks.check_nan_in_unused_slots, config)
            yield make_case("causal_queries/full", _causal_queries, config)


def _shape_cases(capabilities: sdk.Capabilities, base: BidirectionalConfig) -> Iterator[Case]:
    yield from length_cases(base, {128, 1024})
    yield make_case("steps", checks.check_steps, replace(base, num_layers=2))
    yield make_case("padding", checks.check_padding, base)
    yield make_case("soft_cap", checks.check_soft_cap, replace(base, soft_cap=2.5))
    widest = max(size for size in head_sizes(capabilities) if size <= 256)
    yield make_case(f"sizes/head{widest}", checks.check_sizes, replace(base, head_size=widest))
    for num_heads, num_kv_heads in ((3, 3), (7, 1)):
        config = replace(base, num_heads=num_heads, num_kv_heads=num_kv_heads)
        yield make_case(f"heads/{num_heads}-over-{num_kv_heads}", checks.check_heads, config)


def _mask_cases(base: BidirectionalConfig) -> Iterator[Case]:
    spans = {
        "short": replace(base, runs=[(1, 2), (0, 3), (4, 5)]),
        "aligned": replace(base, runs=[(0, 64), (64, 128)]),
        "256": replace(base, runs=[(5, 256)]),
        "lookahead": replace(base, runs=[(5, 256)], max_lookahead=19),
    }
    for name, config in spans.items():
        yield make_case(f"spans/{name}", _spans, config)
    for window in (1, 20, 100):
        yield make_case(f"window/{window}", checks.check_window, replace(base, window=window))
    windowed = replace(base, window=20)
    yield make_case("freed_blocks", checks.check_freed_blocks, windowed)
    yield make_case("isolation", checks.check_isolation, base)
    yield make_case("causal_queries/windowed", _causal_queries, windowed)
    yield make_case("invariance/full", _invariance, base)
    yield make_case("invariance/windowed", _invariance, windowed)


def _spans(ctx: CaseContext, config: BidirectionalConfig) -> None:
    """A query sees the keys up to its own end, also in a chunk that starts or ends in a span."""
    cache, chunks = make_step(ctx, config, [(0, 290), (200, 1), (250, 30), (510, 4), (20, 2)])
    cache.run_and_check(chunks)


def _causal_queries(ctx: CaseContext, config: BidirectionalConfig) -> None:
    """Declared invariant: text and decodes beside a span have the bits that `attend` gives."""
    cache, chunks = make_step(ctx, config, [(300, 1), (0, 60), (20, 1), (115, 12), (600, 3)])
    ctx.require_declared("invariant")
    causal = [chunk._replace(sequence=replace(chunk.sequence, key_ends=None)) for chunk in chunks]
    causal_cache = CacheUnderTest(ctx, config, [chunk.sequence for chunk in causal])
    causal_cache.load([chunk.history() for chunk in causal])
    outputs = zip(chunks, cache.run(chunks), causal_cache.run(causal), strict=True)
    for chunk, actual, expected in outputs:
        is_causal = torch.from_numpy(chunk.key_ends == np.arange(chunk.start, chunk.end) + 1)
        label = f"the causal queries of {chunk.start}:{chunk.end}"
        ctx.expect_equal(label, actual[:, is_causal], expected[:, is_causal])


def _invariance(ctx: CaseContext, config: BidirectionalConfig) -> None:
    """Declared invariant: the same bits in any batch, and from any query of a span onwards."""
    cache, (other, whole) = make_step(ctx, config, [(0, 9), (0, 540)])
    ctx.require_declared("invariant")
    (expected,) = cache.run([whole])
    # Each chunk ends where a span does, so that its queries see the same keys.
    ends = np.unique(whole.key_ends[[0, 10, 25, 100, 255, 256, 510, -1]])
    for start, end in pairwise([0, *ends.tolist()]):
        for first in {start, max(start, end - 2)}:
            _, actual = cache.run([other, Chunk(whole.sequence, first, end)])
            ctx.expect_equal(f"{first}:{end} in a batch", actual, expected[:, first:end])
