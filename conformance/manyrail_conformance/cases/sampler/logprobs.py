"""The checks of the op that gives users a token's logprob and rank, and the top logprobs."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from manyrail import sdk
from manyrail_conformance.harness.assertions import expect
from manyrail_conformance.harness.case import Case
from manyrail_conformance.harness.context import CaseContext, torch_dtype
from manyrail_conformance.oracle.ops import logprobs


def cases(_capabilities: sdk.Capabilities) -> Iterator[Case]:
    checks = {"values": _values, "ties": _ties, "nan": _nan, "invariance": _invariance}
    for name, check in checks.items():
        for vocab_size in (301, 4099, 151_936):
            yield Case(
                f"sampler/logprobs/{name}/vocab{vocab_size}",
                partial(check, vocab_size=vocab_size),
                op=sdk.Logprobs.name,
                quick=vocab_size < 10_000,
            )


class _LogprobsRunner:
    """The kernel, with random logits and token ids that a check may change before it runs."""

    def __init__(self, ctx: CaseContext, vocab_size: int) -> None:
        self._ctx = ctx
        ctx.at_scale(vocab_size=vocab_size)
        self._kernel = ctx.build_kernel(torch_dtype(ctx.capabilities.dtypes[0]), sdk.Logprobs)
        num_rows = ctx.valid_num_tokens(9)
        self.logits = ctx.randn(num_rows, vocab_size, dtype=torch.float32, scale=4)
        token_ids = ctx.rng.integers(vocab_size, size=num_rows)
        self.token_ids = torch.from_numpy(token_ids).to(ctx.index_dtype)

    def run(self, num_top: int, rows: Tensor | slice = slice(None)) -> sdk.LogprobRows:
        ctx = self._ctx
        logits = ctx.to_device(self.logits[rows])
        token_ids = ctx.to_device(self.token_ids[rows])
        result = sdk.LogprobRows(*self._kernel(logits, token_ids, num_top))
        ctx.expect_equal("the logits were changed", logits.cpu(), self.logits[rows])
        ctx.benchmark(lambda: self._kernel(logits, token_ids, num_top)[0])
        num_rows = len(token_ids)
        return sdk.LogprobRows(
            ctx.to_host("logprobs", result.logprobs, torch.float32, [num_rows]),
            ctx.to_host("ranks", result.ranks, ctx.index_dtype, [num_rows]),
            ctx.to_host("top_ids", result.top_ids, ctx.index_dtype, [num_rows, num_top]),
            ctx.to_host("top_logprobs", result.top_logprobs, torch.float32, [num_rows, num_top]),
        )

    def check(self, result: sdk.LogprobRows, rows: slice = slice(None)) -> None:
        ctx = self._ctx
        logits = self.logits[rows]
        arguments = (self.token_ids[rows], result.top_ids.shape[1])
        exact = sdk.LogprobRows(*logprobs(logits.double(), *arguments))
        baseline = sdk.LogprobRows(*logprobs(logits, *arguments))
        actual = sdk.LogprobRows(*(field[rows] for field in result))
        ctx.expect_equal("ranks", actual.ranks, exact.ranks)
        ctx.expect_equal("top_ids", actual.top_ids, exact.top_ids)
        # As one row: a logprob near zero is no more exact than the logits that it came from.
        ctx.expect_close("logprobs", *map(_all_logprobs, (actual, exact, baseline)))


def _all_logprobs(rows: sdk.LogprobRows) -> Tensor:
    return torch.cat([rows.logprobs, rows.top_logprobs.flatten()])


def _values(ctx: CaseContext, vocab_size: int) -> None:
    """Agrees with the oracle, also where logits are -inf or too large for `exp`."""
    op = _LogprobsRunner(ctx, vocab_size)
    op.logits[::2] += 200
    op.logits[::3, ::2] = -torch.inf
    for num_top in (0, 1, 20):
        op.check(op.run(num_top))


def _ties(ctx: CaseContext, vocab_size: int) -> None:
    """Equal tokens are ranked and listed lowest id first."""
    op = _LogprobsRunner(ctx, vocab_size)
    op.logits = (op.logits / 4).round()
    op.logits[0] = 0
    op.check(op.run(num_top=20))


def _nan(ctx: CaseContext, vocab_size: int) -> None:
    """NaN anywhere in a row makes its logprob NaN, and leaves the other rows alone."""
    op = _LogprobsRunner(ctx, vocab_size)
    op.logits[0, -1] = torch.nan
    op.token_ids[0] = 3
    result = op.run(num_top=5)
    expect(result.logprobs[0].isnan(), f"a row with NaN has the logprob {result.logprobs[0]}")
    op.check(result, rows=slice(1, None))


def _invariance(ctx: CaseContext, vocab_size: int) -> None:
    """Declared invariant: a row has the same bits in any batch, however many tokens are listed."""
    op = _LogprobsRunner(ctx, vocab_size)
    ctx.require_declared("invariant")
    full = op.run(num_top=20)
    for num_rows, num_top in ((1, 0), (3, 5)):
        batch_size = ctx.valid_num_tokens(num_rows)
        rows = torch.from_numpy(ctx.rng.integers(len(op.token_ids), size=batch_size))
        result = op.run(num_top, rows)
        ctx.expect_equal("logprobs", result.logprobs, full.logprobs[rows])
        ctx.expect_equal("top_logprobs", result.top_logprobs, full.top_logprobs[rows, :num_top])
