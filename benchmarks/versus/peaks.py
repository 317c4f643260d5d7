"""Measures the machine's peak memory bandwidth and arithmetic throughput, with `peaks.c`."""

import os
import subprocess
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from subprocess import PIPE

_MIN_BUFFER_BYTES = 256 << 20  # a smaller buffer would fit in the CPU's caches


@dataclass(frozen=True)
class Peaks:
    """Bytes read and operations done per second, by all threads together."""

    read_bytes: float
    float_ops: float
    int8_ops: float
    bfloat16_ops: float = 0.0

    @property
    def sixteen_bit_ops(self) -> float:
        """The peak of the fastest unit that can multiply 16-bit weights."""
        return max(self.float_ops, self.bfloat16_ops)


@contextmanager
def peak_meter(num_threads: int, model_bytes: float) -> Iterator[Callable[[], Peaks]]:
    """Gives a function that measures the peaks now, in about a second."""
    source = Path(__file__).with_suffix(".c")
    flags = ["-O2", "-march=native", "-ffp-contract=fast", "-fopenmp"]
    buffer_bytes = max(int(model_bytes), _MIN_BUFFER_BYTES)
    with tempfile.TemporaryDirectory() as folder:
        program = f"{folder}/peaks"
        subprocess.run([os.environ.get("CC", "cc"), *flags, source, "-o", program], check=True)
        command = [program, str(num_threads), str(buffer_bytes)]
        with subprocess.Popen(command, stdin=PIPE, stdout=PIPE, text=True) as process:

            def measure() -> Peaks:
                assert process.stdout is not None
                print(file=process.stdin, flush=True)
                return Peaks(*map(float, process.stdout.readline().split()))

            yield measure


def best_of(measured: Sequence[Peaks]) -> Peaks:
    """The highest value of each peak."""
    return Peaks(
        read_bytes=max(peaks.read_bytes for peaks in measured),
        float_ops=max(peaks.float_ops for peaks in measured),
        int8_ops=max(peaks.int8_ops for peaks in measured),
        bfloat16_ops=max(peaks.bfloat16_ops for peaks in measured),
    )
