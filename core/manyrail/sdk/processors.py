"""Custom changes to a request's logits."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor

LogitsProcessor = Callable[[Sequence[int], Sequence[int], "Tensor"], "Tensor"]
"""Takes the prompt's token ids, the output's so far, and `[vocab_size]` float32 device logits.

It returns the logits to sample from, and may change those that it was given. The result must
follow from the arguments alone: preemption makes it anew, and speculation calls it on guesses.
"""
