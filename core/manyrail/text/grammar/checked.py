"""A grammar that has passed its trial, as it travels from the intake to the engine."""

from typing import NamedTuple

_COMMENT = "\n// checked: "


class CheckedGrammar(NamedTuple):
    lark: str
    owner: str = ""
    """Names the user's request, whose sequences share one allowance of work."""
    compile_seconds: float = 0.0
    """Of processor time, in the trial."""

    def write(self) -> str:
        """For `SamplingSpec.grammar`. It is still Lark: the rest goes into a last comment."""
        return f"{self.lark}{_COMMENT}{self.owner} {self.compile_seconds:.6f}"

    @staticmethod
    def read(text: str) -> "CheckedGrammar":
        lark, comment, notes = text.rpartition(_COMMENT)
        if not comment:
            return CheckedGrammar(text)
        owner, seconds = notes.split(" ")
        return CheckedGrammar(lark, owner, float(seconds))
