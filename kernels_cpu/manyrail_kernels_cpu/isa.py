"""Chooses among the instruction sets that the kernels are built for."""

import importlib
from importlib.util import find_spec
from typing import Any


def usable_isas() -> list[str]:
    """The instruction sets that are built and that this processor runs, best first.

    Raises ImportError if the extension is missing or does not load.
    """
    # AMD's bfloat16 dot product does twice the work of its FMA. Intel's has not been timed.
    avx512_isas = ("avx512_bf16", "avx512") if _portable().is_amd() else ("avx512", "avx512_bf16")
    return [isa for isa in (*avx512_isas, "avx2", "neon", "portable") if is_usable(isa)]


def is_usable(isa: str) -> bool:
    """Whether this is one of `usable_isas()`. It runs no other set's code."""
    portable = _portable()
    if isa == "portable":
        return True
    processor_runs = getattr(portable, f"runs_{isa}", None)
    return bool(processor_runs and processor_runs() and find_spec(f"{__package__}._{isa}"))


def _portable() -> Any:
    """The build that runs anywhere, and so can ask what the processor has."""
    return importlib.import_module(f"{__package__}._portable")
