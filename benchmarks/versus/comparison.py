"""Times several servers on one workload, one at a time, while the others stay idle."""

import contextlib
import time
from collections.abc import Callable, Iterator, Mapping
from functools import partial

from benchmarks.processes import Server, serving
from benchmarks.rounds import run_interleaved
from benchmarks.versus.engines import MANYRAIL, ServerConfig
from benchmarks.workloads import WARM_UP, Workload, speed_over_http

_MAX_TUNING_TOKENS = 1024
_NUM_TUNING_ROUNDS = 2
_COOL_DOWN_SECONDS = 0.1  # lets the previous server's threads stop spinning
_IDLE_CPU_FRACTION = 0.02
_IDLE_CPU_SECONDS = 0.05  # the CPU clock is coarse


Watch = Callable[[Server], contextlib.AbstractContextManager[object]]


def compare_servers(
    configs: Mapping[str, ServerConfig],
    workload: Workload,
    num_rounds: int,
    watch: Watch = contextlib.nullcontext,
) -> dict[str, list[float]]:
    """Starts all the servers, and returns each one's speed in each round.

    Each of Manyrail's turns runs inside `watch`.
    """
    servers: dict[str, Server] = {}

    def measure(name: str) -> float:
        others = {other: server for other, server in servers.items() if other != name}
        load_prefix = configs[name].load_prefix
        watcher = watch if name == MANYRAIL else contextlib.nullcontext
        with _require_idle(others), watcher(servers[name]):
            return speed_over_http(servers[name].url, workload, load_prefix=load_prefix)

    with contextlib.ExitStack() as stack:
        for name, config in configs.items():
            servers[name] = stack.enter_context(serving(config.command))
        for server in servers.values():
            speed_over_http(server.url, WARM_UP)
        return run_interleaved({name: partial(measure, name) for name in servers}, num_rounds)


def fastest_config(candidates: list[ServerConfig], workload: Workload) -> ServerConfig:
    """The candidate that is fastest on a scaled-down copy of the workload."""
    if len(candidates) == 1:
        return candidates[0]
    factor = 1
    while workload.shrunk(factor).num_distinct_tokens > _MAX_TUNING_TOKENS:
        factor += 1
    configs = {config.label: config for config in candidates}
    speeds = compare_servers(configs, workload.shrunk(factor), _NUM_TUNING_ROUNDS)
    return max(candidates, key=lambda config: max(speeds[config.label]))


@contextlib.contextmanager
def _require_idle(servers: Mapping[str, Server]) -> Iterator[None]:
    """Raises if any of these servers uses the CPU during the block."""
    time.sleep(_COOL_DOWN_SECONDS)
    start = time.monotonic()
    cpu_seconds_before = {name: server.cpu_seconds() for name, server in servers.items()}
    yield
    allowed_seconds = _IDLE_CPU_SECONDS + _IDLE_CPU_FRACTION * (time.monotonic() - start)
    for name, server in servers.items():
        used_seconds = server.cpu_seconds() - cpu_seconds_before[name]
        if used_seconds > allowed_seconds:
            raise RuntimeError(f"{name} used {used_seconds:.2f} s of CPU while another was timed")
