"""Sends requests on a schedule, and times their replies."""

import asyncio
import random
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tqdm import tqdm

from manyrail.bench.api import Address, Api, Choice, ServerError, Usage, connect
from manyrail.bench.measures import Outcome
from manyrail.bench.settings import LoadSettings, TargetSettings
from manyrail.bench.workload import Job
from manyrail.text.tokenizer import Tokenizer


def poisson_arrivals(count: int, rate: float, rng: random.Random) -> list[float]:
    """Seconds from the start; all 0 if the rate is infinite.

    Given their number, Poisson arrivals are uniform over their span. Fixing the span too means that
    even a short run offers the rate that it is labelled with.
    """
    span = (count - 1) / rate
    between = sorted(rng.uniform(0, span) for _ in range(count - 2))
    return [0.0, *between, span][:count]


@dataclass(frozen=True)
class Driver:
    address: Address
    target: TargetSettings
    load: LoadSettings
    model_name: str
    tokenizer: Tokenizer

    async def run(self, jobs: Sequence[Job], arrivals: Sequence[float]) -> list[Outcome]:
        """Arrivals do not wait for replies, so a slow server cannot lighten its own load."""
        places = asyncio.Semaphore(self.load.max_concurrency or len(jobs))
        tasks = []
        with tqdm(total=len(jobs), unit="req", leave=False, disable=not sys.stderr.isatty()) as bar:

            def on_done(_task: object) -> None:
                places.release()
                bar.update()

            async with (
                connect(self.address, self.load.request_timeout) as api,
                asyncio.TaskGroup() as group,
            ):
                start = time.perf_counter()
                for job, arrival in zip(jobs, arrivals, strict=True):
                    await asyncio.sleep(start + arrival - time.perf_counter())
                    await places.acquire()
                    tasks.append(group.create_task(self._send(api, job, start + arrival)))
                    tasks[-1].add_done_callback(on_done)
        return [task.result() for task in tasks]

    async def _send(self, api: Api, job: Job, due: float) -> Outcome:
        outcome, usage, pieces = Outcome(due, time.perf_counter()), Usage(), []
        try:
            async for chunk in api.stream(self.target.path, self._body(job)):
                usage = chunk.usage or usage
                for choice in chunk.choices or ():
                    outcome.ended = time.perf_counter()
                    pieces.append(text := choice.reasoning + choice.answer)
                    if text or _is_silent_token(choice, is_first=not outcome.token_times):
                        outcome.token_times.append(outcome.ended)
        except ServerError as error:
            outcome.ended, outcome.error = time.perf_counter(), str(error)
            return outcome
        self._count_tokens(outcome, usage, job, "".join(pieces))
        return outcome

    def _body(self, job: Job) -> dict[str, Any]:
        body: dict[str, Any] = {
            "model": self.model_name,
            "max_tokens": job.max_tokens,
            "stream_options": {"include_usage": True},
        }
        if self.target.is_chat:
            body["messages"] = [{"role": "user", "content": job.text}]
        else:
            body["prompt"] = job.text
        if self.load.ignore_eos:  # not OpenAI's, so a strict server may refuse even a false one
            body["ignore_eos"] = True
        if self.load.temperature is not None:
            body["temperature"] = self.load.temperature
        return body

    def _count_tokens(self, outcome: Outcome, usage: Usage, job: Job, text: str) -> None:
        """By the server's count, or else by our own: a chunk may hold any number of tokens."""
        outcome.input_tokens = usage.prompt_tokens or len(job.token_ids)
        if usage.completion_tokens is None:
            outcome.output_tokens = len(self.tokenizer.encode(text, add_special_tokens=False))
        else:
            outcome.output_tokens = usage.completion_tokens
        if usage.prompt_tokens_details:
            outcome.cached_tokens = usage.prompt_tokens_details.cached_tokens


def _is_silent_token(choice: Choice, is_first: bool) -> bool:
    """Special tokens and parts of characters have no text. Neither do the chunks with which many
    servers open and close a reply, and those are not tokens.
    """
    if choice.finish_reason:
        return is_first
    return not (choice.delta and choice.delta.role)
