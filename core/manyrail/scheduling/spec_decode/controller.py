"""Decides which sequences get draft tokens, and how many."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

from manyrail.scheduling.sequence import Sequence
from manyrail.utils.numbers import ceil_div

_DECAY = 0.75  # of the acceptance counts, at each verification
_MAX_BACKOFF_TOKENS = 32


class Proposer(ABC):
    """Proposes draft tokens. A rejected draft costs time, and never changes the output."""

    min_acceptance_rate: float
    """A draft token pays only if it is at least this likely to be accepted."""

    @abstractmethod
    def propose(self, num_drafts: dict[Sequence, int]) -> dict[Sequence, list[int]]:
        """Up to so many draft tokens for each sequence."""

    @abstractmethod
    def free(self, sequence: Sequence) -> None:
        """Drops its state for a sequence that has stopped running."""

    @abstractmethod
    def reset(self) -> None:
        """Drops its state for every sequence."""

    def close(self) -> None:  # noqa: B027 - optional
        """Frees what it holds."""


@dataclass(slots=True)
class _Acceptance:
    """How one sequence's drafts have fared, the latest counting most."""

    accepted: float = 1.0
    rejected: float = 0.5
    backoff_tokens: int = 1
    backoff_until_length: int = 0

    def num_worthwhile_drafts(self, max_drafts: int, min_rate: float) -> int:
        """A draft counts only if all before it are accepted, so its odds fall with its place."""
        rate = self.accepted / (self.accepted + self.rejected)
        return sum(rate**place >= min_rate for place in range(1, max_drafts + 1))


class SpecDecodeController:
    """Adapts the number of draft tokens to the load, and to each sequence's acceptance rate.

    Drafts get only the tokens that a step has to spare while it is still bound by memory. A
    sequence whose drafts are rejected gets fewer, and then none, with exponential back-off.
    """

    def __init__(
        self,
        proposer: Proposer,
        max_drafts: int,
        max_step_tokens: int,
        count_valid_drafts: Callable[[int, list[int]], int] = lambda _, drafts: len(drafts),
    ) -> None:
        """`count_valid_drafts` tells how many drafts a request's grammar would let through."""
        self._proposer = proposer
        self._max_drafts = max_drafts
        self._max_step_tokens = max_step_tokens
        self._count_valid_drafts = count_valid_drafts
        self._acceptance: dict[Sequence, _Acceptance] = {}

    def propose(self, running: list[Sequence], token_budget: int) -> None:
        """Sets the sequences' draft tokens for the next step."""
        num_drafts = self._share_spare_tokens(running, token_budget)
        if not num_drafts:
            return
        for sequence, drafts in self._proposer.propose(num_drafts).items():
            num_allowed = self._count_valid_drafts(sequence.request.request_id, drafts)
            sequence.draft_token_ids = drafts[:num_allowed]
            if drafts and not num_allowed:  # no step will verify them, but they cost time
                self.record_acceptance(sequence, len(drafts), 0)

    def record_acceptance(self, sequence: Sequence, num_drafts: int, num_accepted: int) -> None:
        history = self._acceptance.setdefault(sequence, _Acceptance())
        num_rejected = 1 if num_accepted < num_drafts else 0  # the later ones were never tested
        history.accepted = history.accepted * _DECAY + num_accepted
        history.rejected = history.rejected * _DECAY + num_rejected
        if history.num_worthwhile_drafts(1, self._proposer.min_acceptance_rate):
            history.backoff_tokens = 1
        else:
            history.backoff_tokens = min(2 * history.backoff_tokens, _MAX_BACKOFF_TOKENS)
            history.backoff_until_length = len(sequence.token_ids) + history.backoff_tokens

    def free(self, sequence: Sequence) -> None:
        sequence.draft_token_ids = []
        self._acceptance.pop(sequence, None)
        self._proposer.free(sequence)

    def _share_spare_tokens(
        self, running: list[Sequence], token_budget: int
    ) -> dict[Sequence, int]:
        """How many drafts each sequence gets. Those of higher priority get more."""
        active = [sequence for sequence in running if sequence.paused_time is None]
        num_needed = sum(max(1, sequence.num_schedulable_tokens) for sequence in active)
        num_spare = min(self._max_step_tokens, token_budget) - num_needed
        num_drafts = {}
        for index, sequence in enumerate(active):
            count = 0
            if num_spare > 0:
                fair_share = ceil_div(num_spare, len(active) - index)
                count = min(fair_share, self._num_worthwhile_drafts(sequence))
            # Drafting starts from the last sampled token, so the host needs that first.
            sequence.needs_last_token_on_host = count > 0 or sequence.request.sampling.needs_history
            is_idle = not sequence.num_steps_in_flight and sequence.num_schedulable_tokens == 1
            if count > 0 and is_idle and sequence.num_output_tokens:
                num_drafts[sequence] = count
                num_spare -= count
        return num_drafts

    def _num_worthwhile_drafts(self, sequence: Sequence) -> int:
        history = self._acceptance.get(sequence) or _Acceptance()
        if len(sequence.token_ids) < history.backoff_until_length:
            return 0
        count = history.num_worthwhile_drafts(self._max_drafts, self._proposer.min_acceptance_rate)
        num_tokens_left = min(sequence.max_num_tokens, sequence.lookahead_end) - sequence.num_tokens
        return min(max(1, count), num_tokens_left - 1)
