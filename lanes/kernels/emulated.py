"""`manyrail`, for kernels that the processor does not run itself: its reports say "emulated"."""

import importlib
import os

from manyrail.cli.main import main
from manyrail_platforms.cpu.platform import CpuPlatform

if __name__ == "__main__":
    CpuPlatform.emulated = True
    if isa := os.environ.get("TRANSLATED_ISA", ""):  # it was compiled to other instructions
        import manyrail_kernels_cpu

        manyrail_kernels_cpu.usable_isas = lambda: [isa]
    if "AMX_MODEL" in os.environ:  # the model has the instructions, but CPUID does not list them
        vars(importlib.import_module("manyrail_kernels_cpu._portable"))["runs_amx"] = lambda: True
    main()
