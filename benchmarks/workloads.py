"""The standard workloads: random token ids, fresh for each run; greedy; EOS ignored."""

import asyncio
import json
import random
import time
from collections.abc import Awaitable, Callable
from dataclasses import astuple, dataclass
from typing import Any, Self

import aiohttp

_ORDINARY_TOKENS = range(1000, 30000)  # within every common vocabulary, and clear of special ones

Primer = Callable[[aiohttp.ClientSession, str, list[int]], Awaitable[None]]
"""Hands a prefix ahead to a server that cannot share it among requests that arrive together."""


@dataclass(frozen=True)
class Workload:
    name: str
    requests: int
    prompt_tokens: int
    """Each request's own."""
    output_tokens: int
    shared_tokens: int = 0
    """A prefix that comes before every prompt, and that no earlier run had."""

    def prompts(self) -> list[list[int]]:
        prefix = random.choices(_ORDINARY_TOKENS, k=self.shared_tokens)
        return [
            prefix + random.choices(_ORDINARY_TOKENS, k=self.prompt_tokens)
            for _ in range(self.requests)
        ]

    def speed(self, seconds: float) -> float:
        """Output tokens a second, prefill included; prompt tokens where only one is output."""
        counted = self.prompt_tokens if self.output_tokens == 1 else self.output_tokens
        return self.requests * counted / seconds

    @property
    def length(self) -> int:
        """Of one finished request."""
        return self.shared_tokens + self.prompt_tokens + self.output_tokens

    @property
    def distinct_tokens(self) -> int:
        return self.shared_tokens + self.requests * (self.prompt_tokens + self.output_tokens)

    def shrunk(self, factor: int) -> Self:
        """Every size divided by `factor`, though several never become one."""

        def divide(size: int) -> int:
            return max(size // factor, min(size, 2))

        name, *sizes = astuple(self)
        return type(self)(name, *map(divide, sizes))


DECODE = Workload("decode", 1, 1, 128)
SINGLE = Workload("single", 1, 128, 128)
PREFILL = Workload("prefill", 1, 512, 1)
CROWD = Workload("crowd", 32, 128, 64)
SHARED = Workload("shared", 32, 32, 32, shared_tokens=1024)
LONG = Workload("long", 8, 2048, 64)
WARM_UP = Workload("warm-up", 2, 32, 8)


def open_session() -> aiohttp.ClientSession:
    connector = aiohttp.TCPConnector(limit=0)
    return aiohttp.ClientSession(connector=connector, timeout=aiohttp.ClientTimeout(total=1800))


async def complete(
    session: aiohttp.ClientSession,
    url: str,
    prompt: list[int],
    num_tokens: int,
    stream: bool = False,
    **fields: Any,
) -> None:
    """One request. Raises unless it got every token that it asked for."""
    body = {"prompt": prompt, "max_tokens": num_tokens, "temperature": 0, "ignore_eos": True}
    streaming = {"stream": True, "stream_options": {"include_usage": True}} if stream else {}
    async with session.post(f"{url}/v1/completions", json=body | streaming | fields) as response:
        if not response.ok:
            raise RuntimeError(f"{url} answered {response.status}: {await response.text()}")
        if stream:
            events = [line async for line in response.content if line.startswith(b"data: {")]
            reply = json.loads(events[-1].removeprefix(b"data: "))
        else:
            reply = await response.json()
    if reply["usage"]["completion_tokens"] != num_tokens:
        raise RuntimeError(f"{url} was asked for {num_tokens} tokens, and gave {reply['usage']}")


def speed_over_http(
    url: str, workload: Workload, stream: bool = False, prime: Primer | None = None, **fields: Any
) -> float:
    """`fields` go into every request. The time that `prime` takes counts."""

    async def run() -> float:
        prompts, count = workload.prompts(), workload.output_tokens
        async with open_session() as session:
            start = time.perf_counter()
            if prime and (prefix := prompts[0][: workload.shared_tokens]):
                await prime(session, url, prefix)
            await asyncio.gather(
                *(complete(session, url, prompt, count, stream, **fields) for prompt in prompts)
            )
            return workload.speed(time.perf_counter() - start)

    return asyncio.run(run())
