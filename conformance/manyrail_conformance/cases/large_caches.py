"""What the large cases of paged and state caches share: sparse memory, samples and replays."""

import errno
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import psutil
import torch
from torch import Tensor

from manyrail import sdk
from manyrail_conformance.harness.assertions import Mismatch, NotEnoughMemory
from manyrail_conformance.harness.context import CaseContext
from manyrail_conformance.harness.guarded_input import GuardedInput
from manyrail_conformance.harness.leaks import expect_no_leak
from manyrail_conformance.harness.memory import SparseAllocations, device_zeros, require_memory

_ALWAYS_FITS = 2**28  # bytes, on a device that does not report its memory
_PROBE_BYTES = 2**25
_LIKELY_LIMITS = (2**8, 2**10, 2**12, 2**15, 2**16)
_FAR_STRIDE = 2**20 + 64

NUM_FAR_ROWS = 2200
"""So many `FarRows` reach past 2**31 elements."""


def allocate_sparsely(ctx: CaseContext, kernel: sdk.Cache, num_blocks: int) -> None:
    """Allocates a cache of which few blocks will be touched. Skips the case if it cannot."""
    num_bytes = num_blocks * kernel.bytes_per_block
    if num_bytes > _ALWAYS_FITS and not _commits_lazily(ctx, kernel):
        _require_room(ctx, num_bytes)
    try:
        with SparseAllocations():
            kernel.allocate(num_blocks)
    except OSError as error:
        if error.errno != errno.ENOMEM:
            raise
        raise NotEnoughMemory(f"cannot map {num_bytes:,} bytes") from None


def _require_room(ctx: CaseContext, num_bytes: int) -> None:
    if ctx.platform.memory() is None:
        raise NotEnoughMemory(f"the device does not say whether {num_bytes:,} bytes are free")
    require_memory(ctx, device_bytes=num_bytes)


def _commits_lazily(ctx: CaseContext, kernel: sdk.Cache) -> bool:
    """Whether the kernel's blocks take no memory until they are written."""
    if ctx.platform.device.type != "cpu":
        return False
    process = psutil.Process()
    before = process.memory_info().rss
    with SparseAllocations():
        kernel.allocate(2 * _PROBE_BYTES // kernel.bytes_per_block + 1)
    return bool(process.memory_info().rss - before < _PROBE_BYTES)


class FarRows(GuardedInput):
    """An input whose rows are a million elements apart, as those of a huge step would be."""

    def __init__(self, ctx: CaseContext, x: Tensor) -> None:
        super().__init__(ctx, x, strided=False)
        num_elements = len(x) * _FAR_STRIDE
        ctx.at_scale(tensor_elements=num_elements, tensor_bytes=num_elements * x.itemsize)
        if ctx.platform.device.type != "cpu":
            _require_room(ctx, num_elements * x.itemsize)
        rows = device_zeros(ctx, (len(x), _FAR_STRIDE), x.dtype)
        self.view = self._buffer = rows[:, : x[0].numel()].view(x.shape).copy_(self._buffer)


def fit_lengths(ctx: CaseContext, lengths: Sequence[tuple[int, int]]) -> list[tuple[int, int]]:
    """Cuts a step down to the declared limits, given each sequence's cached and new tokens.

    The first sequences go first, and chunks shrink in proportion.
    """
    max_tokens = ctx.fit("num_tokens", ctx.max_step_tokens)
    max_context = ctx.fit("context", 2**31)
    max_queries = ctx.fit("num_queries", max_context)
    cached, new = np.array(lengths[-ctx.fit("num_seqs", max_tokens) :]).T
    new = new.clip(max=max_queries)
    if new.sum() > max_tokens:
        new = 1 + (new - 1) * (max_tokens - len(new)) // (new.sum() - len(new))
    return list(zip(cached.clip(max=max_context - new).tolist(), new.tolist(), strict=True))


def sample_indices(ctx: CaseContext, count: int, num_random: int) -> np.ndarray:
    """Indices below `count`: both ends, both sides of each likely limit, and random ones."""
    edges = np.array([0, count - 1, *_LIKELY_LIMITS, *(limit - 1 for limit in _LIKELY_LIMITS)])
    return np.union1d(edges[edges < count], ctx.rng.integers(count, size=num_random))


class Replay(NamedTuple):
    """A step that can be run again, since it writes only what it wrote before."""

    run: Callable[[], Tensor]
    check: Callable[[Tensor], None]
    """Takes a host copy of the output."""


def check_replays(ctx: CaseContext, replays: Sequence[Replay], count: int) -> None:
    """Runs steps `count` times in a random order. Each must stay right, and none may leak."""
    accepted: dict[int, Tensor] = {}
    for number, index in enumerate(ctx.rng.integers(len(replays), size=count).tolist()):
        output = replays[index].run().cpu()
        if index in accepted and torch.equal(output, accepted[index]):
            continue
        try:
            replays[index].check(output)
        except Mismatch as mismatch:
            raise Mismatch(f"in repeat {number}, {mismatch}") from None
        accepted[index] = output.clone()
    expect_no_leak(ctx, lambda: [replay.run() for replay in replays], calls_per_round=2)
