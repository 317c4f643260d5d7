"""What a highly ambiguous grammar does to a stream beside it, on a running server."""

import argparse
import asyncio
import time
from itertools import pairwise
from statistics import median

import aiohttp

_AMBIGUOUS = "start: e\ne: e e | e e e | C\nC: /[a-z ]/"
_PATH = "/v1/completions"


async def _stream(session: aiohttp.ClientSession, times: list[float]) -> None:
    body = {"prompt": "Once", "max_tokens": 2000, "ignore_eos": True, "stream": True, "seed": 0}
    while True:
        async with session.post(_PATH, json=body) as reply:
            reply.raise_for_status()
            async for line in reply.content:
                if line.strip():
                    times.append(time.perf_counter())


async def _disturb(session: aiohttp.ClientSession, body: dict[str, object], patience: float) -> str:
    try:
        async with asyncio.timeout(patience), session.post(_PATH, json=body) as reply:
            return f"{reply.status} {(await reply.text())[:110]}"
    except TimeoutError:
        return "hung up"


def _gaps(times: list[float], start: float, end: float) -> str:
    gaps = [
        later - earlier for earlier, later in pairwise(times) if later > start and earlier < end
    ]
    return f"median gap {median(gaps) * 1000:.0f} ms, longest {max(gaps):.2f} s"


async def _measure(url: str, body: dict[str, object], patience: float) -> None:
    times: list[float] = []
    async with aiohttp.ClientSession(url) as session:
        await _disturb(session, {"prompt": "Hi", "guided_regex": "a"}, 60)  # indexes the vocabulary
        streaming = asyncio.create_task(_stream(session, times))
        await asyncio.sleep(2)
        start = time.perf_counter()
        outcome = await _disturb(session, body, patience)
        end = time.perf_counter()
        while times[-1] < end + 2 and not streaming.done():
            await asyncio.sleep(0.1)
        streaming.cancel()
    print(f"before: {_gaps(times, times[0], start - 0.1)}")
    print(f"during: {_gaps(times, start, end)}; after {end - start:.1f} s: {outcome}")
    print(f"after:  {_gaps(times, end, times[-1])}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--url", default="http://127.0.0.1:8000")
    parser.add_argument("--grammar", default=_AMBIGUOUS)
    parser.add_argument("-n", type=int, default=255)
    parser.add_argument("--patience", type=float, default=300, help="Seconds until it hangs up.")
    args = parser.parse_args()
    body = {
        "prompt": "Hi",
        "n": args.n,
        "max_tokens": 64,
        "seed": 0,
        "guided_grammar": args.grammar,
    }
    asyncio.run(_measure(args.url, body, args.patience))


if __name__ == "__main__":
    main()
