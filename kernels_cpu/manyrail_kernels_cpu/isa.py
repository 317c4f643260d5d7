"""Chooses among the instruction sets that the kernels are built for."""

import importlib
import logging
from functools import cache
from importlib.util import find_spec
from typing import Any

from manyrail_kernels_cpu.self_check import find_faults

logger = logging.getLogger("manyrail.platforms.cpu")


def usable_isas() -> list[str]:
    """The instruction sets that are built and that this processor runs, best first.

    Raises ImportError if the extension is missing or does not load.
    """
    # AMD's bfloat16 dot product does twice the work of its FMA. Intel's has not been timed.
    avx512_isas = ("avx512_bf16", "avx512") if _portable().is_amd() else ("avx512", "avx512_bf16")
    return [isa for isa in ("amx", *avx512_isas, "avx2", "neon", "portable") if is_usable(isa)]


def is_usable(isa: str) -> bool:
    """Whether this is one of `usable_isas()`. Only asking for `amx` runs tile instructions."""
    portable = _portable()
    if isa == "portable":
        return True
    processor_runs = getattr(portable, f"runs_{isa}", None)
    if not (processor_runs and processor_runs()):
        return False
    return _amx_works() if isa == "amx" else find_spec(f"{__package__}._{isa}") is not None


def _portable() -> Any:
    """The build that runs anywhere, and so can ask what the processor has."""
    return importlib.import_module(f"{__package__}._portable")


@cache
def _amx_works() -> bool:
    """The AMX kernels have run only on a software model, so each process checks them first."""
    try:
        faults = ", ".join(find_faults("amx", trusted_isa="avx512_bf16"))
    except ModuleNotFoundError:
        problem = "its kernels were not built, which takes GCC 11 and binutils 2.36 or later"
    except ImportError as error:
        problem = str(error)
    else:
        if not faults:
            return True
        problem = f"it failed the self-check: {faults}"
    logger.warning("Not using this processor's AMX: %s", problem)
    return False
