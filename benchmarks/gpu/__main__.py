"""Runs one part of the lane."""

import sys

from benchmarks.gpu import attention, conformance, generation
from benchmarks.gpu.bench import Bench
from benchmarks.gpu.job import Job
from manyrail.sdk.errors import ManyrailError

_PARTS = {
    "conformance": conformance.run,
    "attention": attention.run,
    "engine": lambda bench: generation.run_engine(bench, "invariant"),
    "vendor_matmul": lambda bench: generation.run_engine(bench, "vendor"),
    "transformers": generation.run_transformers,
}

part, job = sys.argv[1], Job.from_json(sys.argv[2])
try:
    _PARTS[part](Bench(job))
except Exception as error:
    job.record(error=f"{type(error).__name__}: {error}")
    if isinstance(error, ManyrailError):
        sys.exit(f"Error: {error}")
    raise
