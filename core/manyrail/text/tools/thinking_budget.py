"""Follows one sequence's output, and says which tokens must come next to end its reasoning."""

import codecs
from collections import deque

from manyrail.sdk.scheduling import ThinkingBudget
from manyrail.text.tokenizer import Tokenizer
from manyrail.text.tools.parsers import REASONING_PARSERS

# Reasoning that resumes after part of an answer may run for this many tokens. With none, each of
# an answer's tokens would have to be seen before the next is sampled.
_RESUMED_REASONING_TOKENS = 32


class ThinkingBudgetTracker:
    """Counts reasoning tokens, with the parser that the reply will be read by.

    It goes by text, since a marker may be tokenized in many ways. What it forces depends on the
    output alone, and not on when it is asked.
    """

    def __init__(self, budget: ThinkingBudget, tokenizer: Tokenizer) -> None:
        reasoning = REASONING_PARSERS[budget.reasoning_parser]
        assert reasoning is not None
        self._budget = budget
        self._tokenizer = tokenizer
        self._markers = reasoning.markers
        self._parser = reasoning.create_parser(budget.starts_in_reasoning)
        self._token_ids: list[int] = []
        self._partial_char = b""
        self._num_reasoning_tokens = 0
        self._min_forced_index = 0
        self._has_forced = False
        self._forced_token_ids: deque[int] = deque()
        self._end_reasoning_if_due()

    @property
    def forced_token_id(self) -> int | None:
        """The token that must come next, if any."""
        return self._forced_token_ids[0] if self._forced_token_ids else None

    @property
    def first_forcible_index(self) -> int:
        """No output token before this one will be forced, whatever is sampled meanwhile."""
        if self._forced_token_ids:
            return len(self._token_ids)
        num_left = max(0, self._budget.max_tokens - self._num_reasoning_tokens)
        return max(len(self._token_ids) + num_left, self._min_forced_index)

    def add_token(self, token_id: int) -> None:
        self._token_ids.append(token_id)
        was_open = self._parser.state == "open"
        self._parser.feed(self._decode(token_id))
        if self._parser.state == "closed":
            self._min_forced_index = len(self._token_ids) + _RESUMED_REASONING_TOKENS
        elif self._parser.state == "open" and was_open:
            self._num_reasoning_tokens += 1

        if token_id == self.forced_token_id:
            self._forced_token_ids.popleft()
        else:  # nothing was forced, or a grammar ruled it out
            self._forced_token_ids.clear()
        if not self._forced_token_ids:
            self._end_reasoning_if_due()

    def _end_reasoning_if_due(self) -> None:
        is_due = self._parser.state == "open" and self.first_forcible_index <= len(self._token_ids)
        if not is_due or self._partial_char:
            return
        ending = self._budget.end_token_ids
        if self._has_forced:  # the model went back to reasoning, so it is given no choice now
            ending += self._budget.answer_header_token_ids
        self._has_forced = True
        # The model may have begun to write the ending itself.
        num_written = max(
            length
            for length in range(len(self._budget.end_token_ids))
            if not length or tuple(self._token_ids[-length:]) == ending[:length]
        )
        self._forced_token_ids.extend(ending[num_written:])

    def _decode(self, token_id: int) -> str:
        """Returns the text that a token completes, without the special tokens that are skipped."""
        tokenizer = self._tokenizer
        if token_id in tokenizer.special_ids:
            self._partial_char = b""
            token = tokenizer.backend.id_to_token(token_id)
            return token if token in self._markers else ""
        data = self._partial_char + tokenizer.token_bytes(token_id)
        try:
            text, num_decoded = codecs.utf_8_decode(data, "strict", False)
        except UnicodeDecodeError:  # there is no character to wait for
            text = data.decode(errors="replace")
            num_decoded = len(data)
        self._partial_char = data[num_decoded:]
        return text
