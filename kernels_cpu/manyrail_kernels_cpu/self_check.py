"""A start-up check of one instruction set's matrix products against those of a trusted set."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from manyrail import sdk
from manyrail_kernels_cpu.arithmetic import ceil_div
from manyrail_kernels_cpu.attention import Attention
from manyrail_kernels_cpu.encoder_attention import EncoderAttention
from manyrail_kernels_cpu.matrix import PackedMatrix
from manyrail_kernels_cpu.native import NativeRuntime

# The sizes leave a partial tile along every axis.
_NUM_TOKENS = 53
_SMALLER_BATCHES = (1, 7, 20)
_OUT_FEATURES = 40
_IN_FEATURES = 530
_BLOCK_SIZE = 16
_CONTEXT_LENGTH = 75
# Of the largest output. Both sets round the same operands, and differ only in the order of a sum.
_TOLERANCE = 1e-5

_LastTokens = Callable[[int], Tensor]
"""Runs an op on that many of its last tokens."""


def find_faults(isa: str, trusted_isa: str) -> Iterator[str]:
    """Describes each op that disagrees with the trusted set's, or that depends on its batch."""
    context = _context(isa)
    trusted_context = _context(trusted_isa)
    ops = {
        "bfloat16 linear": _bfloat16_linear,
        "int8 linear": _int8_linear,
        "attention": _attention,
        "encoder attention": _encoder_attention,
    }
    for name, build in ops.items():
        run = build(context)
        output = run(_NUM_TOKENS)
        expected = build(trusted_context)(_NUM_TOKENS)
        if not (output - expected).abs().max() <= _TOLERANCE * expected.abs().max():
            yield f"{name} differs from {trusted_isa}"
        elif not all(torch.equal(run(size), output[-size:]) for size in _SMALLER_BATCHES):
            yield f"{name} depends on the batch"


def _context(isa: str) -> sdk.OpContext:
    runtime = NativeRuntime(isa, num_threads=1)
    no_builder: Any = None  # these ops build no others
    device = torch.device("cpu")
    return sdk.OpContext(
        device, torch.float32, torch.int32, runtime, no_builder, no_builder, allow_bfloat16=True
    )


def _uniform(*shape: int) -> Tensor:
    """Numbers between -1 and 1, the same for one shape."""
    rng = np.random.default_rng(shape)
    return torch.from_numpy(rng.uniform(-1, 1, shape).astype(np.float32))


def _integers(limit: int, *shape: int) -> Tensor:
    """Whole floats, from `-limit` up to `limit`, the same for one shape."""
    rng = np.random.default_rng(shape)
    return torch.from_numpy(rng.integers(-limit, limit, shape).astype(np.float32))


def _linear(matrix: PackedMatrix) -> _LastTokens:
    x = _uniform(_NUM_TOKENS, _IN_FEATURES)
    return lambda num_tokens: matrix.multiply(x[-num_tokens:])


def _bfloat16_linear(context: sdk.OpContext) -> _LastTokens:
    weight = _uniform(_OUT_FEATURES, _IN_FEATURES).bfloat16()
    return _linear(PackedMatrix(context, sdk.LinearWeights(weight)))


def _int8_linear(context: sdk.OpContext) -> _LastTokens:
    group_size = 32
    codes = _integers(128, _OUT_FEATURES, _IN_FEATURES).to(torch.int8)
    scales = _uniform(_OUT_FEATURES, ceil_div(_IN_FEATURES, group_size))
    weights = sdk.QuantizedWeights("int8", codes, group_size, scales, round_inputs=True)
    return _linear(PackedMatrix(context, weights))


def _attention(context: sdk.OpContext) -> _LastTokens:
    spec = sdk.AttentionSpec(
        num_layers=1,
        num_heads=2,
        num_kv_heads=1,
        head_size=64,
        scale=2**-8,
        block_size=_BLOCK_SIZE,
        cache_dtype=torch.bfloat16,
    )
    # Small integers make the scores exact, so that both sets round the same probabilities.
    queries = _integers(16, _NUM_TOKENS, spec.num_heads, spec.head_size)
    blocks = range(_CONTEXT_LENGTH // _BLOCK_SIZE + 1)
    cached = _uniform(len(blocks), *spec.block_shape)
    keys = cached[:, :, 0]
    keys.copy_(_integers(16, *keys.shape))
    cached[-1, :, :, _CONTEXT_LENGTH % _BLOCK_SIZE :] = torch.nan
    attention = Attention(context, spec)
    attention.allocate(len(blocks))
    attention.import_blocks(blocks, cached.bfloat16())

    def attend(num_tokens: int) -> Tensor:
        batch = sdk.AttentionBatch(
            query_starts=np.array([0, num_tokens], np.int32),
            sequence_lengths=np.array([_CONTEXT_LENGTH], np.int32),
            block_tables=np.array([blocks], np.int32),
            slots=np.full(num_tokens, -1, np.int32),
        )
        attention.plan(batch, sdk.AttentionBatch(*map(torch.from_numpy, batch)))
        return attention.attend(0, queries[-num_tokens:])

    return attend


def _encoder_attention(context: sdk.OpContext) -> _LastTokens:
    spec = sdk.EncoderAttentionSpec(num_heads=1, num_kv_heads=1, head_size=72, scale=2**-8)
    attention = EncoderAttention(context, spec)
    queries, keys = _integers(16, 2, _NUM_TOKENS, 1, spec.head_size)  # for exact scores, as above
    values = _uniform(_NUM_TOKENS, 1, spec.head_size)

    def attend(num_tokens: int) -> Tensor:
        # Each of the smaller batches starts a sequence.
        sizes = [size for size in (0, *_SMALLER_BATCHES, _NUM_TOKENS) if size <= num_tokens]
        starts = np.array([num_tokens - size for size in reversed(sizes)], np.int32)
        sequences = sdk.PackedSequences(starts, torch.from_numpy(starts))
        return attention(queries[-num_tokens:], keys[-num_tokens:], values[-num_tokens:], sequences)

    return attend
