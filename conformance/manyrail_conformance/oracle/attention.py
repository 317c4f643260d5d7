"""Attention and indexers. In each formula, the queries are the last tokens of one sequence."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from manyrail_conformance.oracle.ops import matmul, round_to_bfloat16


def visible_keys(
    num_queries: int, num_keys: int, window: int | None = None, key_ends: Tensor | None = None
) -> Tensor:
    """The mask, as `[queries, keys]`. It is causal, unless `key_ends` says where each row ends."""
    if key_ends is None:
        key_ends = torch.arange(num_keys - num_queries, num_keys) + 1
    visible = torch.arange(num_keys) < key_ends[:, None]
    if window is None:
        return visible
    return visible.triu(num_keys - num_queries - window + 1)


def visible_entries(
    num_queries: int, num_tokens: int, span: int, window: int | None = None
) -> Tensor:
    """The causal mask, as `[queries, complete spans]`. A span is visible if its last token is."""
    return visible_keys(num_queries, num_tokens, window)[:, span - 1 :: span]


def selected_keys(selection: Tensor, num_keys: int, span: int = 1) -> Tensor:
    """Which keys lie in the spans that a `[..., top_k]` selection lists, as `[..., keys]`."""
    num_spans = num_keys // span + 1
    is_listed = torch.zeros(*selection.shape[:-1], num_spans + 1, dtype=torch.bool)
    is_listed.scatter_(-1, selection.where(selection >= 0, num_spans).long(), True)
    return is_listed[..., torch.arange(num_keys) // span]


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scale: float,
    window: int | None = None,
    soft_cap: float | None = None,
    allow_bfloat16: bool = False,
    sinks: Tensor | None = None,
    selected: Tensor | None = None,
    key_ends: Tensor | None = None,
) -> Tensor:
    """Causal attention. `query`, `key` and `value` are `[tokens, heads, head_size]`.

    `sinks` is `[heads]`. `selected` makes it sparse, and is `[queries, kv_heads, keys]`.
    `key_ends`, `[queries]`, lets queries see later keys.
    """
    visible = visible_keys(len(query), len(key), window, key_ends)
    query = round_to_bfloat16(query, allow_bfloat16)
    queries_per_kv = query.shape[1] // key.shape[1]
    outputs = []
    for head in range(query.shape[1]):
        kv_head = head // queries_per_kv
        scores = matmul(query[:, head], key[:, kv_head].T) * scale
        if soft_cap is not None:
            scores = (scores / soft_cap).tanh() * soft_cap
        scores = scores.where(visible, -math.inf)
        if selected is not None:
            scores = scores.where(selected[:, kv_head], -math.inf)
        if sinks is not None:
            scores = torch.hstack([scores, scores.new_full((len(query), 1), float(sinks[head]))])
        weights = (scores - scores.amax(1, keepdim=True)).exp()
        probs = round_to_bfloat16(weights / weights.sum(1, keepdim=True), allow_bfloat16)
        outputs.append(matmul(probs[:, : len(key)], value[:, kv_head]))
    return torch.stack(outputs, dim=1)


def latent_attention(
    query: Tensor,
    rope_query: Tensor,
    latent: Tensor,
    rope_key: Tensor,
    scale: float,
    allow_bfloat16: bool = False,
    selected: Tensor | None = None,
) -> Tensor:
    """Absorbed MLA: attention with one KV head, whose value is the latent part of its key.

    `selected` makes it sparse, and is `[queries, keys]`.
    """
    return attention(
        torch.cat([query, rope_query], dim=2),
        torch.cat([latent, rope_key], dim=1)[:, None],
        latent[:, None],
        scale,
        allow_bfloat16=allow_bfloat16,
        selected=None if selected is None else selected[:, None],
    )


def multi_query_attention(
    query: Tensor,
    entries: Tensor,
    visible: Tensor,
    prior_scores: Tensor | None = None,
    prior_values: Tensor | None = None,
    *,
    scale: float,
    allow_bfloat16: bool = False,
) -> tuple[Tensor, Tensor]:
    """The log-sum-exp of each head's scores, and its output. `visible` is `[queries, entries]`.

    The prior is one more score, `[queries, heads]`, whose value is zeros unless it is given.
    """
    scores = matmul(round_to_bfloat16(query, allow_bfloat16), entries.T) * scale
    scores = scores.where(visible[:, None], -math.inf)
    if prior_scores is not None:
        scores = torch.dstack([scores, prior_scores])
    peak = scores.amax(2, keepdim=True)
    weights = (scores - peak).exp()
    total = weights.sum(2, keepdim=True)
    probs = round_to_bfloat16(weights / total, allow_bfloat16)
    output = matmul(probs[..., : len(entries)], entries)
    if prior_values is not None:
        output = output + probs[..., -1:] * prior_values
    return (peak + total.log())[..., 0], output


def counted_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    counts: Tensor,
    prior_scores: Tensor | None = None,
    prior_values: Tensor | None = None,
    *,
    scale: float,
    soft_cap: float | None = None,
    allow_bfloat16: bool = False,
) -> tuple[Tensor, Tensor]:
    """The log-sum-exp and the output of one query, which sees each key `counts` times.

    So a long sequence costs only its distinct keys. `query` is `[layers, heads, features]`, `key`
    and `value` are `[layers, keys, kv_heads, features]`, and `counts` is `[kv_heads or 1, keys]`.
    A prior is as in `multi_query_attention`, with layers for queries. A sink is one without values.
    """
    _, num_keys, num_kv_heads, _ = key.shape
    by_kv_head = (num_kv_heads, query.shape[1] // num_kv_heads)
    query = round_to_bfloat16(query, allow_bfloat16).unflatten(1, by_kv_head)
    scores = matmul(query, key.permute(0, 2, 3, 1)) * scale
    if soft_cap is not None:
        scores = (scores / soft_cap).tanh() * soft_cap
    counts = counts[:, None].to(torch.promote_types(query.dtype, torch.float32))
    scores = scores.where(counts > 0, -math.inf)
    if prior_scores is not None:
        scores = torch.cat([scores, prior_scores.unflatten(1, by_kv_head)[..., None]], dim=-1)
        counts = functional.pad(counts, (0, 1), value=1)
    peak = scores.amax(-1, keepdim=True)
    weights = (scores - peak).exp() * counts
    total = weights.sum(-1, keepdim=True)
    probs = round_to_bfloat16((weights / total).to(query.dtype), allow_bfloat16)
    output = matmul(probs[..., :num_keys], value.transpose(1, 2)).flatten(1, 2)
    if prior_values is not None:
        output = output + probs[..., -1:].flatten(1, 2) * prior_values
    return (peak + total.log()).flatten(1).to(query.dtype), output


def token_scores(query: Tensor, weights: Tensor, key: Tensor, visible: Tensor) -> Tensor:
    """A token indexer's scores, as `[queries, keys]`. Keys that are not `visible` score `-inf`."""
    scores = (weights[:, :, None] * (query @ key.T).clamp(min=0)).sum(1)
    return scores.where(visible, -math.inf)


def span_scores(query: Tensor, key: Tensor, span: int, num_local_spans: int) -> Tensor:
    """A block indexer's scores, as `[queries, heads, spans]`.

    Later spans score `-inf`, and local ones `inf`.
    """
    products = (query @ key.T).where(visible_keys(len(query), len(key))[:, None], -math.inf)
    scores = torch.stack([part.amax(2) for part in products.split(span, dim=2)], dim=2)
    for row, position in enumerate(range(len(key) - len(query), len(key))):
        num_spans = position // span + 1
        scores[row, :, max(0, num_spans - num_local_spans) : num_spans] = math.inf
    return scores


def last_span_scores(products: Tensor, span: int, num_local_spans: int) -> Tensor:
    """`span_scores` for a sequence's last query, given its products with each of the keys."""
    padded = functional.pad(products, (0, -products.shape[-1] % span), value=-math.inf)
    scores: Tensor = padded.unflatten(-1, (-1, span)).amax(-1)
    scores[..., max(0, scores.shape[-1] - num_local_spans) :] = math.inf
    return scores


def select(scores: Tensor, top_k: int) -> Tensor:
    """The `top_k` best choices of each row, ascending and padded with -1. Ties go to the first."""
    rows = []
    for row in scores.flatten(0, -2).tolist():
        ranked = sorted((-score, choice) for choice, score in enumerate(row) if score != -math.inf)
        chosen = sorted(choice for _, choice in ranked[:top_k])
        rows.append(chosen + [-1] * (top_k - len(chosen)))
    return torch.tensor(rows).view(*scores.shape[:-1], top_k)
