"""Where a workload's time on the device goes, by kernel."""

import json
import os
import tempfile
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from torch.profiler import ProfilerActivity, profile

from benchmarks.gpu.context import BenchmarkContext, synchronize
from manyrail.sdk.errors import ManyrailError

_ON_DEVICE = ("kernel", "gpu_memcpy", "gpu_memset")
_ON_HOST = ("cpu_op",)  # a rehearsal has no device, so torch's own ops stand in


def record_profile(
    ctx: BenchmarkContext,
    name: str,
    work: Callable[[], object],
    count_steps: Callable[[], int] = lambda: 1,
) -> None:
    """Must follow the process's timings, since a profiler can leave its launches slower."""
    os.environ["TEARDOWN_CUPTI"] = "0"  # or a second profile of graphs can crash, on NVIDIA
    activity = getattr(ProfilerActivity, ctx.device.type.upper())
    with profile(activities=[activity]) as profiler:
        work()
        synchronize(ctx.device)
    # Through a file, as `profiler.events()` is slow for the 100,000 kernels of a generation.
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "trace.json"
        profiler.export_chrome_trace(str(path))
        trace = json.loads(path.read_text(errors="replace"), strict=False)
    categories = _ON_HOST if ctx.job.emulated else _ON_DEVICE
    events = [event for event in trace["traceEvents"] if event.get("cat") in categories]
    ctx.job.record("profiles", {name: summarize(events, count_steps())})


def summarize(events: Sequence[dict[str, Any]], num_steps: int) -> dict[str, Any]:
    """`events` are those of a Chrome trace. The device is idle for the rest of their span."""
    if not events:
        raise ManyrailError("torch's profiler saw nothing on the device")
    microseconds: Counter[str] = Counter()
    for event in events:
        microseconds[event["name"]] += event["dur"]
    calls = Counter(event["name"] for event in events)
    span = max(event["ts"] + event["dur"] for event in events) - min(e["ts"] for e in events)
    kernels = [
        {
            "name": name,
            "calls_per_step": calls[name] / num_steps,
            "microseconds_per_step": total / num_steps,
            "share": total / span,
        }
        for name, total in microseconds.most_common()
    ]
    return {
        "steps": num_steps,
        "microseconds_per_step": span / num_steps,
        "idle_share": max(0, 1 - microseconds.total() / span),
        "kernels": kernels,
    }
