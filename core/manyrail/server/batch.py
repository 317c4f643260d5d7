"""Runs a batch file through the same code as the server's routes."""

import asyncio
import random
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

from tqdm import tqdm

from manyrail.engine.client import EngineClient
from manyrail.engine.settings import EngineSettings
from manyrail.sdk.errors import EngineError, RequestError, SettingsError
from manyrail.server.batch_files import BatchLine, Results, read_lines
from manyrail.server.errors import as_api_error
from manyrail.server.service import Service
from manyrail.server.settings import ServerSettings


def run_batch(
    source: Path, target: Path, settings: ServerSettings, engine: EngineSettings
) -> Counter[str]:
    """Returns how many lines `succeeded`, `failed`, and were `kept` from an earlier run."""
    if source.exists() and not source.is_file():
        raise SettingsError(f"{source} must be a file, since it is read more than once")
    all_lines = partial(read_lines, source, settings.max_json_depth)
    num_lines = sum(1 for _ in all_lines())
    _check_model_names(all_lines(), settings.model_names())
    if target.exists() and (target.samefile(source) or not target.is_file()):
        raise SettingsError(f"the output {target} must be a file, and not the input")
    with closing(Results(target)) as results:
        counts = Counter(kept=sum(map(results.has, all_lines())))
        if counts["kept"] == num_lines:
            return counts
        with (
            closing(EngineClient(engine)) as client,
            tqdm(total=num_lines, initial=counts["kept"], desc="Batch", unit="request") as bar,
        ):
            service = Service(client, settings)
            lines = (line for line in all_lines() if not results.has(line))
            asyncio.run(_Run(client, service, results, counts, bar).work_through(lines))
    if counts["lost"]:
        raise EngineError(
            f"{counts['lost']} of the requests were lost with a replica, and the rest are in "
            f"{target}; run the same command again for those"
        )
    return counts


def _check_model_names(lines: Iterator[BatchLine], served: Sequence[str]) -> None:
    """Rows are final, so a file for another model must not get a row of errors each."""
    asked = {
        str(line.body.get("model") or served[0]) for line in lines if isinstance(line.body, dict)
    }
    if asked and asked.isdisjoint(served):
        raise SettingsError(
            f"the requests are for the model {min(asked)!r}, not {served[0]!r}; "
            "to run them anyway, give that name as --served-model-name"
        )


class _Run:
    def __init__(
        self,
        client: EngineClient,
        service: Service,
        results: Results,
        counts: Counter[str],
        bar: "tqdm[Any]",
    ) -> None:
        self._client, self._service = client, service
        self._results, self._counts, self._bar = results, counts, bar

    async def work_through(self, lines: Iterator[BatchLine]) -> None:
        """Keeps the engine's queue fed, without holding the whole file in memory."""
        await asyncio.gather(
            *(self._work(lines) for _ in range(2 * self._client.info.max_num_seqs))
        )

    async def _work(self, lines: Iterator[BatchLine]) -> None:
        for line in lines:
            try:
                answer = await self._answer(line)
            except EngineError:  # not this line's fault: it stays unwritten, for the next run
                self._client.check_health()
                self._counts["lost"] += 1
            except Exception as error:
                self._results.add(line, as_api_error(error))
                self._counts["failed"] += 1
            else:
                self._results.add(line, answer)
                self._counts["succeeded"] += 1
            self._bar.update()

    async def _answer(self, line: BatchLine) -> dict[str, Any]:
        routes = self._service.routes
        if line.problem is not None:
            raise RequestError(line.problem)
        if line.url not in routes:
            raise RequestError(f"url must be {' or '.join(routes)}, not {line.url!r:.80}", "url")
        reply = await asyncio.to_thread(routes[line.url], self._seeded(line))
        if reply.body.stream:
            raise RequestError("a batch cannot stream", "stream")
        with self._client.running(reply.generations, streamed=False) as stream:
            await stream.finish()
        return reply.whole()

    def _seeded(self, line: BatchLine) -> object:
        """Under `--seed`, a line's seed must not depend on when it runs, or in which attempt."""
        seed, body = self._client.settings.seed, line.body
        if seed is None or not isinstance(body, dict) or body.get("seed") not in (None, -1):
            return body
        return body | {"seed": random.Random(ascii((seed, line.custom_id))).getrandbits(63)}
