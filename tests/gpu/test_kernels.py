"""What the conformance suite cannot reach of the kernels. They are emulated."""

from dataclasses import replace
from unittest import mock

import pytest
import torch

pytest.importorskip("triton")

import triton
import triton.language as tl

from manyrail import sdk
from manyrail_kernels_cuda import TABLES, Attention
from manyrail_kernels_triton import indexer, matmul, quantization
from manyrail_kernels_triton.emulator import EmulatedLauncher
from manyrail_kernels_triton.latent_attention import LatentAttention, MultiQueryAttention

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("seeded")]
FP8 = torch.float8_e4m3fn
EVERY_CODE = torch.arange(256).to(torch.uint8)


@triton.jit
def convert(source, target, function: tl.constexpr, size: tl.constexpr):
    tl.store(target + tl.arange(0, size), function(tl.load(source + tl.arange(0, size))))


def converted(function, source, dtype):
    target = torch.empty(len(source), dtype=dtype)
    context().shared.run(convert, (1,), (source, target, function, len(source)), {})
    return target


def context(compute_units=1):
    launcher = EmulatedLauncher(replace(TABLES["sm_90"], compute_units=compute_units))
    return sdk.OpContext(torch.device("cpu"), torch.float32, torch.int32, launcher, None, None)


def test_every_fp8_code_decodes_as_torch_does():
    found = converted(quantization.decode_fp8, EVERY_CODE, torch.float32)
    wanted = EVERY_CODE.view(FP8)
    numbers = ~wanted.float().isnan()
    assert torch.equal(found[numbers], wanted.float()[numbers])


def test_fp8_rounds_as_torch_does_at_and_beside_every_tie():
    every_bfloat16 = torch.arange(-(2**15), 2**15, dtype=torch.int32) << 16
    x = torch.cat([every_bfloat16 + step for step in (0, 1, 0x8000, 0xFFFF)]).view(torch.float32)
    wanted = x.clamp(-448, 448).to(FP8).float()
    found = converted(quantization.encode_fp8, x, torch.uint8).view(FP8).float()
    assert ((found == wanted) | (found.isnan() & x.isnan())).all()


def test_a_decode_has_the_same_bits_however_many_programs_share_it():
    length = 4 * 512 + 9
    key, value = torch.randn(2, length, 1, 64)
    query = torch.randn(1, 1, 64)
    table = torch.randperm(129, dtype=torch.int32)[None]
    slots = (table[0, :, None] * 16 + torch.arange(16, dtype=torch.int32)).flatten()
    starts = torch.tensor([0, 1]).int()
    lengths = torch.tensor([length]).int()
    results = []
    for compute_units in (0, 1, 100):  # one program, four, and one for each of the five segments
        spec = sdk.AttentionSpec(1, 1, 1, 64, 0.125, 16, torch.float32)
        attention = Attention(context(compute_units), spec)
        attention.allocate(129)
        attention.plan(None, sdk.AttentionBatch(starts, lengths, table, slots))
        blocks = torch.zeros(129 * 16, 2, 64)
        blocks[slots[:length]] = torch.cat([key, value], dim=1)
        attention.import_blocks(range(129), blocks.view(129, 1, 16, 2, 1, 64).transpose(2, 3))
        results.append(attention.attend(0, query))
    wanted = (query[0] @ key[:, 0].T * 0.125).softmax(-1) @ value[:, 0]
    assert all(torch.equal(x, results[0]) and torch.allclose(x, wanted, atol=1e-6) for x in results)


def planned(op, rows, query_lengths, sequence_lengths):
    """Fills a cache of one layer with `rows`, of which each sequence has the first few."""
    num_blocks = len(rows) // op.spec.block_shape[1]
    op.allocate(num_blocks)
    op.import_blocks(range(num_blocks), rows.view(num_blocks, *op.spec.block_shape))
    starts = torch.tensor([0, *query_lengths]).cumsum(0).int()
    tables = torch.arange(num_blocks).int().repeat(len(query_lengths), 1)
    op.plan(None, sdk.AttentionBatch(starts, torch.tensor(sequence_lengths).int(), tables, None))
    return op


def test_a_latent_decode_has_the_same_bits_with_split_kv():
    rows = torch.randn(1056, 80)
    query = torch.randn(1, 2, 80)
    queries = query.split([64, 16], dim=2)
    positions = torch.arange(0, 1050, 2).int()[None]

    def attend(compute_units, is_sparse):
        spec = sdk.LatentAttentionSpec(1, 2, 64, 16, 0.125, 16, torch.float32, is_sparse)
        op = planned(LatentAttention(context(compute_units), spec), rows, [1], [1050])
        return op.attend_sparse(0, *queries, positions) if is_sparse else op.attend(0, *queries)

    def holds(is_sparse, keys):
        wanted = (query @ keys.T * 0.125).softmax(-1) @ keys[:, :64]
        whole = attend(0, is_sparse)
        return torch.equal(whole, attend(100, is_sparse)) and whole.allclose(wanted, atol=1e-6)

    assert holds(False, rows[:1050]) and holds(True, rows[:1050:2])


def test_a_prior_and_its_log_sum_have_the_same_bits_with_split_kv():
    entries = torch.randn(1056, 64)
    query = torch.randn(2, 2, 64)
    prior = sdk.PartialAttention(torch.randn(2, 2) + 5, torch.randn(2, 2, 64))

    def holds(span, window, lengths, ranges):
        spec = sdk.MultiQueryAttentionSpec(1, 2, 64, 0.125, 16, torch.float32, span, window)
        ops = [MultiQueryAttention(context(compute_units), spec) for compute_units in (0, 100)]
        whole, split = (
            planned(op, entries, [1, 1], lengths).attend(0, query, prior, None) for op in ops
        )
        is_seen = torch.tensor([[key in seen for key in range(len(entries))] for seen in ranges])
        scores = (query @ entries.T * 0.125).masked_fill(~is_seen[:, None], -torch.inf)
        scores = torch.cat([prior.scores[..., None], scores], dim=2)
        probs = scores.softmax(2)
        values = probs[..., :1] * prior.values + probs[..., 1:] @ entries
        return (
            all(map(torch.equal, whole, split))
            and whole.scores.allclose(scores.logsumexp(2), atol=1e-6)
            and whole.values.allclose(values, atol=1e-6)
        )

    # Each first query's keys are in two segments. The pooled second query has none.
    pooled = holds(4, None, [1103, 3], [range(275), range(0)])
    assert pooled and holds(1, 40, [1050, 3], [range(1010, 1050), range(3)])


def test_indexers_select_in_chunks_when_the_workspace_is_full():
    keys = torch.randn(64, 16)
    query = torch.randn(35, 2, 16)
    weights = torch.rand(35, 2)
    lengths = ([3, 30, 2], [40, 64, 21])  # the second sequence is in all three chunks of 16
    positions = torch.cat([torch.arange(37, 40), torch.arange(34, 64), torch.arange(19, 21)])
    is_future = torch.arange(64) > positions[:, None, None]
    products = query @ keys.T
    token_scores = (weights[:, None] @ products.relu()).masked_fill(is_future, -torch.inf)[:, 0]
    span_scores = products.masked_fill(is_future, -torch.inf).view(35, 2, 16, 4).amax(-1)

    sizes = (1, 2, 16, 3, 16, torch.float32)
    by_token = planned(indexer.TokenIndexer(context(), sdk.IndexerSpec(*sizes)), keys, *lengths)
    span_spec = sdk.BlockIndexerSpec(*sizes, span=4, num_local_spans=0)
    by_span = planned(indexer.BlockIndexer(context(), span_spec), keys, *lengths)
    with mock.patch.object(indexer, "_MAX_WORKSPACE_BYTES", 1):
        found = [by_token.select(0, query, weights), by_span.select(0, query)]
    wanted = [scores.topk(3).indices.sort().values.int() for scores in (token_scores, span_scores)]
    assert all(map(torch.equal, found, wanted))


def test_a_group_must_be_a_whole_row_or_a_multiple_of_16():
    def product(group_size):
        scales = torch.arange(1.0, 1 - (-100 // group_size))[None]
        weights = sdk.QuantizedWeights("int8", torch.ones(1, 100).char(), group_size, scales)
        try:
            return matmul.QuantizedLinear(context(), weights)(torch.ones(1, 100)).item()
        except sdk.Unsupported:
            return None

    assert [*map(product, (8, 24, 48, 100, 101))] == [None, None, 48 + 2 * 48 + 3 * 4, 100, 100]


def test_a_cache_in_several_allocations_holds_the_same_blocks():
    def after_moves(cache_dtype, max_bytes):
        spec = sdk.AttentionSpec(
            num_layers=3,
            num_heads=2,
            num_kv_heads=2,
            head_size=16,
            block_size=16,
            scale=1.0,
            cache_dtype=cache_dtype,
        )
        op = Attention(replace(context(), limits=sdk.Limits(cache_bytes=max_bytes)), spec)
        op.allocate(4)
        shape = (3, *spec.block_shape)
        contents = torch.randint(100, shape).to(cache_dtype)
        op.import_blocks([2, 0, 3], contents)
        op.copy_blocks([3], [1])
        largest = max(
            tensor.untyped_storage().nbytes() for each in op.layers for tensor in each[:2]
        )
        is_same = torch.equal(op.export_blocks([2, 0, 1]), contents)
        is_in_place = torch.equal(
            op.layers[2].values[0], contents[1, 2, 1, ..., :16].transpose(0, 1)
        )
        return largest, is_same and is_in_place

    layer_bytes = 2 * 4 * 2 * 16 * 16
    assert [
        after_moves(torch.int8, None),
        after_moves(torch.int8, 2 * layer_bytes + 1),
        after_moves(torch.float32, 4 * layer_bytes),
    ] == [(3 * layer_bytes, True), (2 * layer_bytes, True), (4 * layer_bytes, True)]


@pytest.mark.parametrize("window", [None, 100])
def test_a_chunk_at_any_offset_in_a_tile_sees_only_its_own_keys(window):
    """Attention skips the mask of a tile that every row sees whole."""
    num_chunks, chunk_size, num_blocks = 192, 32, 14
    query, key, value = torch.randn(3, num_blocks * 16, 64)
    spec = sdk.AttentionSpec(1, 1, 1, 64, 0.125, 16, torch.float32, sliding_window=window)
    attention = Attention(context(), spec)
    attention.allocate(num_blocks)
    blocks = torch.stack([key, value]).view(1, 2, num_blocks, 16, 1, 64).movedim(2, 0)
    attention.import_blocks(range(num_blocks), blocks)
    positions = (torch.arange(num_chunks)[:, None] + torch.arange(chunk_size)).flatten()
    starts = torch.arange(num_chunks + 1).int() * chunk_size
    lengths = torch.arange(num_chunks).int() + chunk_size
    tables = torch.arange(num_blocks).int().repeat(num_chunks, 1)
    attention.plan(None, sdk.AttentionBatch(starts, lengths, tables, positions.int()))

    found = attention.attend(0, query[positions, None])

    visible = torch.ones(len(key), len(key)).tril().triu(1 - (window or len(key))).bool()
    wanted = torch.nn.functional.scaled_dot_product_attention(query, key, value, visible)
    torch.testing.assert_close(found, wanted[positions])
