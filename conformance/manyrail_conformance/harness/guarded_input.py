"""A kernel's input that can tell whether the kernel wrote to it, or went out of its bounds."""

import torch
from torch import Tensor

from manyrail_conformance.harness.context import CaseContext

_GUARD_WIDTH = 16


class GuardedInput:
    """A tensor on the device. If `strided`, it is a view into wider rows.

    The guard columns on both sides hold NaN, so that reading them shows as well as writing them.
    """

    def __init__(self, ctx: CaseContext, x: Tensor, strided: bool = True) -> None:
        self._ctx = ctx
        self._strided = strided
        if strided:
            guard = x.new_full((len(x), _GUARD_WIDTH), torch.nan)
            self._host_copy = torch.hstack([guard, x.flatten(1), guard])
            self._buffer = ctx.to_device(self._host_copy)
            self.view = self._buffer[:, _GUARD_WIDTH:-_GUARD_WIDTH].view(x.shape)
        else:
            self._host_copy = x
            self._buffer = ctx.to_device(x)
            self.view = self._buffer

    def expect_unchanged(self, may_overwrite: bool = False) -> None:
        """If the op `may_overwrite` its input, only the guard columns are checked."""
        actual = self._buffer.cpu()
        if torch.equal(actual, self._host_copy):  # far cheaper, but false wherever there is NaN
            return
        if not may_overwrite:
            self._ctx.expect_equal("an input was changed", actual, self._host_copy)
        elif self._strided:
            for guard in (slice(_GUARD_WIDTH), slice(-_GUARD_WIDTH, None)):
                label = "memory beside an input was changed"
                self._ctx.expect_equal(label, actual[:, guard], self._host_copy[:, guard])
