"""The sampler contract. The random stream is part of it, so a seed means the same everywhere.

Logits are `[rows, vocab_size]` in float32. Wherever tokens are ranked, ties go to the lowest id.
"""

from __future__ import annotations

from abc import abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from manyrail.sdk.op import Op, OpContext

if TYPE_CHECKING:
    from torch import Tensor

NO_TOKEN = -1
"""The token id returned for a row whose logits hold NaN or +inf, or leave no token to choose."""


class TokenMasks(NamedTuple):
    """Token bitmasks that restrict rows to allowed tokens, as structured output needs."""

    mask_of_row: Tensor  # [rows] int32: an index into `bits`, or -1 for no mask
    bits: Tensor  # [masks, ceil(vocab_size / 32)] int32: bit t % 32 of word t // 32 allows token t


class LogitEdits(NamedTuple):
    """Logit biases and penalties, as sparse edits: sorted by row, at most one per row and token.

    Each does, in order: `x += bias`; `x = x / repetition if x > 0 else x * repetition`;
    `x -= penalty`. A bias of -inf bans the token.
    """

    rows: Tensor  # [edits] int32
    token_ids: Tensor  # [edits] int32
    bias: Tensor  # [edits] float32: the logit bias
    repetition: Tensor  # [edits] float32: the repetition penalty
    penalty: Tensor  # [edits] float32: the presence and frequency penalties together


@dataclass(frozen=True)
class SamplingBatch:
    """Each row's sampling parameters, on the device."""

    temperature: Tensor  # [rows] float32; 0 is greedy
    min_p: Tensor  # [rows] float32; 0 is off
    top_k: Tensor  # [rows] int32, below vocab_size; 0 is off
    top_p: Tensor  # [rows] float32; 1 is off
    streams: Tensor
    """`[rows, 4]` int32, for the random numbers: seed low, seed high, position, sample index.

    If every row is greedy, the positions may be those of an earlier step.
    """
    all_greedy: bool
    """Whether every row is greedy. Known on the host, so that skipping work needs no sync."""
    any_filter: bool
    """Whether any row uses min-p, top-k or top-p; also known on the host."""
    masks: TokenMasks | None = None
    edits: LogitEdits | None = None


class Sampler(Op):
    """The whole sampler: `EditLogits`, `FilterLogits` and `DrawTokens`, fused.

    A supplier may implement this, or any of the three stages.
    """

    name = "sampler"

    def __init__(self, context: OpContext) -> None:
        self.context = context

    @abstractmethod
    def __call__(self, logits: Tensor, batch: SamplingBatch) -> Tensor:
        """Returns `[rows]` token ids in the index dtype, and leaves `logits` as they are."""


class SamplerStage(Op):
    """One stage of the default `Sampler`. It may overwrite the logits that it is given."""

    def __init__(self, context: OpContext) -> None:
        self.context = context

    @abstractmethod
    def __call__(self, logits: Tensor, batch: SamplingBatch) -> Tensor: ...


class EditLogits(SamplerStage):
    """Sets masked tokens to -inf, applies the edits, and returns the logits."""

    name = "edit_logits"


class FilterLogits(SamplerStage):
    """Applies min-p, top-k and top-p: returns the logits with filtered tokens at -inf.

    The likeliest token always stays.

    With `p = softmax(logits / temperature)`: min-p keeps `p >= min_p * max(p)`; of those, top-k
    keeps the first `top_k`; of those, top-p keeps the fewest that reach `top_p` of their total.
    """

    name = "filter_logits"


class DrawTokens(SamplerStage):
    """Samples a token id for each row, by the Gumbel-max trick.

    It returns `argmax(logits / temperature + noise)`, or the plain argmax for greedy rows.

    Token `t` takes word `t % 4` of Philox4x32-10, keyed by the seed's two words, at the counter
    `(t // 4, position, sample index, 0)`. With `u = (word + 0.5) / 2**32`, its noise is
    `-log(-log1p(-u))`: winning draws have a small `u`, where float32 is at its finest.
    """

    name = "draw_tokens"


class LogprobRows(NamedTuple):
    """The result of `Logprobs`, for each row of logits."""

    logprobs: Tensor  # [rows] float32: of the given token; NaN if the row holds NaN
    ranks: Tensor  # [rows], index dtype: of the given token, from 1
    top_ids: Tensor  # [rows, num_top], index dtype: likeliest first
    top_logprobs: Tensor  # [rows, num_top] float32


class Logprobs(Op):
    """Computes the logprob and rank of one token in each row, and the row's top logprobs."""

    name = "logprobs"

    def __init__(self, context: OpContext) -> None:
        self.context = context

    @abstractmethod
    def __call__(self, logits: Tensor, token_ids: Tensor, num_top: int) -> LogprobRows: ...
