"""Runs Triton kernels on the host, from the IR that Triton's compiler makes of them.

`ttir` gets the IR, `lowering` turns it into instructions on whole tiles, and machine.h runs those.
That tests a kernel's types, logic, masks and indexing. It cannot show races, or speed.
"""

from manyrail_kernels_triton.emulator.launcher import EmulatedLauncher

__all__ = ["EmulatedLauncher"]
