"""Measures what the machine can do at best, with `peaks.c`."""

import os
import subprocess
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

_LEAST_BUFFER_BYTES = 256 << 20  # or a small model's would fit the caches


@dataclass(frozen=True)
class Peaks:
    """Each is a second's worth, on all threads together."""

    read_bytes: float
    float_ops: float
    int8_ops: float
    bfloat16_ops: float = 0.0

    @property
    def sixteen_bit_ops(self) -> float:
        """On the fastest unit that takes 16-bit values."""
        return max(self.float_ops, self.bfloat16_ops)


def measure_peaks(threads: int, model_bytes: float) -> Peaks:
    source = Path(__file__).with_suffix(".c")
    flags = ["-O2", "-march=native", "-ffp-contract=fast", "-fopenmp"]
    size = max(int(model_bytes), _LEAST_BUFFER_BYTES)
    with tempfile.TemporaryDirectory() as folder:
        program = f"{folder}/peaks"
        subprocess.run([os.environ.get("CC", "cc"), *flags, source, "-o", program], check=True)
        rates = subprocess.check_output([program, str(threads), str(size)])
    return Peaks(*map(float, rates.split()))


def best_of(measured: Iterable[Peaks]) -> Peaks:
    return Peaks(*map(max, zip(*(vars(peaks).values() for peaks in measured), strict=True)))
