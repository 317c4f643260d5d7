"""The sampler contract. The random stream is part of it, so a seed means the same everywhere.

A row is one token to sample: a sequence has one, and one more for each draft. Padding rows are
greedy, with no mask or edit. Wherever tokens are ranked, ties go to the lowest id.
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

    mask_of_row: Tensor
    """`[rows]`, in int32: an index into `bits`, or -1 for no mask. Rows may share one."""
    bits: Tensor
    """`[masks, ceil(vocab_size / 32)]`, in int32.

    Token `t` is allowed if `(bits[mask, t // 32] >> (t % 32)) & 1`, so the sign bit is a token's
    too. Bits past the vocabulary mean nothing.
    """


class LogitEdits(NamedTuple):
    """Logit biases and penalties, as sparse edits: sorted by row, at most one per row and token.

    Each changes `x = logits[row, token_id]`, in this order:

        x = x + bias
        x = x / repetition if x > 0 else x * repetition
        x = x - penalty

    The engine sends biases and bans this way, and leaves penalties to `ApplyPenalties`.
    """

    rows: Tensor
    """`[edits]`, in int32: each edit's row of the logits."""
    token_ids: Tensor
    """`[edits]`, in int32: its column."""
    bias: Tensor
    """`[edits]`, in float32: the logit bias. -inf bans the token."""
    repetition: Tensor
    """`[edits]`, in float32: the repetition penalty, which is positive. 1 is off."""
    penalty: Tensor
    """`[edits]`, in float32: the presence and frequency penalties together."""


@dataclass(frozen=True)
class SamplingBatch:
    """Each row's sampling parameters, on the device. Steps share its tensors, so only read them."""

    temperature: Tensor
    """`[rows]`, in float32. 0 is greedy."""
    min_p: Tensor
    """`[rows]`, in float32. 0 is off."""
    top_k: Tensor
    """`[rows]`, in int32, and below `vocab_size`. 0 is off."""
    top_p: Tensor
    """`[rows]`, in float32. 1 is off."""
    streams: Tensor
    """`[rows, 4]`, in int32: each row's `seed_low, seed_high, position, sample_index`.

    Each is the bits of an unsigned 32-bit word, so it may read as negative. The first two are the
    halves of a 64-bit seed. `position` is that of the new token in its sequence, prompt included,
    and `sample_index` tells a request's `n` samples apart.

    If every row is greedy, the positions may be those of an earlier step.
    """
    all_greedy: bool
    """Whether every row is greedy. Known on the host, so that skipping work needs no sync."""
    any_filter: bool
    """Whether any row that is not greedy uses min-p, top-k or top-p. Also known on the host."""
    masks: TokenMasks | None = None
    """None if no row has a mask."""
    edits: LogitEdits | None = None
    """None if no row has an edit."""


class Sampler(Op):
    """The whole sampler: `EditLogits`, `FilterLogits` and `DrawTokens`, fused.

    A supplier may implement this, or any of the three stages.
    """

    name = "sampler"

    def __init__(self, context: OpContext) -> None:
        """Keeps `context` as `self.context`."""
        self.context = context

    @abstractmethod
    def __call__(self, logits: Tensor, batch: SamplingBatch) -> Tensor:
        """Samples a token for each row, and leaves `logits` as they are.

        A row gives `NO_TOKEN` if it holds NaN or +inf, even under its mask, or if its largest logit
        is not finite after the mask and edits.

        Args:
            logits: Contiguous `[rows, vocab_size]`, in float32.

        Returns:
            `[rows]` token ids, in the index dtype.
        """


class SamplerStage(Op):
    """One stage of the default `Sampler`. It may overwrite the logits that it is given."""

    def __init__(self, context: OpContext) -> None:
        """Keeps `context` as `self.context`."""
        self.context = context

    @abstractmethod
    def __call__(self, logits: Tensor, batch: SamplingBatch) -> Tensor:
        """Runs the stage. It is called in every step, even with nothing to do.

        Args:
            logits: `[rows, vocab_size]`, in float32. It may be overwritten.

        Returns:
            The new logits, `[rows, vocab_size]` in float32, which may be the same tensor.
        """


class EditLogits(SamplerStage):
    """The sampler's first stage: sets masked tokens to -inf, and then applies the edits.

    Its logits may hold NaN or infinities.
    """

    name = "edit_logits"


class FilterLogits(SamplerStage):
    """The second stage: applies min-p, top-k and top-p, by setting filtered tokens to -inf.

    With `p = softmax(logits / temperature)`: min-p keeps `p >= min_p * max(p)`; of those, top-k
    keeps the first `top_k`; of those, top-p keeps the fewest that reach `top_p` of their total.

    The likeliest token always stays, and what stays keeps its value: the temperature is not applied
    to the result. Each row's largest logit is finite, since `Sampler` replaces the other rows.
    """

    name = "filter_logits"


class DrawTokens(SamplerStage):
    """The last stage: samples a token id for each row, by the Gumbel-max trick.

    It returns `argmax((logits - max(logits)) / temperature + noise)`, or the plain argmax for a
    greedy row. Each row's largest logit is finite, and a token at -inf is never drawn.

    The noise of token `t` comes from its row of `SamplingBatch.streams`:

        counter = (t // 4, position, sample_index, 0)
        word = philox(counter, key=(seed_low, seed_high))[t % 4]
        u = (word + 0.5) / 2**32
        noise = -log(-log1p(-u))

    Winning draws have a small `u`, where float32 is at its finest. In float32, clamp `u` to at most
    `1 - 2**-24`, or it may round to 1.

    `philox` is Philox4x32-10, on unsigned 32-bit words. It starts from `c0, c1, c2, c3 = counter`
    and `k0, k1 = key`, and returns `c0, c1, c2, c3` after ten rounds of:

        high0, low0 = divmod(0xD2511F53 * c0, 2**32)
        high1, low1 = divmod(0xCD9E8D57 * c2, 2**32)
        c0, c1, c2, c3 = high1 ^ c1 ^ k0, low1, high0 ^ c3 ^ k1, low0
        k0, k1 = (k0 + 0x9E3779B9) % 2**32, (k1 + 0xBB67AE85) % 2**32

    For example, the seed `0x89ABCDEF01234567` at position 17 of sample 2 has the stream
    `[19088743, -1985229329, 17, 2]`, which gives:

    | Token | Word | Noise |
    |---|---|---|
    | 0 | 0xA0557007 | 0.015813 |
    | 1 | 0x6BB07B9F | 0.605377 |
    | 2 | 0x8ED61E0A | 0.202921 |
    | 3 | 0x8CF5C5D4 | 0.223271 |
    | 4 | 0x27A2FE4D | 1.782492 |
    | 5 | 0x902AB51C | 0.188538 |
    """

    name = "draw_tokens"

    @abstractmethod
    def __call__(self, logits: Tensor, batch: SamplingBatch) -> Tensor:
        """Draws the tokens.

        Args:
            logits: `[rows, vocab_size]`, in float32. It may be overwritten.

        Returns:
            `[rows]` token ids, in the index dtype.
        """


class Penalties(NamedTuple):
    """What the repetition, frequency and presence penalties of a step depend on."""

    sequence_of_row: Tensor
    """`[rows]`, in int32: each row's sequence, or -1 for no penalties. Rows may share one."""
    counts: Tensor
    """`[sequences, vocab_size]`, in int32, and contiguous.

    Twice the number of times that the sequence has output the token, plus 1 if its prompt has it.
    A sequence that no row names may hold anything.
    """
    repetition: Tensor
    """`[sequences]`, in float32: the repetition penalty, which is positive. 1 is off."""
    table_starts: Tensor
    """`[sequences]`, in int32: where the sequence's part of `table` starts."""
    table: Tensor
    """`[entries]`, in float32: the frequency and presence penalties together, by count.

    They are looked up so that they round alike on devices with and without float64.
    """
    drafts: Tensor | None = None
    """`[rows, max_drafts]`, in int32, and padded with -1: tokens that only this row has output.

    None if no row has any.
    """


class ApplyPenalties(Op):
    """Applies penalties from token counts that stay on the device. It runs before the `Sampler`.

    In a row whose sequence is `s`, each `x = logits[row, token_id]` becomes:

        count = counts[s, token_id] + 2 * sum(drafts[row] == token_id)
        if count > 0:
            x = x / repetition[s] if x > 0 else x * repetition[s]
            x = x - table[table_starts[s] + count // 2]

    Each operation is correctly rounded. Every other logit keeps its value.
    """

    name = "apply_penalties"

    def __init__(self, context: OpContext) -> None:
        """Keeps `context` as `self.context`."""
        self.context = context

    @abstractmethod
    def __call__(self, logits: Tensor, penalties: Penalties) -> Tensor:
        """Runs in each step that has a penalty, and only reads `penalties`.

        Args:
            logits: `[rows, vocab_size]`, in float32. Its row stride may be larger, it may hold NaN
                or infinities, and it may be overwritten.

        Returns:
            The new logits, `[rows, vocab_size]` in float32, which may be the same tensor.
        """


class LogprobRows(NamedTuple):
    """The result of `Logprobs`, for each row of logits."""

    logprobs: Tensor
    """`[rows]`, in float32: of the given token. NaN if the row holds NaN."""
    ranks: Tensor
    """`[rows]`, in the index dtype: of the given token, from 1. Equal logits rank by id."""
    top_ids: Tensor
    """`[rows, num_top]`, in the index dtype, the likeliest first."""
    top_logprobs: Tensor
    """`[rows, num_top]`, in float32: of those tokens."""


class Logprobs(Op):
    """Computes the logprob and rank of one token in each row, and the row's top logprobs."""

    name = "logprobs"

    def __init__(self, context: OpContext) -> None:
        """Keeps `context` as `self.context`."""
        self.context = context

    @abstractmethod
    def __call__(self, logits: Tensor, token_ids: Tensor, num_top: int) -> LogprobRows:
        """Reads them from `log_softmax(logits)`, with no temperature.

        Args:
            logits: Contiguous `[rows, vocab_size]`, in float32.
            token_ids: `[rows]`, in the index dtype. It never holds `NO_TOKEN`.
            num_top: How many top logprobs to return, which may be 0.
        """
