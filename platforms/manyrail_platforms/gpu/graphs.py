"""Graph capture with CUDA, HIP or SYCL graphs."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from manyrail import sdk
from manyrail_platforms.gpu.collectives import quiet_watchdogs

_GRAPH_CLASSES = {"cuda": "CUDAGraph", "xpu": "XPUGraph"}
# In the default mode, any other thread's use of the device would invalidate a capture.
_CAPTURE_OPTIONS = {"cuda": {"capture_error_mode": "thread_local"}, "xpu": {}}


def graph_capture(runtime: Any, device: torch.device) -> sdk.Capture | None:
    """The platform's capture function. `runtime` is `torch.cuda` or `torch.xpu`."""
    graph_class = getattr(runtime, _GRAPH_CLASSES[device.type], None)
    if graph_class is None:
        return None  # older releases of torch have no graphs for XPU
    # Steps run one after another, and each output is used at once, so they can share memory.
    pool = runtime.graph_pool_handle()
    graphs = []  # kept alive: torch rejects a pool whose graphs have all been freed
    stream = runtime.Stream(device)  # torch's own is on whichever device the process captured first

    def capture(step: Callable[[], Tensor]) -> Callable[[], Tensor]:
        # A capture cannot compile a kernel, or make the handle that a BLAS keeps for each stream.
        runtime.synchronize(device)
        with runtime.stream(stream):
            step()
        if torch.version.hip:
            quiet_watchdogs()
        graph = graph_class()
        # Starting a capture creates tensors that all graphs of the process share and write to. As
        # inference tensors, they would break the user's own graphs.
        with (
            _gc_paused(),
            torch.inference_mode(False),
            runtime.graph(graph, pool=pool, stream=stream, **_CAPTURE_OPTIONS[device.type]),
            torch.inference_mode(),
        ):
            output = step()
        graphs.append(graph)

        def replay() -> Tensor:
            graph.replay()
            return output

        return replay

    return capture


@contextmanager
def _gc_paused() -> Iterator[None]:
    """Pauses garbage collection: freeing an old engine's graphs is forbidden during capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
