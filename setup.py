"""Builds the CPU kernels: the same sources, as one extension for each instruction set.

Separate extensions keep the linker from mixing one set's inline functions into another's code.
"""

import copy
import platform
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

SOURCES = Path("kernels_cpu/manyrail_kernels_cpu/csrc")
FLAGS = [
    "-std=c++17",
    "-O3",
    "-g0",
    "-fopenmp",
    "-fvisibility=hidden",
    "-fno-math-errno",
    "-fno-wrapv",  # Python's own flags turn wrapping on, which hinders loop optimizations
    "-ffp-contract=off",  # invariance rests on this: see csrc/vec.h
]
AVX2 = ["-mavx2", "-mfma", "-mf16c"]
AVX512 = [*AVX2, "-mavx512bw", "-mavx512dq", "-mavx512vl", "-mavx512vnni"]
AVX512_BF16 = [*AVX512, "-mavx512bf16"]
ISA_FLAGS = {
    "portable": [],
    "avx2": AVX2,
    "avx512": AVX512,
    "avx512_bf16": AVX512_BF16,
    "amx": [*AVX512_BF16, "-mamx-tile", "-mamx-bf16", "-mamx-int8"],
    "neon": ["-march=armv8.2-a+dotprod"],
}
X86 = ["avx2", "avx512", "avx512_bf16", "amx"]
ARM = ["neon"]
MACHINE_ISAS = {"x86_64": X86, "amd64": X86, "aarch64": ARM, "arm64": ARM}


def flags(isa):
    """The lanes that build the kernels in other ways start from these too."""
    macros = ["-DPy_LIMITED_API=0x030B0000", f"-DMODULE_INIT=PyInit__{isa}", f"-DISA_{isa}"]
    return FLAGS + ISA_FLAGS[isa] + macros


def kernels(isa):
    return Extension(
        f"manyrail_kernels_cpu._{isa}",
        sources=sorted(map(str, SOURCES.glob("*.cpp"))),
        depends=sorted(map(str, SOURCES.glob("*.h"))),
        extra_compile_args=flags(isa),
        extra_link_args=["-fopenmp"],
        py_limited_api=True,
        optional=True,  # without a compiler, the CPU platform warns and runs the reference ops
    )


class BuildApart(build_ext):
    """Builds all the extensions at once, each with its own folder of object files."""

    def build_extensions(self):
        self.parallel = len(self.extensions)  # as an option, it is lost in an editable install
        super().build_extensions()

    def build_extension(self, extension):
        own = copy.copy(self)
        own.build_temp = str(Path(self.build_temp, extension.name))
        build_ext.build_extension(own, extension)


if __name__ == "__main__":
    isas = ["portable", *MACHINE_ISAS.get(platform.machine().lower(), [])]
    setup(
        ext_modules=[kernels(isa) for isa in isas],
        cmdclass={"build_ext": BuildApart},
        options={"bdist_wheel": {"py_limited_api": "cp311"}},
    )
