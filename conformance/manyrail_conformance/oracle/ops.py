"""The model's ops."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from manyrail_conformance.oracle.sampling import ranking


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    y = matmul(x, weight.to(x.dtype).T)
    return y if bias is None else y + bias.to(x.dtype)


def round_to_bfloat16(x: Tensor, allowed: bool) -> Tensor:
    """Applies the rounding that `allow_bfloat16` permits, but never to float64."""
    return x.bfloat16().to(x.dtype) if allowed and x.dtype != torch.float64 else x


def round_to_int16(x: Tensor) -> Tensor:
    """Applies the coarsest rounding that `allow_int16` permits."""
    runs = []
    for run in x.double().split(64, dim=-1):
        scale = (run * run).sum(-1, keepdim=True).sqrt().clamp(min=1e-300) / 2**15
        runs.append((run / scale).round() * scale)
    return torch.cat(runs, dim=-1).to(x.dtype)


def norm(x: Tensor, kind: str, eps: float, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    wide = x.to(torch.promote_types(x.dtype, torch.float32))  # squares overflow float16
    if kind == "layer":
        wide = wide - wide.sum(-1, keepdim=True) / x.shape[-1]
    std = ((wide * wide).sum(-1, keepdim=True) / x.shape[-1] + eps).sqrt()
    y = (wide / std).to(x.dtype) * weight.to(x.dtype)
    return y if bias is None else y + bias.to(x.dtype)


def gated_norm(
    x: Tensor,
    gate: Tensor,
    weight: Tensor,
    *,
    group_size: int,
    eps: float,
    kind: str,
    norm_before_gate: bool,
) -> Tensor:
    """An RMSNorm of each group of features and a gate, in at least float32."""
    wide = torch.promote_types(x.dtype, torch.float32)
    gate = activation(gate.to(wide), kind)
    y = x.to(wide) if norm_before_gate else x.to(wide) * gate
    y = norm(y.view(len(y), -1, group_size), "rms", eps, weight.view(-1, group_size)).flatten(1)
    return (y * gate if norm_before_gate else y).to(x.dtype)


def activation(x: Tensor, kind: str, gated: bool = False) -> Tensor:
    if gated:
        half = x.shape[-1] // 2
        return activation(x[..., :half], kind) * x[..., half:]
    match kind:
        case "silu":
            return x / (1 + (-x).exp())
        case "gelu":
            return x / 2 * (1 + (x / math.sqrt(2)).erf())
        case "gelu_tanh":
            return x / 2 * (1 + (math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)).tanh())
        case "relu":
            return x.clamp(min=0)
        case "squared_relu":
            return x.clamp(min=0) ** 2
        case "sigmoid":
            return _sigmoid(x)
        case "sqrt_softplus":
            return softplus(x).sqrt()
    raise ValueError(f"the oracle has no activation {kind!r}")


def clamped_swiglu(x: Tensor, alpha: float, limit: float, up_offset: float) -> Tensor:
    half = x.shape[-1] // 2
    gate = x[..., :half]
    up = x[..., half:]
    # A comparison with NaN is false, so NaN is kept.
    gate = torch.where(gate > limit, limit, gate)
    up = torch.where(up.abs() > limit, up.sign() * limit, up)
    return gate * _sigmoid(alpha * gate) * (up + up_offset)


def softplus(x: Tensor) -> Tensor:
    return x.clamp(min=0) + (-x.abs()).exp().log1p()


def _sigmoid(x: Tensor) -> Tensor:
    return 1 / (1 + (-x).exp())


def route(logits: Tensor, top_k: int, renormalize: bool) -> tuple[Tensor, Tensor]:
    """Each token's experts in ascending order, and their weights in at least float32."""
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    ids = torch.tensor([_top_k_ids(row, top_k) for row in logits.tolist()])
    all_weights = (logits - logits.amax(1, keepdim=True)).exp()
    topk_weights = all_weights.take_along_dim(ids, dim=1)
    total = (topk_weights if renormalize else all_weights).sum(1, keepdim=True)
    return ids, topk_weights / total


def grouped_route(
    logits: Tensor,
    bias: Tensor,
    *,
    top_k: int,
    num_groups: int,
    top_groups: int,
    renormalize: bool,
    scale: float,
    num_shared_experts: int,
    score: str = "sigmoid",
) -> tuple[Tensor, Tensor]:
    """Each token's experts in ascending order, and their weights in at least float32."""
    scores = activation(logits.to(torch.promote_types(logits.dtype, torch.float32)), score)
    _, expert_scores = selection_scores(logits, bias, num_groups, top_groups, score)
    ids = torch.tensor([_top_k_ids(row, top_k) for row in expert_scores.tolist()])
    weights = scores.take_along_dim(ids, dim=1)
    if renormalize:
        weights = weights / (weights.sum(1, keepdim=True) + 1e-20)
    shared_ids = len(bias) + torch.arange(num_shared_experts).tile(len(ids), 1)
    shared_weights = torch.ones_like(shared_ids, dtype=weights.dtype)
    return torch.hstack([ids, shared_ids]), torch.hstack([weights * scale, shared_weights])


def selection_scores(
    logits: Tensor, bias: Tensor, num_groups: int, top_groups: int, score: str
) -> tuple[Tensor, Tensor]:
    """What `grouped_route` ranks groups by, and experts: those of the other groups get -inf.

    Both are float32 by definition, so scores that round to 1 tie.
    """
    biased = activation(logits.double(), score).float() + bias
    groups = biased.tensor_split(num_groups, dim=1)
    group_scores = torch.stack([group.topk(2).values.sum(1) for group in groups], dim=1)
    best_groups = torch.tensor([_top_k_ids(row, top_groups) for row in group_scores.tolist()])
    group_of_expert = torch.arange(len(bias)) * num_groups // len(bias)
    is_candidate = (group_of_expert == best_groups[..., None]).any(1)
    return group_scores, biased.where(is_candidate, -math.inf)


def _top_k_ids(logits: list[float], top_k: int) -> list[int]:
    """In ascending order. Among equal logits, the lowest id is chosen."""
    best_first = sorted(range(len(logits)), key=lambda expert: (-logits[expert], expert))
    return sorted(best_first[:top_k])


def moe(
    x: Tensor, ids: Tensor, weights: Tensor, experts: Sequence[Callable[[Tensor], Tensor]]
) -> Tensor:
    """The weighted sum of the outputs of each token's experts."""
    total = torch.zeros_like(x)
    for expert in ids.unique().tolist():
        tokens, columns = (ids == expert).nonzero().unbind(1)
        total[tokens] += weights[tokens, columns, None].to(x.dtype) * experts[expert](x[tokens])
    return total


def lora(
    x: Tensor,
    y: Tensor,
    slots: Tensor,
    adapters: Sequence[Sequence[tuple[Tensor, Tensor] | None]],
    widths: Sequence[int],
) -> Tensor:
    """Adds each token's LoRA update to `y`, the output of stacked projections of these `widths`.

    For each slot and each projection, `adapters` has the matrices A and B, or None.
    """
    y = y.clone()
    for slot, updates in enumerate(adapters):
        in_slot = slots == slot
        for columns, update in zip(y.split_with_sizes(widths, dim=1), updates, strict=True):
            if update is not None:
                lora_a, lora_b = update
                columns[in_slot] += linear(linear(x[in_slot], lora_a), lora_b)
    return y


def cos_sin_table(num_positions: int, head_size: int, theta: float = 10_000.0) -> Tensor:
    """A table for `rope`."""
    return cos_sin_rows(torch.arange(num_positions), head_size, theta)


def cos_sin_rows(positions: Tensor, head_size: int, theta: float) -> Tensor:
    """Angles are float32 by definition, since models are trained so."""
    inv_freq = 1 / theta ** (torch.arange(head_size // 2, dtype=torch.float32) * 2 / head_size)
    angles = (positions.float()[:, None] * inv_freq).double()
    return torch.hstack([angles.cos(), angles.sin()]).float()


def rope(x: Tensor, table: Tensor, positions: Tensor) -> Tensor:
    """Rotary position embedding, in the NeoX style."""
    half = x.shape[-1] // 2
    cos_sin = table[positions.long(), None].to(x.dtype)
    cos = cos_sin[..., :half].tile(2)
    sin = cos_sin[..., half:].tile(2)
    rotated_half = torch.dstack([-x[..., half:], x[..., :half]])
    return x * cos + rotated_half * sin


def log_softmax(logits: Tensor) -> Tensor:
    shifted = logits - logits.amax(-1, keepdim=True)
    return shifted - shifted.exp().sum(-1, keepdim=True).log()


def logprobs(logits: Tensor, token_ids: Tensor, num_top: int) -> tuple[Tensor, ...]:
    """Each given token's logprob and rank, and the ids and logprobs of the likeliest tokens."""
    sorted_ids = torch.from_numpy(np.stack([ranking(row) for row in logits.numpy()]))
    chosen_ids = token_ids[:, None].long()
    ranks = (sorted_ids == chosen_ids).nonzero()[:, 1] + 1
    top_ids = sorted_ids[:, :num_top]
    values = log_softmax(logits)
    return values.gather(1, chosen_ids)[:, 0], ranks, top_ids, values.gather(1, top_ids)


def matmul(left: Tensor, right: Tensor) -> Tensor:
    """Multiplies in at least float32. torch's 16-bit matmul sums so too, but is far slower."""
    wide = torch.promote_types(left.dtype, torch.float32)
    return (left.to(wide) @ right.to(wide)).to(left.dtype)
