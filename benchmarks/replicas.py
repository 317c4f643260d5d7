"""Two replicas beside two separate servers, one core each; and the cache hits of each routing."""

import argparse
import asyncio
import os
import random
import re
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from dataclasses import replace
from statistics import median

import aiohttp
import psutil

from benchmarks.processes import Server, manyrail_command, serving
from benchmarks.server import take_turns
from benchmarks.workloads import CROWD, WARM_UP, Workload, open_session, speed_over_http

_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_CACHE = ("--num-kv-blocks", "1024")  # room for every workload here, on each engine
_CHATS, _CHATS_AT_ONCE, _TURNS = 18, 6, 4
_MESSAGE_WORDS, _REPLY_TOKENS, _LONGEST_PAUSE = 48, 16, 0.5
_WORDS = ["river", "stone", "market", "winter", "letter", "garden", "engine", "window", "bridge"]


def throughput(model: str, cores: list[int], repeats: int, shrink: int) -> str:
    crowd = CROWD.shrunk(shrink)
    usage: list[list[float]] = []

    def separately(workload: Workload = crowd) -> float:
        with ThreadPoolExecutor(2) as pool:
            return sum(pool.map(lambda one: speed_over_http(one.url, workload, True), (a, b)))

    def together(workload: Workload = crowd) -> float:
        before, start = _cpu_seconds(both), time.perf_counter()
        speed = speed_over_http(both.url, replace(workload, requests=2 * workload.requests), True)
        seconds, after = time.perf_counter() - start, _cpu_seconds(both)
        usage.append([(new - old) / seconds for new, old in zip(after, before, strict=True)])
        return speed

    with _on(cores[:1], model) as a, _on(cores[1:], model) as b, _on(cores, model) as both:
        for server, num_engines in ((a, 1), (b, 1), (both, 2)):
            _check_one_thread_each(server, num_engines)
        separately(WARM_UP)
        together(WARM_UP)
        ours, theirs = take_turns(together, separately, repeats)
    front, first, second = map(median, zip(*usage[1:], strict=True))
    return (
        f"`crowd` on each core: two replicas {ours:.0f} tokens/s, two servers {theirs:.0f}: "
        f"{ours / theirs:.2f}x; cores in use: replicas {first:.2f} and {second:.2f}, "
        f"front {front:.2f}"
    )


def routing(model: str, cores: list[int], _repeats: int, shrink: int) -> str:
    def hits(policy: str) -> float:
        with _on(cores, model, "--data-parallel-routing", policy) as server:
            return asyncio.run(_hold_chats(server.url, max(_CHATS // shrink, 3)))

    by_prefix, in_turn = hits("prefix"), hits("round_robin")
    return f"prompt tokens found in the cache: prefix {by_prefix:.1%}, round_robin {in_turn:.1%}"


def _on(cores: list[int], model: str, *flags: str) -> AbstractContextManager[Server]:
    """A server with a replica for each of these cores, and nothing else to run on."""
    command = manyrail_command(model, "--data-parallel-size", str(len(cores)), *_CACHE, *flags)
    return serving(["taskset", "--cpu-list", ",".join(map(str, cores)), *command])


def _check_one_thread_each(server: Server, num_engines: int) -> None:
    threads = re.findall(r", (\d+) threads?\)", server.log.read_text())
    if threads != ["1"] * num_engines:
        raise RuntimeError(f"each of {num_engines} engines should have one thread, not {threads}")


def _cpu_seconds(server: Server) -> list[float]:
    """The front's, and then each replica's."""
    front = psutil.Process(server.pid)
    return [sum(process.cpu_times()[:2]) for process in (front, *front.children())]


async def _hold_chats(url: str, num_chats: int) -> float:
    """The share of prompt tokens that were cached. Every run holds the same chats."""
    counts: list[tuple[int, int]] = []

    async def user(session: aiohttp.ClientSession, seeds: Iterator[int]) -> None:
        for seed in seeds:
            counts.extend(await _chat(session, url, random.Random(seed)))

    seeds = iter(range(num_chats))
    async with open_session() as session:
        await asyncio.gather(*(user(session, seeds) for _ in range(_CHATS_AT_ONCE)))
    cached, total = map(sum, zip(*counts, strict=True))
    return cached / total


async def _chat(
    session: aiohttp.ClientSession, url: str, chance: random.Random
) -> list[tuple[int, int]]:
    """Each turn's cached tokens, and all its prompt tokens."""
    messages, counts = [], []
    options = {"max_tokens": _REPLY_TOKENS, "temperature": 0, "ignore_eos": True}
    for _ in range(_TURNS):
        await asyncio.sleep(chance.uniform(0, _LONGEST_PAUSE))  # so that chats fall out of step
        question = " ".join(chance.choices(_WORDS, k=_MESSAGE_WORDS))
        messages.append({"role": "user", "content": question})
        body = {"messages": messages, **options}
        async with session.post(f"{url}/v1/chat/completions", json=body) as response:
            if not response.ok:
                raise RuntimeError(f"{url} answered {response.status}: {await response.text()}")
            reply = await response.json()
        messages.append({"role": "assistant", "content": reply["choices"][0]["message"]["content"]})
        usage = reply["usage"]
        counts.append((usage["prompt_tokens_details"]["cached_tokens"], usage["prompt_tokens"]))
    return counts


def main() -> None:
    measurements = {"throughput": throughput, "routing": routing}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=_MODEL, help="one with a chat template")
    parser.add_argument("--only", choices=measurements, action="append")
    parser.add_argument("--repeats", type=int, default=4)
    parser.add_argument("--shrink", type=int, default=1, help="divide the work, for a quick trial")
    args = parser.parse_args()
    if len(cores := sorted(os.sched_getaffinity(0))[:2]) < 2:
        sys.exit("two cores are needed")
    for name in args.only or measurements:
        result = measurements[name](args.model, cores, args.repeats, args.shrink)
        print(f"{name}: {result}", flush=True)


if __name__ == "__main__":
    main()
