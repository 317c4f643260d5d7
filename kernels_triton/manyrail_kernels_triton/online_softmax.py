"""Device functions for attention's online softmax."""

import triton
import triton.language as tl

_LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def empty_state(BLOCK_M: tl.constexpr, HEAD_SIZE_PADDED: tl.constexpr) -> tuple[tl.tensor, ...]:
    """The softmax state of no keys: each row's maximum, its sum of exponentials, and its output."""
    row_max = tl.full((BLOCK_M,), -float("inf"), tl.float32)
    row_sum = tl.full((BLOCK_M,), 0.0, tl.float32)
    acc = tl.full((BLOCK_M, HEAD_SIZE_PADDED), 0.0, tl.float32)
    return row_max, row_sum, acc


@triton.jit
def initial_state(
    prior_scores: tl.tensor,
    prior_values: tl.tensor,
    rows: tl.tensor,
    row_mask: tl.tensor,
    HEAD_SIZE: tl.constexpr,
    HEAD_SIZE_PADDED: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """The state before any cached key. A prior, an `sdk.PartialAttention`, counts as one key."""
    row_max, row_sum, acc = empty_state(rows.shape[0], HEAD_SIZE_PADDED)
    if prior_scores is not None:
        row_max = tl.load(prior_scores + rows, row_mask, 0.0)
        row_sum += 1
    if prior_values is not None:
        dims = tl.arange(0, HEAD_SIZE_PADDED)[None, :]
        mask = row_mask[:, None] & (dims < HEAD_SIZE)
        acc = tl.load(prior_values + rows[:, None] * HEAD_SIZE + dims, mask, 0.0).to(tl.float32)
    return row_max, row_sum, acc


@triton.jit
def store_log_sums(
    log_sums: tl.tensor,
    rows: tl.tensor,
    row_mask: tl.tensor,
    row_max: tl.tensor,
    row_sum: tl.tensor,
) -> None:
    """Stores a final state's log-sum-exp, if it is wanted."""
    if log_sums is not None:
        tl.store(log_sums + rows, row_max + tl.log(row_sum), row_mask)


@triton.jit
def _tanh(x: tl.tensor) -> tl.tensor:
    # Near zero the closed form cancels, and the series is exact to float32.
    square = x * x
    series = x * (
        1 + square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * (62 / 2835))))
    )
    return tl.where(square < 0.0625, series, 1 - 2 / (tl.exp(2 * x) + 1))


@triton.jit
def dot_products(query: tl.tensor, keys: tl.tensor, BLOCK_K: tl.constexpr) -> tl.tensor:
    """`query @ keys.T`, summed in float32.

    Each warp holds its operands at their whole width, unless `BLOCK_K` slices the heads. The slices
    are then a batch of products, which the warps divide among them.
    """
    keys = keys.to(query.dtype)
    if BLOCK_K == 0 or query.shape[1] <= BLOCK_K:
        products = tl.dot(query, tl.trans(keys), input_precision="ieee")
    else:
        num_slices: tl.constexpr = query.shape[1] // BLOCK_K
        query = tl.permute(tl.reshape(query, (query.shape[0], num_slices, BLOCK_K)), (1, 0, 2))
        keys = tl.permute(tl.reshape(keys, (keys.shape[0], num_slices, BLOCK_K)), (1, 2, 0))
        products = tl.sum(tl.dot(query, keys, input_precision="ieee"), 0)
    return products


@triton.jit
def cap_scores(scores: tl.tensor, SOFT_CAP: tl.constexpr) -> tl.tensor:
    if SOFT_CAP is not None:
        scores = SOFT_CAP * _tanh(scores / SOFT_CAP)
    return scores


@triton.jit
def mask_scores(
    scores: tl.tensor,
    distance: tl.tensor,
    SLIDING_WINDOW: tl.constexpr,
    min_distance: tl.tensor = 0,
) -> tl.tensor:
    """Hides the keys that a row does not see. `distance` is the query's position minus the key's.

    A row whose `min_distance` is negative sees that many later keys.
    """
    visible = distance >= min_distance
    if SLIDING_WINDOW is not None:
        visible &= distance < SLIDING_WINDOW
    return tl.where(visible, scores, -float("inf"))


@triton.jit
def _fast_exp(x: tl.tensor) -> tl.tensor:
    """`tl.exp` but for subnormal results, whose handling more than doubles the instructions."""
    return tl.exp2(x * _LOG2_E)


@triton.jit
def exponentiate(row_max: tl.tensor, scores: tl.tensor) -> tuple[tl.tensor, ...]:
    """Each row's new maximum, the exponentials relative to it, and the factor for earlier sums."""
    new_max = tl.maximum(row_max, tl.max(scores, 1))
    shift = tl.where(new_max == -float("inf"), 0.0, new_max)
    return new_max, _fast_exp(scores - shift[:, None]), _fast_exp(row_max - shift)


@triton.jit
def accumulate(acc: tl.tensor, alpha: tl.tensor, probs: tl.tensor, values: tl.tensor) -> tl.tensor:
    """`acc * alpha + probs @ values`, summed in float32."""
    return tl.dot(probs.to(values.dtype), values, acc * alpha[:, None], input_precision="ieee")


@triton.jit
def online_softmax_step(
    row_max: tl.tensor, row_sum: tl.tensor, acc: tl.tensor, scores: tl.tensor, values: tl.tensor
) -> tuple[tl.tensor, ...]:
    """Adds a tile of keys. Those that are masked for a row leave its state as is, bit for bit."""
    new_max, probs, alpha = exponentiate(row_max, scores)
    acc = accumulate(acc, alpha, probs, values)
    return new_max, row_sum * alpha + tl.sum(probs, 1), acc


@triton.jit
def normalize(
    row_max: tl.tensor, row_sum: tl.tensor, acc: tl.tensor, sinks: tl.tensor, heads: tl.tensor
) -> tl.tensor:
    """The output of a final state. A sink has no value, so it adds only to the denominator."""
    if sinks is not None:
        row_sum += tl.exp(tl.load(sinks + heads) - row_max)
    return acc / row_sum[:, None]
