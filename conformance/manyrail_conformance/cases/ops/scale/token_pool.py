"""Steps of any size, each made of copies of a few tokens whose results the oracle has given."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from manyrail_conformance.cases.ops.op_runner import OpConfig, OpRunner
from manyrail_conformance.harness.context import CaseContext


class TokenPool:
    """A kernel and its few distinct tokens. A step is given by `picks`, its rows' tokens."""

    def __init__(self, ctx: CaseContext, config: OpConfig, num_distinct: int = 13) -> None:
        self._ctx = ctx
        self.op = OpRunner(ctx, config, timed=False)
        self._tokens = self.op.setup.make_inputs(num_distinct)
        self._exact, self._baseline = self.op.expected(self._tokens)

    def pick(self, num_tokens: int) -> Tensor:
        """A step of about this size, in which the tokens occur equally often, in random order."""
        rng = self._ctx.rng
        tokens = rng.permutation(len(self._tokens[0]))
        picks = np.resize(tokens, self.op.valid_num_tokens(num_tokens))
        return torch.from_numpy(rng.permutation(picks))

    def inputs(self, picks: Tensor) -> list[Tensor]:
        return [x.index_select(0, picks) for x in self._tokens]

    def device_inputs(self, picks: Tensor) -> list[Tensor]:
        return [self._ctx.to_device(x) for x in self.inputs(picks)]

    def run_and_check(self, label: str, num_tokens: int, strided: bool = False) -> None:
        picks = self.pick(num_tokens)
        results = self.op.run(self.inputs(picks), strided)
        self.check(f"{label}{len(picks)} tokens", picks, results)

    def check_calls(
        self, label: str, picks: Sequence[Tensor], results: Sequence[Sequence[Tensor]]
    ) -> None:
        """Checks the device's results of many calls, as if they had been one step."""
        all_picks = torch.cat(list(picks))
        joined = [torch.cat(parts) for parts in zip(*results, strict=True)]
        self.check(label, all_picks, self.op.to_host(joined, [all_picks]))

    def check(self, label: str, picks: Tensor, results: Sequence[Tensor]) -> None:
        """Holds every row to the tolerance, by comparing the worst copy of each token."""
        tokens = picks.unique()
        copies = [(picks == token).nonzero()[:, 0] for token in tokens]
        worst_copies = []
        for result, exact in zip(results, self._exact, strict=True):
            rows = [
                _worst_row(result, rows, exact[token])
                for token, rows in zip(tokens, copies, strict=True)
            ]
            worst_copies.append(result[rows])
        exact_rows = [x[tokens] for x in self._exact]
        baseline_rows = [x[tokens] for x in self._baseline]
        self.op.compare(f"{label}, by distinct token", worst_copies, exact_rows, baseline_rows)


def _worst_row(result: Tensor, rows: Tensor, exact: Tensor) -> int:
    """Which of these rows is furthest from `exact`. One with NaN is."""
    if len(rows) == 1 or exact.numel() == 0:
        return int(rows[0])
    errors = result.index_select(0, rows).float().sub_(exact.float()).abs_()
    return int(rows[errors.view(len(rows), -1).amax(1).argmax()])
