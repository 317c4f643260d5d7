"""The sampler, one row at a time, in numpy's float64, and the penalties before it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

_LOW_WORD = np.uint64(2**32 - 1)
_WORD_BITS = np.uint64(32)


class LogitEdit(NamedTuple):
    """One token's logit bias, repetition penalty, and summed frequency and presence penalties."""

    bias: float = 0.0
    repetition: float = 1.0
    penalty: float = 0.0

    def apply(self, logit: float) -> float:
        logit += self.bias
        logit = logit / self.repetition if logit > 0 else logit * self.repetition
        return logit - self.penalty


@dataclass(frozen=True)
class SamplingRow:
    """Logits, and all that decides which token is sampled from them."""

    logits: np.ndarray
    temperature: float = 1.0
    min_p: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    seed: int = 0
    position: int = 0
    sample_index: int = 0
    allowed: Sequence[int] | None = None
    edits: Mapping[int, LogitEdit] = field(default_factory=dict)

    @property
    def is_filtered(self) -> bool:
        return self.temperature > 0 and (self.min_p > 0 or self.top_k > 0 or self.top_p < 1)


@dataclass(frozen=True)
class History:
    """A sequence's tokens, and the penalties for them."""

    prompt: Sequence[int]
    output: Sequence[int]
    repetition: float = 1.0
    frequency: float = 0.0
    presence: float = 0.0


def penalized_logits(logits: np.ndarray, history: History) -> np.ndarray:
    """In float32, since each of the two operations on a logit is correctly rounded."""
    counts = np.bincount(np.array(history.output, int), minlength=len(logits))
    is_seen = counts > 0
    is_seen[list(history.prompt)] = True
    repetition = np.where(is_seen, history.repetition, 1).astype(np.float32)
    penalty = np.where(counts > 0, counts * history.frequency + history.presence, 0)
    repeated = np.where(logits > 0, logits / repetition, logits * repetition)
    result: np.ndarray = repeated - penalty.astype(np.float32)
    return result


def philox(counter: Sequence[Any], key: Sequence[int]) -> np.ndarray:
    """Philox4x32-10 (Salmon et al., 2011). The four words come last in the result's shape."""
    a, b, c, d = np.broadcast_arrays(*(np.asarray(word, np.uint64) for word in counter))
    for round_index in range(10):
        first_key = np.uint64((key[0] + round_index * 0x9E3779B9) % 2**32)
        second_key = np.uint64((key[1] + round_index * 0xBB67AE85) % 2**32)
        product_a = a * np.uint64(0xD2511F53)
        product_c = c * np.uint64(0xCD9E8D57)
        a = (product_c >> _WORD_BITS) ^ b ^ first_key
        c = (product_a >> _WORD_BITS) ^ d ^ second_key
        b = product_c & _LOW_WORD
        d = product_a & _LOW_WORD
    return np.stack([a, b, c, d], axis=-1)


def gumbel_noise(tokens: np.ndarray, seed: int, position: Any, sample_index: int) -> np.ndarray:
    """Each token's Gumbel noise. `position` may be an array that broadcasts with `tokens`."""
    words = philox([tokens // 4, position, sample_index, 0], [seed % 2**32, seed // 2**32])
    own_word = np.choose(tokens % 4, np.moveaxis(words, -1, 0))
    uniform = (own_word + 0.5) / 2**32
    noise: np.ndarray = -np.log(-np.log1p(-uniform))
    return noise


def ranking(logits: np.ndarray) -> np.ndarray:
    """Token ids, likeliest first, and the lowest id first among equals."""
    return np.argsort(-logits, kind="stable")


def edited_logits(row: SamplingRow) -> np.ndarray:
    """The logits after the row's mask and edits."""
    logits = row.logits.astype(np.float64)
    if row.allowed is not None:
        logits[~np.isin(np.arange(len(logits)), row.allowed)] = -np.inf
    for token, edit in row.edits.items():
        logits[token] = edit.apply(logits[token])
    return logits


def support(row: SamplingRow) -> np.ndarray:
    """The tokens that can be sampled. None can if the row holds NaN or +inf."""
    logits = edited_logits(row)
    if not (np.isfinite(row.logits.max()) and np.isfinite(logits.max())):
        return np.arange(0)
    if row.temperature == 0:
        return np.flatnonzero(logits == logits.max())[:1]
    if not row.is_filtered:
        return np.flatnonzero(logits > -np.inf)
    tokens = ranking(logits)[: np.count_nonzero(logits > -np.inf)]
    probs = np.exp((logits[tokens] - logits.max()) / row.temperature)
    num_kept = min(int(np.count_nonzero(probs >= row.min_p)), row.top_k or len(tokens))
    if row.top_p < 1:
        cumulative = probs[:num_kept].cumsum()
        num_kept = int(np.argmax(cumulative >= row.top_p * cumulative[-1])) + 1
    return tokens[:num_kept]


def gumbel_scores(row: SamplingRow, known_support: np.ndarray | None = None) -> np.ndarray:
    """Scaled logits plus noise, whose argmax is the sampled token. -inf outside the support."""
    result = np.full(len(row.logits), -np.inf)
    tokens = support(row) if known_support is None else known_support
    if len(tokens):
        logits = edited_logits(row)[tokens]
        result[tokens] = (logits - logits.max()) / (row.temperature or 1.0)
        result[tokens] += gumbel_noise(tokens, row.seed, row.position, row.sample_index)
    return result
