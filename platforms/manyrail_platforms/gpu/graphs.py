"""Records steps as CUDA, HIP or SYCL graphs."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from manyrail import sdk

_GRAPH_CLASSES = {"cuda": "CUDAGraph", "xpu": "XPUGraph"}
# By default, what any other thread does with the device would spoil a recording.
_OPTIONS = {"cuda": {"capture_error_mode": "thread_local"}, "xpu": {}}


def graph_capture(runtime: Any, device_type: str) -> sdk.Capture | None:
    """`runtime` is `torch.cuda` or `torch.xpu`."""
    if (new_graph := getattr(runtime, _GRAPH_CLASSES[device_type], None)) is None:
        return None  # older releases of torch have no graphs for XPU
    # Steps run one after another, and each output is used at once, so they can share memory.
    pool = runtime.graph_pool_handle()
    graphs = []  # torch refuses a pool whose graphs have all gone

    def record(step: Callable[[], Tensor]) -> Callable[[], Tensor]:
        step()  # kernels cannot be compiled or loaded while a graph is being recorded
        graph = new_graph()
        # Starting a recording makes tensors that all graphs of the process share and write to. As
        # inference tensors, they would break the user's own graphs.
        with (
            _without_collection(),
            torch.inference_mode(False),
            runtime.graph(graph, pool=pool, **_OPTIONS[device_type]),
            torch.inference_mode(),
        ):
            output = step()
        graphs.append(graph)

        def replay() -> Tensor:
            graph.replay()
            return output

        return replay

    return record


@contextmanager
def _without_collection() -> Iterator[None]:
    """Collecting an old engine would destroy its graphs, which is forbidden while recording."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
