"""Measures the server's start-up time, its throughput overhead, and its memory under load."""

import argparse
import asyncio
import subprocess
import sys
import time

import aiohttp

import manyrail
from benchmarks.processes import Server, manyrail_command, serving
from benchmarks.rounds import interleaved_medians
from benchmarks.workloads import CROWD, WARM_UP, Workload, complete, open_session, speed_over_http

_FIRST_TOKEN = Workload("first token", requests=1, prompt_tokens=8, output_tokens=1)
_SOAK = Workload("soak", requests=2000, prompt_tokens=24, output_tokens=8)
_NUM_SOAK_CLIENTS = 256
_NUM_SOAK_BLOCKS = 1024  # the cache is full after about half of the requests


def measure_start_up(model: str, num_rounds: int) -> str:
    """Compares the time from launch to the first token with the time to import torch."""

    def time_import() -> float:
        start = time.perf_counter()
        subprocess.run([sys.executable, "-c", "import torch"], check=True)
        return time.perf_counter() - start

    def time_launch() -> float:
        start = time.perf_counter()
        with serving(manyrail_command(model)) as server:
            speed_over_http(server.url, _FIRST_TOKEN)
            return time.perf_counter() - start

    seconds = interleaved_medians({"launch": time_launch, "import": time_import}, num_rounds)
    return (
        f"launch to first token {seconds['launch']:.2f} s, "
        f"`import torch` {seconds['import']:.2f} s: {seconds['launch'] / seconds['import']:.2f}x"
    )


def measure_throughput(model: str, num_rounds: int) -> str:
    """Compares streaming over HTTP with `LLM.generate`."""

    def offline_speed(workload: Workload) -> float:
        params = manyrail.SamplingParams(
            temperature=0, max_tokens=workload.output_tokens, ignore_eos=True
        )
        prompts = workload.prompts()
        start = time.perf_counter()
        llm.generate(prompts, params, use_tqdm=False)
        return workload.speed(time.perf_counter() - start)

    with manyrail.LLM(model) as llm, serving(manyrail_command(model)) as server:
        offline_speed(WARM_UP)
        speed_over_http(server.url, WARM_UP)
        measurements = {
            "http": lambda: speed_over_http(server.url, CROWD, stream=True),
            "offline": lambda: offline_speed(CROWD),
        }
        speeds = interleaved_medians(measurements, num_rounds)
    return (
        f"`crowd` streamed {speeds['http']:.0f} tokens/s, offline {speeds['offline']:.0f}: "
        f"{speeds['http'] / speeds['offline']:.2f}x"
    )


def soak_test(model: str, _num_rounds: int) -> str:
    """Counts lost requests and tracks resident memory while many clients keep the server busy."""
    with serving(manyrail_command(model, "--num-kv-blocks", str(_NUM_SOAK_BLOCKS))) as server:
        num_lost, resident_bytes = asyncio.run(_run_clients(server))
    sizes = ", ".join(f"{size / 2**20:.0f}" for size in resident_bytes)
    return (
        f"{_SOAK.requests} requests from {_NUM_SOAK_CLIENTS} clients, {num_lost} lost; "
        f"resident MiB of both processes after each tenth: {sizes}"
    )


async def _run_clients(server: Server) -> tuple[int, list[int]]:
    """Returns the number of lost requests, and the resident bytes after each tenth of the run."""
    prompts = iter(_SOAK.prompts())  # all clients draw from this one iterator
    succeeded: list[bool] = []
    resident_bytes: list[int] = []

    async def client(session: aiohttp.ClientSession, stream: bool) -> None:
        for prompt in prompts:
            try:
                await complete(session, server.url, prompt, _SOAK.output_tokens, stream)
                succeeded.append(True)
            except (aiohttp.ClientError, TimeoutError, RuntimeError, LookupError):
                succeeded.append(False)
            if len(succeeded) % (_SOAK.requests // 10) == 0:
                resident_bytes.append(server.resident_bytes())

    async with open_session() as session:
        clients = [client(session, stream=index % 2 == 0) for index in range(_NUM_SOAK_CLIENTS)]
        await asyncio.gather(*clients)
    return _SOAK.requests - sum(succeeded), resident_bytes


def main() -> None:
    measurements = {
        "start-up": measure_start_up,
        "throughput": measure_throughput,
        "soak": soak_test,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--only", choices=measurements, action="append")
    parser.add_argument("--repeats", type=int, default=9)
    args = parser.parse_args()
    for name in args.only or measurements:
        print(f"{name}: {measurements[name](args.model, args.repeats)}", flush=True)


if __name__ == "__main__":
    main()
