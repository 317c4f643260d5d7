"""Where a server's CPU time goes, by sampling it with Linux's `perf`."""

import re
import signal
import subprocess
import tempfile
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

_SAMPLES_PER_SECOND = 250
_ATTACH_SECONDS = 0.3

# A sample is a line of "symbol (file)", and belongs to the first part that matches.
_PATTERNS = {
    "waiting": r"ThreadPool::barrier|libgomp|sched_yield|__schedule",
    "products": r"Gemm<.*>::accumulate|unpack_slab|read_scales|dequantize",
    "attention": r"Segment|Attention<|write_cache",
    "other kernels": r"manyrail_kernels_cpu/",
    "system": r"kernel\.kallsyms",
    "Python": r"",
}
PARTS = ("products", "attention", "other kernels", "waiting", "Python", "system")


def part_of(sample: str) -> str:
    return next(part for part, pattern in _PATTERNS.items() if re.search(pattern, sample))


@contextmanager
def sampling(pids: Sequence[int], samples: Counter[str]) -> Iterator[None]:
    """Adds to `samples` those that each of `PARTS` gets during the block."""
    with tempfile.TemporaryDirectory() as folder:
        data = f"{folder}/perf.data"
        record = ["perf", "record", "--quiet", "--freq", str(_SAMPLES_PER_SECOND), "--output", data]
        with subprocess.Popen([*record, "--pid", ",".join(map(str, pids))]) as recorder:
            time.sleep(_ATTACH_SECONDS)
            if recorder.poll() is not None:
                raise SystemExit("perf cannot sample the server: see kernel.perf_event_paranoid")
            try:
                yield
            finally:
                recorder.send_signal(signal.SIGINT)
        script = ["perf", "script", "--input", data, "--fields", "ip,sym,dso"]
        lines = subprocess.run(script, capture_output=True, text=True, check=True).stdout
    samples.update(map(part_of, lines.splitlines()))
