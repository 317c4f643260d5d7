"""The frontend's client for engine cores that run in other processes. Imports no torch."""

import asyncio
import contextlib
import contextvars
import logging
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from manyrail.config.engine import EngineSettings
from manyrail.discovery import discover
from manyrail.engine import core_messages
from manyrail.frontend.input_processor import InputProcessor
from manyrail.frontend.output_processor import ProcessedUpdate, RequestState
from manyrail.frontend.pooling.processor import PoolingProcessor
from manyrail.frontend.validation.parsers import check_parsers
from manyrail.models.unread_overrides import warn_of_unread_overrides
from manyrail.planning.info import EngineInfo
from manyrail.replicas.pool import ReplicaFailure, ReplicaPool
from manyrail.replicas.router import RoundRobinRouter, Router
from manyrail.sdk.errors import EngineError
from manyrail.sdk.scheduling import RequestUpdate, SchedulerStats
from manyrail.text.model_metadata import load_model_metadata, open_model

logger = logging.getLogger(__name__)

_MAX_FAILOVERS = 2  # how often one request may move to another replica


class RequestOutputStream:
    """Signals new output for requests that were submitted together.

    Iterating yields None whenever their `RequestState.output` has grown. Nothing is queued, so a
    slow consumer sees several steps' tokens at once.
    """

    def __init__(self, request_states: Sequence[RequestState], streaming: bool) -> None:
        self.request_states = request_states
        # Stop strings are checked in the frontend, so they too need each token without delay.
        self.is_streaming = streaming or bool(request_states[0].params.stop)
        self.updated = asyncio.Event()
        self.context = contextvars.copy_context()
        """The submitter's, so that what is logged about the output has its request's id."""
        self.error: EngineError | None = None

    async def __aiter__(self) -> AsyncIterator[None]:
        finished = False
        while not finished:
            finished = await self.wait()
            yield

    async def wait(self, deadline: float | None = None) -> bool:
        """Waits for new output, or until that loop time. Returns whether all have finished."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout_at(deadline):
                await self.updated.wait()
        self.updated.clear()
        if self.error is not None:
            raise self.error
        return all(state.output.finished for state in self.request_states)

    async def wait_until_finished(self) -> None:
        """Waits until every request has finished."""
        async for _ in self:
            pass

    def fail(self, reason: str) -> None:
        """Makes the consumer raise `EngineError`. The first reason is kept."""
        self.error = self.error or EngineError(reason)
        self.updated.set()


@dataclass(eq=False)
class _InFlightRequest:
    """One prompt with its `n` completions, and the replica that runs them."""

    state: RequestState
    stream: RequestOutputStream
    replica_index: int = 0
    has_output: bool = False
    num_failovers: int = 0


class EngineClient:
    """Routes requests to data-parallel engine replicas, and applies the updates that come back.

    The constructor blocks until the model is loaded. After that, use the client from one event
    loop at a time.
    """

    def __init__(self, settings: EngineSettings, replicas: ReplicaPool | None = None) -> None:
        self.settings = settings
        self.replicas = replicas or ReplicaPool(settings)
        try:
            self.plugins = discover()
            check_parsers(settings, self.plugins)  # before the model loads, to fail early
            self.source = open_model(settings)
            self.replicas.load(self.source)
            # The tokenizer loads here while the replicas load the weights.
            self.model_metadata = load_model_metadata(settings, self.source, self.plugins)
            model_config = self.model_metadata.model_config
            warn_of_unread_overrides(settings, self.source, model_config, self.plugins)
            self.replicas.wait_until_ready()
            infos = [replica.info for replica in self.replicas]
            smallest = min(infos, key=lambda info: (info.max_model_len, info.num_blocks))
            strictest = min(infos, key=_max_tile_tokens)
            self.input_processor = InputProcessor(
                settings,
                self.model_metadata,
                self.plugins,
                smallest.max_model_len,
                smallest.takes_snapshots,
                strictest.image_limits,
                strictest.no_images_reason,
            )
            self.pooling_processor = PoolingProcessor(
                settings, self.model_metadata, self.input_processor, smallest.max_model_len
            )
        except BaseException:
            self.replicas.close()
            raise
        self.info = replace(smallest, max_num_seqs=sum(info.max_num_seqs for info in infos))
        """The smallest replica's limits, with `max_num_seqs` summed over all replicas."""
        self.error: EngineError | None = None
        """Set once the client takes no more requests."""
        self.on_update: Callable[[ProcessedUpdate, int], None] = lambda _update, _index: None
        """Called with each processed update and its replica's index. Metrics hook in here."""
        self._router = _create_router(settings, smallest)
        self._in_flight: dict[int, _InFlightRequest] = {}  # by each unfinished engine request's id
        self._loop: asyncio.AbstractEventLoop | None = None
        self.replicas.listen(self._on_replica_updates, self._on_replica_failure)

    @property
    def stats(self) -> SchedulerStats:
        """The scheduler statistics, aggregated over the replicas."""
        return self.replicas.total_stats()

    @property
    def seconds_silent(self) -> float:
        """The time since any live replica last reported a step or an idle heartbeat."""
        return min((replica.seconds_silent for replica in self.replicas.alive()), default=0)

    @contextlib.contextmanager
    def submit(
        self, request_states: Sequence[RequestState], streaming: bool
    ) -> Iterator[RequestOutputStream]:
        """Submits the requests and yields their stream. On exit, aborts the unfinished ones."""
        self._loop = asyncio.get_running_loop()
        stream = RequestOutputStream(request_states, streaming)
        self.check_health()
        try:
            requests = [_InFlightRequest(state, stream) for state in request_states]
            for request in requests:
                for request_id in request.state.request_ids:
                    self._in_flight[request_id] = request
            self._route_and_send(requests)
            yield stream
        finally:
            self.abort(stream)

    def abort(self, stream: RequestOutputStream) -> None:
        """Ends the stream's unfinished completions with the finish reason "abort"."""
        updates = []
        for state in stream.request_states:
            for request_id in state.request_ids:
                if request_id in self._in_flight:
                    updates.append(RequestUpdate(request_id, finish_reason="abort"))
        self._process_updates(updates)

    def reset_prefix_cache(self) -> None:
        self.check_health()
        self._router.reset_prefix_cache()
        for replica in self.replicas:
            replica.process.send(core_messages.ResetPrefixCache())

    def check_health(self) -> None:
        """Raises `EngineError` if the client is closed or its last replica has died."""
        if self.error is not None:
            raise EngineError(str(self.error))

    def fail(self, reason: str) -> None:
        """Fails every in-flight request and every later one. The first reason is kept."""
        self.error = self.error or EngineError(reason)
        self._call_on_loop(self._fail_all_streams)

    def close(self) -> None:
        self.fail("the engine has been closed")
        self.replicas.close()

    def _route_and_send(self, requests: Iterable[_InFlightRequest]) -> None:
        """Picks a replica for each request, and sends one message per replica and stream."""
        # If the last replica has just died, the messages are lost and `fail` is about to run.
        candidates = self.replicas.responsive() or self.replicas.alive() or self.replicas
        candidate_indices = [replica.index for replica in candidates]
        batches = defaultdict(list)
        for request in requests:
            request.replica_index = self._router.route(request.state.requests, candidate_indices)
            batches[request.replica_index, request.stream].append(request.state.requests)
        for (replica_index, stream), batch in batches.items():
            message = core_messages.AddRequests.from_prompts(batch, stream.is_streaming)
            self.replicas[replica_index].process.send(message)

    def _on_replica_updates(self, updates: list[RequestUpdate]) -> None:
        """Hands updates from a replica's listener thread to the event loop."""
        self._call_on_loop(self._process_updates, updates)

    def _process_updates(self, updates: list[RequestUpdate]) -> None:
        """Applies updates to their requests' outputs, and wakes the streams' consumers."""
        ids_to_abort = defaultdict(list)  # by replica index
        for update in updates:
            request = self._in_flight.get(update.request_id)
            if request is None:
                continue  # the engine ran past a stop string or an abort
            processed = request.stream.context.run(request.state.apply, update)
            self.on_update(processed, request.replica_index)
            request.has_output = True
            request.stream.updated.set()

            completion = processed.completion
            if completion.finished():
                del self._in_flight[update.request_id]
                self._router.on_finished(update.request_id)
                # After a stop string or an abort, the engine is still running the request.
                if update.finish_reason in (None, "abort"):
                    ids_to_abort[request.replica_index].append(update.request_id)
            elif len(completion.token_ids) == processed.num_new_tokens:  # prefill has just ended
                self._router.on_prefill_done(update.request_id)

        for replica_index, request_ids in ids_to_abort.items():
            self.replicas[replica_index].process.send(core_messages.AbortRequests(request_ids))

    def _on_replica_failure(self, failure: ReplicaFailure) -> None:
        """Handles a replica's death, in its listener thread: there may be no event loop yet."""
        num_alive = len(self.replicas.alive())
        if num_alive == 0:
            self.fail(failure.reason)
            return
        logger.error(
            "Lost %s. Serving goes on with %d of %d replicas",
            failure.reason,
            num_alive,
            self.settings.data_parallel_size,
        )
        self._call_on_loop(self._fail_over, failure)

    def _fail_over(self, failure: ReplicaFailure) -> None:
        """Moves a dead replica's requests to other replicas where safe, and fails the rest."""
        affected_by_id = {
            request_id: request
            for request_id, request in self._in_flight.items()
            if request.replica_index == failure.replica
        }
        affected = list(dict.fromkeys(affected_by_id.values()))  # each once, in order

        # One request that cannot move fails its whole stream.
        for request in affected:
            reason = self._reason_not_to_fail_over(request, failure)
            if reason is not None:
                message = f"{failure.reason}; the request was not moved, because {reason}"
                request.stream.fail(message)
        error_updates = [
            RequestUpdate(request_id, finish_reason="error", stop_reason=str(request.stream.error))
            for request_id, request in affected_by_id.items()
            if request.stream.error
        ]
        self._process_updates(error_updates)

        moved = [request for request in affected if not request.stream.error]
        for request in moved:
            request.num_failovers += 1
        self._route_and_send(moved)
        if affected:
            logger.warning(
                "Of the requests on replica %d, %d moved and %d failed",
                failure.replica,
                len(moved),
                len(affected) - len(moved),
            )

    def _reason_not_to_fail_over(
        self, request: _InFlightRequest, failure: ReplicaFailure
    ) -> str | None:
        if request.has_output:
            return "it had started"
        if request.num_failovers >= _MAX_FAILOVERS:
            return f"it has been moved {request.num_failovers} times already"
        # A prompt that crashes one replica must not go on to crash them all.
        was_in_prefill = not failure.requests_in_prefill.isdisjoint(request.state.request_ids)
        endangers_last_replica = len(self.replicas.alive()) == 1 and not failure.was_killed
        if was_in_prefill and (request.num_failovers > 0 or endangers_last_replica):
            return "its prompt was being read, and may be the cause"
        return None

    def _fail_all_streams(self) -> None:
        for request in self._in_flight.values():
            request.stream.fail(str(self.error))

    def _call_on_loop(self, function: Callable[..., None], *args: object) -> None:
        """Schedules a call on the event loop, from any thread."""
        if self._loop is not None:
            with contextlib.suppress(RuntimeError):  # the loop is closed, so nobody is waiting
                self._loop.call_soon_threadsafe(function, *args)


def _max_tile_tokens(info: EngineInfo) -> int:
    return info.image_limits.max_tile_tokens if info.image_limits else 0


def _create_router(settings: EngineSettings, info: EngineInfo) -> Router:
    num_replicas = settings.data_parallel_size
    if num_replicas == 1 or settings.data_parallel_routing != "prefix":
        return RoundRobinRouter(num_replicas)
    num_cache_blocks = info.num_cacheable_blocks if settings.enable_prefix_caching else 0
    return Router(num_replicas, info.block_size, num_cache_blocks, info.max_num_seqs)
