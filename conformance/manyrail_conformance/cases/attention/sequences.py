"""The random sequences that the ops with a paged cache are tested on."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from manyrail_conformance.harness.context import CaseContext


@dataclass(frozen=True, eq=False)
class TokenSequence:
    """What an op is given for each token of a sequence. Every tensor is `[layers, length, ...]`."""

    queries: tuple[Tensor, ...]
    """The arguments of `attend` or `select`."""
    written: tuple[Tensor, ...]
    """The arguments of `write`."""
    selection_seed: int = 0
    """Decides what each query of sparse attention reads."""
    key_ends: np.ndarray | None = None
    """`[length]`: the position after the last key that each query sees. None is causal."""

    def __len__(self) -> int:
        return self.written[0].shape[1]


class Chunk(NamedTuple):
    """The tokens of one sequence that a step computes."""

    sequence: TokenSequence
    start: int
    end: int

    @property
    def num_tokens(self) -> int:
        return self.end - self.start

    @property
    def queries(self) -> list[Tensor]:
        return [x[:, self.start : self.end] for x in self.sequence.queries]

    @property
    def written(self) -> list[Tensor]:
        return [x[:, self.start : self.end] for x in self.sequence.written]

    @property
    def key_ends(self) -> np.ndarray:
        """The position after the last key that each query sees. No later chunk's is cached yet."""
        if self.sequence.key_ends is None:
            return np.arange(self.start, self.end) + 1
        return self.sequence.key_ends[self.start : self.end].clip(max=self.end)

    def head(self, max_tokens: int) -> "Chunk":
        """As many of its first tokens as fit, unless that would cut a bidirectional span."""
        ends = np.arange(self.start, self.end)[:max_tokens] + 1
        cuts = ends[ends == self.key_ends[:max_tokens]]
        return self._replace(end=int(cuts.max(initial=self.start)))

    def history(self) -> "Chunk":
        """The tokens before this chunk."""
        return Chunk(self.sequence, 0, self.start)

    def span_ends(self, span: int) -> slice:
        """Which of its tokens are the last of a span, and so write its entry."""
        return slice(-(self.start + 1) % span, None, span)

    def fused(self) -> Tensor:
        """All its inputs, as one fused projection gives them: `[tokens, layers, features]`."""
        parts = [x.flatten(2) for x in (*self.queries, *self.written)]
        return torch.cat(parts, dim=2).transpose(0, 1)


def focused_queries(
    ctx: CaseContext,
    key: Tensor,
    num_heads: int,
    strength: float,
    block_size: int,
    window: int | None = None,
    span: int = 1,
    key_ends: np.ndarray | None = None,
) -> Tensor:
    """Queries that favour a key on or just past an edge of their mask, or its span's last."""
    length = key.shape[1]
    position = np.arange(length)[:, None]
    first_hidden = position + 1 if key_ends is None else key_ends[:, None]
    window = window or length
    candidates = [
        first_hidden - 1,
        first_hidden,
        position - window + 1,  # the oldest key in the window
        position - window,
        position - position % block_size,  # the first key of the query's block
        position // 2,
    ]
    span_ends = [(candidate + 1) // span * span - 1 for candidate in candidates]
    return queries_focused_on(ctx, key, num_heads, strength, span_ends)


def queries_focused_on(
    ctx: CaseContext, key: Tensor, num_heads: int, strength: float, candidates: Sequence[np.ndarray]
) -> Tensor:
    """Random queries, each plus `strength` times the key at one of its candidate positions.

    Among hundreds of equally random keys, one too many or too few would be lost in rounding.
    `key` and the result are `[layers, length, heads, head_size]`, and a candidate is `[length, 1]`.
    """
    _, length, num_kv_heads, _ = key.shape
    choices = ctx.rng.integers(len(candidates), size=(length, num_heads))
    focus_positions = torch.from_numpy(np.choose(choices, candidates).clip(0, length - 1))
    kv_head_of_query = torch.arange(num_heads) // (num_heads // num_kv_heads)
    focus_keys = key.float()[:, focus_positions, kv_head_of_query]
    query = ctx.randn(*focus_keys.shape, dtype=torch.float32) + strength * focus_keys
    return query.to(key.dtype)


def random_selection(
    chunk: Chunk, num_heads: int, top_k: int, span: int = 1, only_complete: bool = False
) -> Tensor:
    """Spans that an indexer might choose, as `[layers, tokens, num_heads, top_k]`.

    A token gets the same ones in any chunk. The last span, where the causal mask ends, is among
    them at least half of the time.
    """
    num_layers = len(chunk.sequence.written[0])
    selection = np.full((num_layers, chunk.num_tokens, num_heads, top_k), -1)
    for token, position in enumerate(range(chunk.start, chunk.end)):
        rng = np.random.default_rng([chunk.sequence.selection_seed, position])
        num_spans = (position + 1) // span if only_complete else position // span + 1
        ranks = rng.random((num_layers, num_heads, num_spans))
        ranks[..., -1:] -= 0.5
        chosen = np.sort(ranks.argsort()[..., :top_k])
        selection[:, token, :, : chosen.shape[-1]] = chosen
    return torch.from_numpy(selection)
