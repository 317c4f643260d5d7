"""Runs a batch file through the same code as the server's routes."""

import asyncio
import logging
import random
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import AsyncExitStack, closing
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from tqdm import tqdm

from manyrail.config.engine import EngineSettings
from manyrail.frontend.engine_client import EngineClient
from manyrail.frontend.multimodal import PreparedImage
from manyrail.frontend.output_processor import RequestState
from manyrail.sdk.errors import EngineError, RequestError, SettingsError
from manyrail.server.api import ResponseBuilder
from manyrail.server.batch.fingerprint import Fingerprint, Fingerprinter
from manyrail.server.batch.input_file import BatchLine, CustomId, check_is_json_lines, read_lines
from manyrail.server.batch.line_budget import LineBudget
from manyrail.server.batch.results import ResultsFile, StoredRow
from manyrail.server.context import RequestContext
from manyrail.server.errors import as_api_error
from manyrail.server.generation import GenerationProcessor
from manyrail.server.openai.api import OpenAIApi
from manyrail.server.pooling.response import PoolingResponseBuilder
from manyrail.server.pooling.serving import PoolingServing
from manyrail.server.served_models import ServedModels
from manyrail.server.settings import ServerSettings

logger = logging.getLogger(__name__)

_BYTES_PER_INPUT = 1 << 17  # ample for a pooling input's tokens and vector


@dataclass
class BatchSummary:
    """Counts of the rows in the whole results file, whichever run wrote them."""

    succeeded: int = 0
    failed: int = 0
    kept: int = 0
    """Those of `succeeded` that an earlier run answered."""


def run_batch(
    input_path: Path, output_path: Path, settings: ServerSettings, engine_settings: EngineSettings
) -> BatchSummary:
    """Runs a batch file, and leaves the output with one row for each line of the input.

    Responses that an earlier run stored there are kept, if they are still valid.
    """
    if input_path.exists() and not input_path.is_file():
        raise SettingsError(f"{input_path} must be a file, since it is read more than once")
    check_is_json_lines(input_path, settings.max_json_depth)
    read_input = partial(read_lines, input_path, settings.max_json_depth)
    num_lines = sum(1 for _ in read_input())
    _check_model_names(read_input(), settings.model_names())
    if output_path.exists() and (output_path.samefile(input_path) or not output_path.is_file()):
        raise SettingsError(f"the output {output_path} must be a file, and not the input")
    # An empty input is more likely a failed export than a wish to drop every result.
    if not num_lines and output_path.exists() and output_path.stat().st_size:
        raise SettingsError(f"{input_path} is empty, so {output_path} was left as it is")
    # The stored rows are touched only once the engine is up, so a mistyped flag moves none.
    with (
        closing(ResultsFile(output_path)) as results,
        closing(EngineClient(engine_settings)) as client,
    ):
        run = _BatchRun(client, settings, results)
        run.resume(read_input())
        asyncio.run(run.run_remaining(read_input(), num_lines))
    if run.num_lost:
        raise EngineError(
            f"{run.num_lost} of the requests were lost with a replica, and the rest are in "
            f"{output_path}; run the same command again for those"
        )
    return run.summary


def _check_model_names(lines: Iterator[BatchLine], served: Sequence[str]) -> None:
    """Refuses a file for another model with one error, rather than an error row for each line."""
    requested = {
        str(line.body.get("model") or served[0]) for line in lines if isinstance(line.body, dict)
    }
    if requested and requested.isdisjoint(served):
        raise SettingsError(
            f"the requests are for the model {min(requested)!r}, not {served[0]!r}; "
            "to run them anyway, give that name as --served-model-name"
        )


def _tile_bytes(images: list[PreparedImage]) -> int:
    return sum(image.num_bytes for image in images)


def _input_bytes(reply: PoolingResponseBuilder) -> int:
    return len(reply.request_states) * _BYTES_PER_INPUT


class _BatchRun:
    """One run over a batch file, which picks up where an earlier one stopped."""

    def __init__(
        self, client: EngineClient, settings: ServerSettings, results: ResultsFile
    ) -> None:
        self._client = client
        models = ServedModels(client, settings)
        processor = GenerationProcessor(client, settings, models)
        self._generation_routes = OpenAIApi(client, processor).generation_routes()
        self._pooling_routes = PoolingServing(client, settings, models).routes
        self._fingerprinter = Fingerprinter(client, settings)
        self._budget = LineBudget()
        self._results = results
        self._finished_ids: set[CustomId | None] = set()
        self.summary = BatchSummary()
        self.num_lost = 0

    def resume(self, lines: Iterator[BatchLine]) -> None:
        """Keeps each stored response that was made for this very request, model and settings."""
        rows_by_id: dict[CustomId | None, list[StoredRow]] = defaultdict(list)
        for row in self._results.stored_rows:
            if row.succeeded:
                rows_by_id[row.custom_id].append(row)

        kept_line_numbers: set[int] = set()
        reasons: Counter[str] = Counter()
        for line in map(self._with_seed, lines):
            for row in rows_by_id.pop(line.custom_id, ()):
                if reason := self._reason_to_supersede(row, line):
                    reasons[reason] += 1
                else:
                    kept_line_numbers.add(row.line_number)
                    self._finished_ids.add(line.custom_id)
        for rows in rows_by_id.values():
            reasons["for no line of the input"] += len(rows)

        self._results.keep_only(kept_line_numbers)
        num_kept = len(kept_line_numbers)
        self.summary = BatchSummary(succeeded=num_kept, kept=num_kept)
        if reasons:
            counts = ", ".join(f"{count} {reason}" for reason, count in reasons.items())
            logger.warning("Moved earlier answers to %s: %s", self._results.superseded_path, counts)

    async def run_remaining(self, lines: Iterator[BatchLine], num_lines: int) -> None:
        """Runs the lines that have no response yet.

        A fixed number of tasks take lines from one iterator. That keeps the engine's queue full,
        without holding the whole file in memory.
        """
        num_kept = self.summary.kept
        remaining = (
            self._with_seed(line) for line in lines if line.custom_id not in self._finished_ids
        )
        num_tasks = 2 * self._client.info.max_num_seqs
        logger.info("Running %d of %d requests", num_lines - num_kept, num_lines)
        # With `disable=None`, there is a bar only on a terminal.
        progress = tqdm(
            total=num_lines, initial=num_kept, desc="Batch", unit="request", disable=None
        )
        with progress:
            tasks = [self._run_lines(remaining, progress.update) for _ in range(num_tasks)]
            await asyncio.gather(*tasks)

    def _reason_to_supersede(self, row: StoredRow, line: BatchLine) -> str | None:
        """Why a stored response cannot be kept for this line; None if it can."""
        if row.fingerprint is None:
            return "with no record of the request and model that made them"
        if line.custom_id in self._finished_ids:
            return "for a line that has an answer already"
        mismatch = self._fingerprinter.find_mismatch(row.fingerprint, line.url, line.body)
        return f"for {mismatch}" if mismatch else None

    async def _run_lines(self, lines: Iterator[BatchLine], on_done: Callable[[], object]) -> None:
        await self._budget.wait_for_room()
        for line in lines:
            try:
                response, fingerprint = await self._run_line(line)
            except EngineError:  # not this line's fault: it stays unwritten, for the next run
                self._client.check_health()
                self.num_lost += 1
            except Exception as error:
                self._results.add_error(line, as_api_error(error))
                self.summary.failed += 1
            else:
                self._results.add_response(line, response, fingerprint)
                self.summary.succeeded += 1
            on_done()
            await self._budget.wait_for_room()

    async def _run_line(self, line: BatchLine) -> tuple[dict[str, Any], Fingerprint]:
        if line.error is not None:
            raise RequestError(line.error)
        reply: ResponseBuilder | PoolingResponseBuilder
        if line.url in self._generation_routes:
            reply = await self._generate(line)
        elif line.url in self._pooling_routes:
            reply = await self._pool(line)
        else:
            urls = ", ".join([*self._generation_routes, *self._pooling_routes])
            raise RequestError(f"url must be one of {urls}, not {line.url!r:.80}", "url")
        assert isinstance(line.body, dict)  # the route refuses anything else
        response = reply.full_response()
        return response, self._fingerprinter.fingerprint(line.url, line.body, reply.request_states)

    async def _generate(self, line: BatchLine) -> ResponseBuilder:
        parsed = self._generation_routes[line.url](line.body, RequestContext())
        async with AsyncExitStack() as held:
            images: list[PreparedImage] = []
            if parsed.image_parts:
                loading = self._client.input_processor.image_loader.load(parsed.image_parts)
                images = await held.enter_async_context(self._budget.hold(loading, _tile_bytes))
            reply = await asyncio.to_thread(parsed.process, images)
            if reply.streaming:
                raise RequestError("a batch cannot stream", "stream")
            await self._run_requests(reply.request_states)
        return reply

    async def _pool(self, line: BatchLine) -> PoolingResponseBuilder:
        parsed = self._pooling_routes[line.url](line.body, RequestContext())
        tokenizing = asyncio.to_thread(parsed.process, ())
        async with self._budget.hold(tokenizing, _input_bytes) as reply:
            await self._run_requests(reply.request_states)
        return reply

    async def _run_requests(self, request_states: list[RequestState]) -> None:
        with self._client.submit(request_states, streaming=False) as stream:
            await stream.wait_until_finished()

    def _with_seed(self, line: BatchLine) -> BatchLine:
        """Under `--seed`, gives a line without a seed one that follows from its `custom_id`.

        Its output then does not depend on the order of the lines, or on which run it is in.
        """
        seed = self._client.settings.seed
        body = line.body
        if seed is None or not isinstance(body, dict) or body.get("seed") not in (None, -1):
            return line
        line_seed = random.Random(ascii((seed, line.custom_id))).getrandbits(63)
        return replace(line, body=body | {"seed": line_seed})
