"""Measures Manyrail's overheads: time in Python, the cost of top-p, and resident memory."""

import contextlib
import inspect
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from functools import partial, wraps
from importlib.machinery import ExtensionFileLoader
from types import ModuleType
from unittest import mock

import manyrail
from benchmarks.processes import serving
from benchmarks.rounds import run_interleaved
from benchmarks.workloads import WARM_UP, Workload, speed_over_http

GREEDY = "greedy"
TOP_P = "top-p"
_TOP_P_FIELDS = {"temperature": 1.0, "top_p": 0.9, "top_k": 0}
_KERNEL_PACKAGE = "manyrail_kernels_cpu"


class Stopwatch:
    """Adds up the time spent in the functions that it has wrapped."""

    def __init__(self) -> None:
        self.seconds = 0.0

    def wrap(self, function: Callable[..., object]) -> Callable[..., object]:
        @wraps(function)
        def timed(*args: object) -> object:
            start = time.perf_counter()
            result = function(*args)
            self.seconds += time.perf_counter() - start
            return result

        return timed


def python_shares(model: str, workload: Workload, num_rounds: int) -> list[float]:
    """The share of each offline run that is not spent in the native extension."""
    native = Stopwatch()
    params = manyrail.SamplingParams(
        temperature=0, max_tokens=workload.output_tokens, ignore_eos=True
    )

    def measure_share() -> float:
        prompts = workload.prompts()
        native.seconds = 0.0
        start = time.perf_counter()
        llm.generate(prompts, params, use_tqdm=False)
        if not native.seconds:
            raise RuntimeError(f"the engine called no native function of {_KERNEL_PACKAGE}")
        return 1 - native.seconds / (time.perf_counter() - start)

    with _timing_extensions(native), manyrail.LLM(model) as llm:
        measure_share()  # warm-up: the first run captures its graphs
        return [measure_share() for _ in range(num_rounds)]


@contextlib.contextmanager
def _timing_extensions(stopwatch: Stopwatch) -> Iterator[None]:
    """Times every function of the native extensions that are or get imported.

    They cannot all be imported in advance, since some are built for other processors.
    """

    def load_and_wrap(loader: ExtensionFileLoader, module: ModuleType) -> None:
        load(loader, module)
        if module.__name__.startswith(_KERNEL_PACKAGE):
            wrap(module)

    def wrap(module: ModuleType) -> None:
        for name, function in inspect.getmembers(module, inspect.isbuiltin):
            stack.enter_context(mock.patch.object(module, name, stopwatch.wrap(function)))

    load = ExtensionFileLoader.exec_module
    with contextlib.ExitStack() as stack:
        for name, module in list(sys.modules.items()):
            if name.startswith(_KERNEL_PACKAGE) and isinstance(
                module.__loader__, ExtensionFileLoader
            ):
                wrap(module)
        stack.enter_context(mock.patch.object(ExtensionFileLoader, "exec_module", load_and_wrap))
        yield


def sampling_speeds(
    command: list[str], workload: Workload, num_rounds: int
) -> dict[str, list[float]]:
    """The speeds of greedy and top-p sampling in each round, on one server."""
    with serving(command) as server:
        speed_over_http(server.url, WARM_UP)
        greedy = partial(speed_over_http, server.url, workload)
        return run_interleaved(
            {GREEDY: greedy, TOP_P: partial(greedy, **_TOP_P_FIELDS)}, num_rounds
        )


def peak_resident_bytes(command: list[str], workload: Workload) -> int:
    """The peak resident memory of a new server while it runs the workload once."""
    with serving(command) as server, ThreadPoolExecutor() as pool:
        run = pool.submit(speed_over_http, server.url, workload)
        readings = []
        while wait([run], timeout=0.05).not_done:
            readings.append(server.resident_bytes())
        run.result()
        return max([*readings, server.resident_bytes()])
