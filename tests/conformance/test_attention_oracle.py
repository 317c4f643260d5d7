"""The oracle's attention and indexers against transformers and SDPA, and the selections' check."""

from types import SimpleNamespace

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention
from transformers import Gemma3TextConfig, ModernBertConfig, MPNetConfig, masking_utils
from transformers.models.gemma3 import modeling_gemma3
from transformers.models.glm_moe_dsa import modeling_glm_moe_dsa
from transformers.models.gpt_oss import modeling_gpt_oss
from transformers.models.minimax_m3_vl import modeling_minimax_m3_vl
from transformers.models.mpnet import modeling_mpnet

from manyrail_conformance.cases.attention.indexer_config import TokenIndexerConfig
from manyrail_conformance.cases.attention.sequences import Chunk, TokenSequence
from manyrail_conformance.harness.assertions import Mismatch
from manyrail_conformance.oracle import attention as oracle
from manyrail_conformance.oracle.encoder_attention import encoder_attention

LENGTH = 30
IS_VISIBLE = torch.ones(LENGTH, LENGTH, dtype=torch.bool).tril()


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def randn(*shape):
    return torch.randn(*shape, dtype=torch.float64)


def heads_first(*tensors):
    return [x.transpose(0, 1)[None] for x in tensors]


def sdpa(query, key, value, mask):
    inputs = heads_first(query, key, value)
    output = scaled_dot_product_attention(*inputs, mask, scale=0.4, enable_gqa=True)
    return output[0].transpose(0, 1)


def no_rotation(size):
    return torch.ones(1, LENGTH, size), torch.zeros(1, LENGTH, size)


def test_sinks_match_gpt_oss():
    query = randn(LENGTH, 6, 8)
    key, value = randn(2, LENGTH, 2, 8)
    layer = SimpleNamespace(sinks=2 * randn(6), num_key_value_groups=3, training=False)
    mask = torch.where(IS_VISIBLE.triu(-4), 0, -torch.inf)[None, None]

    theirs, _ = modeling_gpt_oss.eager_attention_forward(
        layer, *heads_first(query, key, value), mask, scaling=0.4
    )

    ours = oracle.attention(query[-7:], key, value, 0.4, window=5, sinks=layer.sinks)
    torch.testing.assert_close(ours, theirs[0, -7:])


@pytest.mark.parametrize(("kind", "window"), [("full_attention", None), ("sliding_attention", 5)])
def test_bidirectional_spans_match_the_masks_of_gemma_3(kind, window):
    query = randn(LENGTH, 6, 8)
    key, value = randn(2, LENGTH, 2, 8)
    is_image = torch.zeros(1, LENGTH, dtype=torch.long)
    key_ends = torch.arange(LENGTH) + 1
    for start, end in [(2, 14), (15, 19)]:
        is_image[:, start:end] = 1
        key_ends[start:end] = end
    config = Gemma3TextConfig(sliding_window=5, attn_implementation="eager")
    images = modeling_gemma3.get_block_sequence_ids_for_mask(is_image)
    masks = modeling_gemma3.create_masks_for_vision_model(
        config, randn(1, LENGTH, 1), None, None, None, images
    )

    ours = oracle.attention(query[9:], key, value, 0.4, window, key_ends=key_ends[9:])

    torch.testing.assert_close(ours, sdpa(query, key, value, masks[kind])[9:])


@pytest.mark.parametrize("max_distance", [None, 4])
def test_encoder_attention_matches_the_masks_of_modernbert(max_distance):
    query = randn(LENGTH, 6, 8)
    key, value = randn(2, LENGTH, 2, 8)
    mask = None
    if max_distance:
        config = ModernBertConfig(local_attention=2 * max_distance, attn_implementation="eager")
        mask = masking_utils.create_bidirectional_sliding_window_mask(
            config, randn(1, LENGTH, 1), None
        )

    ours = encoder_attention(query, key, value, 0.4, max_distance)

    torch.testing.assert_close(ours, sdpa(query, key, value, mask))


def test_the_relative_bias_matches_that_of_mpnet():
    config = MPNetConfig(hidden_size=24, num_attention_heads=3, num_hidden_layers=0)
    encoder = modeling_mpnet.MPNetEncoder(config).double()
    query, key, value = randn(3, 300, 3, 8)
    theirs = sdpa(query, key, value, encoder.compute_position_bias(query[None]))

    buckets = encoder.relative_position_bucket(torch.arange(-128, 129))
    bias = encoder.relative_attention_bias(buckets).T
    positions = torch.tensor([0, 7, 150, 299])
    ours = encoder_attention(query, key, value, 0.4, relative_bias=bias, positions=positions)

    torch.testing.assert_close(ours, theirs[positions])


def test_sparse_attention_is_sdpa_over_the_chosen_spans():
    query = randn(1, 4, 8)
    key, value = randn(2, LENGTH, 2, 8)
    selected = oracle.selected_keys(torch.tensor([[[1, 7], [3, -1]]]), LENGTH, span=4)

    ours = oracle.attention(query, key, value, 0.4, selected=selected)

    for kv_head, positions in enumerate([[4, 5, 6, 7, 28, 29], [12, 13, 14, 15]]):
        heads = slice(2 * kv_head, 2 * kv_head + 2)
        inputs = (query[0, heads], key[positions, kv_head], value[positions, kv_head])
        theirs = scaled_dot_product_attention(*inputs, scale=0.4)
        torch.testing.assert_close(ours[0, heads], theirs)


def test_counted_attention_is_sdpa_over_the_repeated_keys():
    query, key, value = randn(1, 4, 8), randn(5, 2, 8), randn(5, 2, 8)
    counts = torch.tensor([[3, 0, 1, 20, 6]])
    repeated = [x.repeat_interleave(counts[0], dim=0) for x in (key, value)]

    _, actual = oracle.counted_attention(query, key[None], value[None], counts, scale=0.4)

    torch.testing.assert_close(actual, sdpa(query, *repeated, mask=None))


def test_absorbed_mla_is_sdpa_over_the_keys_and_values_that_it_stands_for():
    query = randn(LENGTH, 3, 5)
    rope_query = randn(LENGTH, 3, 4)
    latent = randn(LENGTH, 16)
    rope_key = randn(LENGTH, 4)
    key_up, value_up = randn(2, 3, 5, 16)
    key = torch.einsum("hdl,tl->thd", key_up, latent)
    key = torch.cat([key, rope_key[:, None].expand(-1, 3, -1)], dim=2)
    value = torch.einsum("hdl,tl->thd", value_up, latent)
    inputs = heads_first(torch.cat([query, rope_query], dim=2), key, value)
    theirs = scaled_dot_product_attention(*inputs, is_causal=True, scale=0.1)

    absorbed = torch.einsum("hdl,thd->thl", key_up, query)
    ours = oracle.latent_attention(absorbed, rope_query, latent, rope_key, 0.1)

    torch.testing.assert_close(torch.einsum("hdl,thl->htd", value_up, ours), theirs[0])


def test_token_scores_match_glm(monkeypatch):
    monkeypatch.setattr(modeling_glm_moe_dsa, "prepare_indexer_keys", lambda key, _: key)
    monkeypatch.setattr(modeling_glm_moe_dsa, "select_indexer_tokens", lambda scores, *_: scores)
    config = SimpleNamespace(
        hidden_size=12,
        q_lora_rank=12,
        index_n_heads=4,
        index_head_dim=16,
        qk_rope_head_dim=2,
        index_topk=5,
    )
    indexer = modeling_glm_moe_dsa.GlmMoeDsaIndexer(config, 0)
    x = torch.randn(LENGTH, 12)
    theirs = indexer(x[None], x[None], no_rotation(2), None)[0]

    query = indexer.wq_b(x).view(LENGTH, 4, 16)
    weights = indexer.weights_proj(x) * (4 * 16) ** -0.5
    ours = oracle.token_scores(query, weights, indexer.k_norm(indexer.wk(x)), IS_VISIBLE)

    torch.testing.assert_close(ours, theirs.where(IS_VISIBLE, -torch.inf))


@pytest.mark.parametrize("num_local_spans", [0, 2])
def test_the_chosen_spans_match_minimax(num_local_spans):
    config = SimpleNamespace(
        hidden_size=12,
        index_n_heads=2,
        index_head_dim=8,
        index_block_size=4,
        index_topk_blocks=3,
        index_local_blocks=num_local_spans,
        rms_norm_eps=1e-6,
        _attn_implementation="eager",
    )
    indexer = modeling_minimax_m3_vl.MiniMaxM3VLIndexer(config, 0)
    x = torch.randn(LENGTH, 12)
    num_tokens_before = torch.arange(LENGTH + 1)[None]
    theirs, _ = indexer(x[None], no_rotation(8), num_tokens_before)

    query = indexer.q_norm(indexer.q_proj(x).view(LENGTH, 2, 8))
    scores = oracle.span_scores(query, indexer.k_norm(indexer.k_proj(x)), 4, num_local_spans)
    ours = oracle.select(scores, 3)

    assert ours.sort().values.tolist() == theirs[0].transpose(0, 1).sort().values.tolist()


def check_second_best(gap):
    """Checks a selection of the token that scores `gap` less than the best."""
    config = TokenIndexerConfig(
        dtype="float32", cache_dtype="float32", block_size=16, num_heads=1, head_size=1, top_k=1
    )
    key = torch.tensor([1, 1 - gap]).view(1, 2, 1)
    sequence = TokenSequence((torch.ones(1, 2, 1, 1), torch.ones(1, 2, 1)), (key,))
    config.check(None, [Chunk(sequence, 1, 2)], [key.transpose(0, 1)], [torch.tensor([[[1]]])])


def test_only_a_near_tie_may_fall_either_way():
    check_second_best(gap=1e-6)
    with pytest.raises(Mismatch, match="leaves out 0"):
        check_second_best(gap=1e-4)
