"""The model's ops, and attention over one whole sequence."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    y = _product(x, weight.to(x.dtype).T)
    return y if bias is None else y + bias.to(x.dtype)


def bfloat16_factor(x: Tensor, allowed: bool) -> Tensor:
    """After the rounding that `allow_bfloat16` permits. In float64, the oracle never rounds."""
    return x.bfloat16().to(x.dtype) if allowed and x.dtype != torch.float64 else x


def norm(x: Tensor, kind: str, eps: float, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    wide = x.to(torch.promote_types(x.dtype, torch.float32))  # squares overflow float16
    if kind == "layer":
        wide = wide - wide.sum(-1, keepdim=True) / x.shape[-1]
    spread = ((wide * wide).sum(-1, keepdim=True) / x.shape[-1] + eps).sqrt()
    y = (wide / spread).to(x.dtype) * weight.to(x.dtype)
    return y if bias is None else y + bias.to(x.dtype)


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
    raise ValueError(f"the oracle has no activation {kind!r}")


def route(logits: Tensor, top_k: int, renormalize: bool) -> tuple[Tensor, Tensor]:
    """Each token's experts in ascending order, and their weights in at least float32."""
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    ids = torch.tensor(
        [
            sorted(sorted(range(len(row)), key=lambda expert: (-row[expert], expert))[:top_k])
            for row in logits.tolist()
        ]
    )
    shares = (logits - logits.amax(1, keepdim=True)).exp()
    chosen = shares.take_along_dim(ids, dim=1)
    return ids, chosen / (chosen if renormalize else shares).sum(1, keepdim=True)


def mixture(
    x: Tensor, ids: Tensor, weights: Tensor, experts: Sequence[Callable[[Tensor], Tensor]]
) -> Tensor:
    total = torch.zeros_like(x)
    for expert in ids.unique().tolist():
        tokens, places = (ids == expert).nonzero().unbind(1)
        total[tokens] += weights[tokens, places, None].to(x.dtype) * experts[expert](x[tokens])
    return total


def adapted(
    x: Tensor,
    y: Tensor,
    slots: Tensor,
    adapters: Sequence[Sequence[tuple[Tensor, Tensor] | None]],
    widths: Sequence[int],
) -> Tensor:
    """By slot, `adapters` has the two matrices for each run of `y`'s columns, or None."""
    y = y.clone()
    for slot, updates in enumerate(adapters):
        own = slots == slot
        for columns, update in zip(y.split_with_sizes(widths, dim=1), updates, strict=True):
            if update is not None:
                columns[own] += linear(linear(x[own], update[0]), update[1])
    return y


def rotations(num_positions: int, head_size: int, theta: float = 10_000.0) -> Tensor:
    """A table for `rope`. Angles are float32 by definition, since models are trained so."""
    speeds = 1 / theta ** (torch.arange(head_size // 2, dtype=torch.float32) * 2 / head_size)
    angles = (torch.arange(num_positions, dtype=torch.float32)[:, None] * speeds).double()
    return torch.hstack([angles.cos(), angles.sin()]).float()


def rope(x: Tensor, table: Tensor, positions: Tensor) -> Tensor:
    half, turns = x.shape[-1] // 2, table[positions.long(), None].to(x.dtype)
    quarter_turned = torch.dstack([-x[..., half:], x[..., :half]])
    return x * turns[..., :half].tile(2) + quarter_turned * turns[..., half:].tile(2)


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scale: float,
    window: int | None = None,
    soft_cap: float | None = None,
    allow_bfloat16: bool = False,
) -> Tensor:
    """The queries are the sequence's last tokens. All are `[tokens, heads, head_size]`."""
    visible = torch.ones(len(query), len(key), dtype=torch.bool).tril(len(key) - len(query))
    if window is not None:
        visible = visible.triu(len(key) - len(query) - window + 1)
    query = bfloat16_factor(query, allow_bfloat16)
    heads, group = [], query.shape[1] // key.shape[1]
    for head in range(query.shape[1]):
        scores = _product(query[:, head], key[:, head // group].T) * scale
        if soft_cap is not None:
            scores = (scores / soft_cap).tanh() * soft_cap
        scores = scores.where(visible, -math.inf)
        weights = (scores - scores.amax(1, keepdim=True)).exp()
        shares = bfloat16_factor(weights / weights.sum(1, keepdim=True), allow_bfloat16)
        heads.append(_product(shares, value[:, head // group]))
    return torch.stack(heads, dim=1)


def log_probabilities(logits: Tensor) -> Tensor:
    shifted = logits - logits.amax(-1, keepdim=True)
    return shifted - shifted.exp().sum(-1, keepdim=True).log()


def _product(left: Tensor, right: Tensor) -> Tensor:
    """torch sums 16-bit products in float32 too, but takes far longer over it on most CPUs."""
    wide = torch.promote_types(left.dtype, torch.float32)
    return (left.to(wide) @ right.to(wide)).to(left.dtype)
