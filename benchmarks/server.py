"""What the server costs: at start-up, in throughput, and in memory under sustained load."""

import argparse
import asyncio
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from statistics import median

import aiohttp

import manyrail
from benchmarks.processes import Server, manyrail_command, serving
from benchmarks.workloads import CROWD, WARM_UP, Workload, complete, open_session, speed_over_http

_SOAK = Workload("soak", 2000, 24, 8)
_SOAK_CLIENTS = 256
_SOAK_BLOCKS = 1024  # full after about half of the requests


def start_up(model: str, repeats: int) -> str:
    def import_torch() -> float:
        start = time.perf_counter()
        subprocess.run([sys.executable, "-c", "import torch"], check=True)
        return time.perf_counter() - start

    def first_token() -> float:
        start = time.perf_counter()
        with serving(manyrail_command(model)) as server:
            speed_over_http(server.url, Workload("first token", 1, 8, 1))
            return time.perf_counter() - start

    ours, torch = take_turns(first_token, import_torch, repeats)
    return f"launch to first token {ours:.2f} s, `import torch` {torch:.2f} s: {ours / torch:.2f}x"


def throughput(model: str, repeats: int) -> str:
    def offline(workload: Workload) -> float:
        params = manyrail.SamplingParams(
            temperature=0, max_tokens=workload.output_tokens, ignore_eos=True
        )
        prompts, start = workload.prompts(), time.perf_counter()
        llm.generate([{"prompt_token_ids": ids} for ids in prompts], params, use_tqdm=False)
        return workload.speed(time.perf_counter() - start)

    with manyrail.LLM(model) as llm, serving(manyrail_command(model)) as server:
        offline(WARM_UP)
        speed_over_http(server.url, WARM_UP)
        http, direct = take_turns(
            lambda: speed_over_http(server.url, CROWD, stream=True), lambda: offline(CROWD), repeats
        )
    return f"`crowd` streamed {http:.0f} tokens/s, offline {direct:.0f}: {http / direct:.2f}x"


def soak(model: str, _repeats: int) -> str:
    with serving(manyrail_command(model, "--num-kv-blocks", str(_SOAK_BLOCKS))) as server:
        lost, memory = asyncio.run(_run_clients(server))
    sizes = ", ".join(f"{size / 2**20:.0f}" for size in memory)
    return (
        f"{_SOAK.requests} requests from {_SOAK_CLIENTS} clients, {lost} lost; "
        f"resident MiB of both processes after each tenth: {sizes}"
    )


async def _run_clients(server: Server) -> tuple[int, list[int]]:
    prompts = iter(_SOAK.prompts())
    outcomes: list[bool] = []
    memory: list[int] = []

    async def client(
        session: aiohttp.ClientSession, mine: Iterator[list[int]], stream: bool
    ) -> None:
        for prompt in mine:
            try:
                await complete(session, server.url, prompt, _SOAK.output_tokens, stream)
                outcomes.append(True)
            except (aiohttp.ClientError, TimeoutError, RuntimeError, LookupError):
                outcomes.append(False)
            if len(outcomes) % (_SOAK.requests // 10) == 0:
                memory.append(server.resident_bytes())

    async with open_session() as session:
        await asyncio.gather(*(client(session, prompts, i % 2 == 0) for i in range(_SOAK_CLIENTS)))
    return _SOAK.requests - sum(outcomes), memory


def take_turns(
    first: Callable[[], float], second: Callable[[], float], repeats: int
) -> tuple[float, float]:
    # Who goes first alternates, so that a drift in the machine's speed favours neither.
    turns = [(second(), first())[::-1] if i % 2 else (first(), second()) for i in range(repeats)]
    print(f"turns: {turns}", file=sys.stderr)
    return median(a for a, _ in turns), median(b for _, b in turns)


def main() -> None:
    measurements = {"start-up": start_up, "throughput": throughput, "soak": soak}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--only", choices=measurements, action="append")
    parser.add_argument("--repeats", type=int, default=9)
    args = parser.parse_args()
    for name in args.only or measurements:
        print(f"{name}: {measurements[name](args.model, args.repeats)}", flush=True)


if __name__ == "__main__":
    main()
