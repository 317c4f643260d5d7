"""The loads whose steps are timed."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Scenario:
    """Sequences that decode together, each after a prompt of about 1,000 tokens."""

    title: str
    num_seqs: int
    max_model_len: int = 8192
    steps_per_round: int = 32
    sampling: dict[str, Any] = field(default_factory=dict)
    """Besides a temperature of 1."""
    settings: dict[str, Any] = field(default_factory=dict)


SCENARIOS = {
    "single": Scenario("One sequence", num_seqs=1, steps_per_round=256),
    "batch": Scenario("256 sequences, `max_model_len` 8k", num_seqs=256),
    "long": Scenario("The same at 128k", num_seqs=256, max_model_len=131072),
    "penalty": Scenario(
        "The same with `repetition_penalty`",
        num_seqs=256,
        max_model_len=131072,
        steps_per_round=16,
        sampling={"repetition_penalty": 1.05},
    ),
    "eager": Scenario("One sequence, eager", num_seqs=1, settings={"enforce_eager": True}),
}
